"""The two pointwise stages of the symmetrically gated recurrent unit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..signatures import NORM_EPS, GatedMix, GatedNorm
from .dropout import drop


def gated_norm(inputs: GatedNorm) -> tuple[Tensor, ...]:
    """`dropout(layer_norm([input; state] * sigmoid(gates)))`."""
    joined = torch.cat([inputs.input, inputs.state], 1)
    if inputs.gates is not None:
        joined = joined * inputs.gates.sigmoid()
    normed = F.layer_norm(joined, joined.shape[1:], inputs.weight, inputs.bias, NORM_EPS)
    return (drop(normed, inputs.seed, inputs.dropout, inputs.stream),)


def gated_mix(inputs: GatedMix) -> tuple[Tensor, ...]:
    """Mixes `input`, `state` and `tanh(update)` by `softmax(g_i, g_h, 0)` in each channel."""
    logits = torch.stack([*inputs.gates.chunk(2, 1), torch.zeros_like(inputs.update)])
    parts = torch.stack([inputs.input, inputs.state, inputs.update.tanh()])
    return ((logits.softmax(0) * parts).sum(0),)

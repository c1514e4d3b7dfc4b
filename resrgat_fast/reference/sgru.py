"""The symmetrically gated recurrent unit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Ids, Shape
from ..core.precision import NORM_EPS
from .dropout import GATE_STREAM, UPDATE_STREAM, drop


class GatedNorm(NamedTuple):
    """The step `dropout(layer_norm([input; state] * sigmoid(gates)))`."""

    input: Tensor
    state: Tensor
    gates: Tensor | None
    weight: Tensor
    bias: Tensor
    seed: Ids | None
    dropout: float
    stream: int

    def shapes(self) -> tuple[Shape, ...]:
        lines, width = self.input.shape[0], self.input.shape[-1]
        return (lines, width), (lines, width), (lines, 2 * width), (2 * width,), (2 * width,)


class GatedMix(NamedTuple):
    """The step that mixes `input`, `state` and `tanh(update)` by `softmax(g_i, g_h, 0)`."""

    input: Tensor
    state: Tensor
    gates: Tensor
    update: Tensor

    def shapes(self) -> tuple[Shape, ...]:
        lines, width = self.input.shape[0], self.input.shape[-1]
        return (lines, width), (lines, width), (lines, 2 * width), (lines, width)


class Sgru(NamedTuple):
    input: Tensor
    state: Tensor
    gate_norm_weight: Tensor
    gate_norm_bias: Tensor
    gate_weight: Tensor
    gate_bias: Tensor
    update_norm_weight: Tensor
    update_norm_bias: Tensor
    update_weight: Tensor
    update_bias: Tensor
    seed: Ids | None
    dropout: float
    dtype: torch.dtype  # of the products

    def shapes(self) -> tuple[Shape, ...]:
        lines, width = self.input.shape[0], self.input.shape[-1]
        nodes, norm = (lines, width), (2 * width,)
        gates, update = ((5 * width, 2 * width), (5 * width,)), ((width, 2 * width), (width,))
        return nodes, nodes, norm, norm, *gates, norm, norm, *update

    def gate_norm(self) -> GatedNorm:
        norm = self.gate_norm_weight, self.gate_norm_bias
        return GatedNorm(self.input, self.state, None, *norm, self.seed, self.dropout, GATE_STREAM)

    def update_norm(self, reset: Tensor) -> GatedNorm:
        norm, mask = (self.update_norm_weight, self.update_norm_bias), (self.seed, self.dropout)
        return GatedNorm(self.input, self.state, reset, *norm, *mask, UPDATE_STREAM)


def gated_norm(inputs: GatedNorm) -> tuple[Tensor, ...]:
    joined = torch.cat([inputs.input, inputs.state], 1)
    if inputs.gates is not None:
        joined = joined * inputs.gates.sigmoid()
    normed = F.layer_norm(joined, joined.shape[1:], inputs.weight, inputs.bias, NORM_EPS)
    return (drop(normed, inputs.seed, inputs.dropout, inputs.stream),)


def gated_mix(inputs: GatedMix) -> tuple[Tensor, ...]:
    logits = torch.stack([*inputs.gates.chunk(2, 1), torch.zeros_like(inputs.update)])
    parts = torch.stack([inputs.input, inputs.state, inputs.update.tanh()])
    return ((logits.softmax(0) * parts).sum(0),)


def split_gates(gates: Tensor) -> tuple[Tensor, Tensor]:
    """`[r_i, r_h]`, and `[g_i - g_u, g_h - g_u]`: softmax ignores a shift."""
    width = gates.size(1) // 5
    reset, mix, shift = gates.split([2 * width, 2 * width, width], 1)
    return reset, mix - torch.cat([shift, shift], 1)


def sgru(inputs: Sgru) -> tuple[Tensor, ...]:
    (joined,) = gated_norm(inputs.gate_norm())
    reset, mix = split_gates(F.linear(joined, inputs.gate_weight, inputs.gate_bias))
    (joined,) = gated_norm(inputs.update_norm(reset))
    update = F.linear(joined, inputs.update_weight, inputs.update_bias)
    return gated_mix(GatedMix(inputs.input, inputs.state, mix, update))

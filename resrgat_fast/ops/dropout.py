"""Dropout with a mask that backward recomputes from the seed."""

import torch
from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.dropout import Dropout
from ..reference.dropout import dropout as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: Dropout) -> Tensors:
    out = inputs.src.new_empty(inputs.src.shape)
    by.dropout.forward(inputs, out)
    return (out,)


def backward(by: Launchers, inputs: Dropout, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.dropout.forward(Dropout(grads[0], *inputs[1:]), into["src"])


dropout = Op("dropout", Dropout, reference, forward, backward)


def draw_seed(device: torch.device) -> Tensor:
    """On the device, so that a captured CUDA graph draws a new one at each replay."""
    return torch.randint(2**62, (1,), device=device)


def drop(src: Tensor, seed: Tensor | None, probability: float, stream: int) -> Tensor:
    if not probability:
        return src
    assert seed is not None
    return dropout(Dropout(src, seed, probability, stream))[0]

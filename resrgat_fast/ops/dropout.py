"""Dropout with a mask that backward recomputes from the seed."""

from types import ModuleType

import torch
from torch import Tensor

from ..reference.dropout import dropout as reference
from ..signatures import Dropout, Gradients
from .primitive import Outputs, Primitive


def _backward(by: ModuleType, inputs: Dropout, grads: Outputs, needs: set[str]) -> Gradients:
    return {"src": by.dropout_forward(inputs._replace(src=grads[0]))[0]}


dropout = Primitive(
    Dropout, reference, lambda inputs: (inputs.src.new_empty(inputs.src.shape),), backward=_backward
)


def draw_seed(device: torch.device) -> Tensor:
    """On the device, so that a captured CUDA graph draws a new one at each replay."""
    return torch.randint(2**62, (1,), device=device)


def drop(src: Tensor, seed: Tensor | None, probability: float, stream: int) -> Tensor:
    if not probability:
        return src
    assert seed is not None
    return dropout(Dropout(src, seed, probability, stream))[0]

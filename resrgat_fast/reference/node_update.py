"""ADMPE's residual MLP on the nodes. It has a C++ kernel only: on a GPU, cuBLAS does this work."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Shape


class NodeUpdate(NamedTuple):
    x: Tensor
    near: Tensor
    far: Tensor | None
    weight_x: Tensor
    weight_near: Tensor
    weight_far: Tensor | None  # without it, `far` is added as it is
    bias: Tensor
    weight_out: Tensor
    bias_out: Tensor

    def shapes(self) -> tuple[Shape, ...]:
        nodes, width = self.x.shape[0], self.x.shape[-1]
        far = width if self.weight_far is None else self.weight_far.shape[-1]
        lines, square = (nodes, width), (width, width)
        return lines, lines, (nodes, far), square, square, (width, far), (width,), square, (width,)


def node_update(inputs: NodeUpdate) -> tuple[Tensor, ...]:
    """`x + W_out celu(W_x x + W_near near + W_far far + b) + b_out`."""
    x, near, far, weight_x, weight_near, weight_far, bias, weight_out, bias_out = inputs
    hidden = F.linear(x, weight_x, bias) + F.linear(near, weight_near)
    if far is not None:
        hidden = hidden + (far if weight_far is None else F.linear(far, weight_far))
    return (x + F.linear(F.celu(hidden), weight_out, bias_out),)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.aggregate import WeightedSum
from .launch import launch


def forward(inputs: WeightedSum, out: Tensor, scale: Tensor | None) -> None:
    launch("weighted_sum_forward", inputs, out=out, scale=scale)


def backward(inputs: WeightedSum, scale: Tensor | None, grad: Tensor, into: Gradients) -> None:
    launch("weighted_sum_backward", inputs, into, scale=scale, grad=grad)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.khop import KHop, KHopTypes
from .launch import launch


def forward(inputs: KHop, out: Tensor) -> None:
    launch("khop_propagate_forward", inputs, out=out)


def backward(inputs: KHop, grad: Tensor, into: Gradients) -> None:
    launch("khop_propagate_backward", inputs, into, grad=grad)


def types_forward(inputs: KHopTypes, out: Tensor) -> None:
    launch("khop_propagate_types_forward", inputs, types=inputs.counts.shape[1], out=out)


def types_backward(inputs: KHopTypes, grad: Tensor, into: Gradients) -> None:
    launch("khop_propagate_types_backward", inputs, into, types=inputs.counts.shape[1], grad=grad)

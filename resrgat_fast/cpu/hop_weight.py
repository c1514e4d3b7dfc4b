from torch import Tensor

from ..core.layout import Gradients
from ..reference.hop_weight import HopWeight
from .launch import launch


def forward(inputs: HopWeight, out: Tensor) -> None:
    launch("hop_weight_forward", inputs, out=out)


def backward(inputs: HopWeight, grad: Tensor, into: Gradients) -> None:
    launch("hop_weight_backward", inputs, into, grad=grad)

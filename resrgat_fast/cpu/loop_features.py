from torch import Tensor

from ..core.layout import Gradients
from ..reference.loop_features import LoopFeatures
from .launch import launch


def forward(inputs: LoopFeatures, out: Tensor, factors: Tensor) -> None:
    launch("loop_features_forward", inputs, out=out, factors=factors)


def backward(inputs: LoopFeatures, factors: Tensor, grad: Tensor, into: Gradients) -> None:
    launch("loop_features_backward", inputs, into, factors=factors, grad=grad)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.aggregate import GatedSum, RectifiedSum
from .launch import launch

_NAMES = {RectifiedSum: "rectified_sum", GatedSum: "gated_sum"}


def forward(inputs: RectifiedSum | GatedSum, out: Tensor, slope: Tensor | None) -> None:
    launch(f"{_NAMES[type(inputs)]}_forward", inputs, out=out, slope=slope)


def backward(inputs: RectifiedSum | GatedSum, grad: Tensor, into: Gradients) -> None:
    launch(f"{_NAMES[type(inputs)]}_backward", inputs, into, grad=grad)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.sgru import GatedMix, GatedNorm, Sgru
from .launch import launch

_FIELDS = Sgru._fields[:-1]


def forward(inputs: Sgru, gates: Tensor, update: Tensor, out: Tensor) -> None:
    """Here the gates' weight and bias are those of four gates."""
    launch("sgru_forward", inputs, {}, _FIELDS, gates=gates, update=update, out=out)


def backward(inputs: Sgru, gates: Tensor, update: Tensor, grad: Tensor, into: Gradients) -> None:
    launch("sgru_backward", inputs, into, _FIELDS, gates=gates, update=update, grad=grad)


def norm_forward(inputs: GatedNorm, out: Tensor) -> None:
    launch("gated_norm_forward", inputs, out=out)


def norm_backward(inputs: GatedNorm, grad: Tensor, zeros: Gradients, into: Gradients) -> None:
    launch("gated_norm_backward", inputs, into, grad=grad)


def mix_forward(inputs: GatedMix, out: Tensor) -> None:
    launch("gated_mix_forward", inputs, out=out)


def mix_backward(inputs: GatedMix, grad: Tensor, into: Gradients) -> None:
    launch("gated_mix_backward", inputs, into, grad=grad)

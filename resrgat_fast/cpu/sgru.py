from torch import Tensor

from ..core.layout import Gradients
from ..reference.sgru import GatedMix, GatedNorm
from .launch import launch


def norm_forward(inputs: GatedNorm, out: Tensor) -> None:
    launch("gated_norm_forward", inputs, out=out)


def norm_backward(inputs: GatedNorm, grad: Tensor, earlier: Gradients, into: Gradients) -> None:
    """The gradients of `input` and `state` start from those in `earlier`."""
    starts = {"earlier_input": earlier.get("input"), "earlier_state": earlier.get("state")}
    launch("gated_norm_backward", inputs, into, grad=grad, **starts)


def mix_forward(inputs: GatedMix, out: Tensor) -> None:
    launch("gated_mix_forward", inputs, out=out)


def mix_backward(inputs: GatedMix, grad: Tensor, into: Gradients) -> None:
    launch("gated_mix_backward", inputs, into, grad=grad)

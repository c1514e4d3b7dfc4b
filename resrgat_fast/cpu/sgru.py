from torch import Tensor

from ..signatures import GatedMix, GatedNorm, Gradients
from .launch import launch, launch_backward
from .memory import empty


def gated_norm_forward(inputs: GatedNorm) -> tuple[Tensor, ...]:
    out = empty((len(inputs.input), len(inputs.weight)), inputs.input.dtype)
    launch("gated_norm_forward", out.dtype, inputs, out=out)
    return (out,)


def gated_norm_backward(inputs: GatedNorm, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    fields = ("input", "state", "gates", "weight", "bias")
    return launch_backward("gated_norm_backward", inputs, fields, needs, grad=grads[0])


def gated_mix_forward(inputs: GatedMix) -> tuple[Tensor, ...]:
    out = empty(inputs.input.shape, inputs.input.dtype)
    launch("gated_mix_forward", out.dtype, inputs, out=out)
    return (out,)


def gated_mix_backward(inputs: GatedMix, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    return launch_backward("gated_mix_backward", inputs, GatedMix._fields, needs, grad=grads[0])

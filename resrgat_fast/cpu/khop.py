from torch import Tensor

from ..reference.khop import KHop, KHopTypes
from ..signatures import Gradients
from .launch import launch, launch_backward
from .memory import empty

_DIFFERENTIABLE = ("values", "weight")


def khop_propagate_forward(inputs: KHop) -> tuple[Tensor, ...]:
    out = empty((inputs.view.num_sources, inputs.values.size(1)), inputs.values.dtype)
    launch("khop_propagate_forward", out.dtype, inputs, out=out)
    return (out,)


def khop_propagate_backward(inputs: KHop, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    return launch_backward("khop_propagate_backward", inputs, _DIFFERENTIABLE, needs, grad=grads[0])


def khop_propagate_types_forward(inputs: KHopTypes) -> tuple[Tensor, ...]:
    nodes, types, _ = inputs.counts.shape
    out = empty((nodes, inputs.values.size(1)), inputs.values.dtype)
    launch("khop_propagate_types_forward", out.dtype, inputs, types=types, out=out)
    return (out,)


def khop_propagate_types_backward(
    inputs: KHopTypes, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    fields = {"grad": grads[0], "types": inputs.counts.size(1)}
    return launch_backward(
        "khop_propagate_types_backward", inputs, _DIFFERENTIABLE, needs, **fields
    )

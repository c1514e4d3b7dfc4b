from torch import Tensor

from ..layout import num_lines
from ..signatures import EdgeMlp, Gradients
from .launch import launch, launch_backward
from .memory import empty

_DIFFERENTIABLE = EdgeMlp._fields[: EdgeMlp._fields.index("graph")]


def edge_mlp_forward(inputs: EdgeMlp) -> tuple[Tensor, ...]:
    out = empty((num_lines(inputs.view), inputs.x.size(1)), inputs.x.dtype)
    launch("edge_mlp_forward", out.dtype, inputs, out=out)
    return (out,)


def edge_mlp_backward(inputs: EdgeMlp, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    return launch_backward("edge_mlp_backward", inputs, _DIFFERENTIABLE, needs, grad=grads[0])

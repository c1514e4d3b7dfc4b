from torch import Tensor

from ..signatures import Gradients, Project
from .launch import launch, launch_backward
from .memory import empty


def project_forward(inputs: Project) -> tuple[Tensor, ...]:
    shape, dtype = (inputs.x.size(0), inputs.weight.size(0) // 2), inputs.x.dtype
    first, second = empty(shape, dtype), empty(shape, dtype)
    launch("project_forward", dtype, inputs, first=first, second=second)
    return first, second


def project_backward(inputs: Project, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    fields = Project._fields
    return launch_backward(
        "project_backward", inputs, fields, needs, first=grads[0], second=grads[1]
    )

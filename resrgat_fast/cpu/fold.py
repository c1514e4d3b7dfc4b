from torch import Tensor

from ..signatures import Fold, Folded, Gradients
from .launch import launch, launch_backward
from .memory import empty

_GRADS = [f"d_{name}" for name in Folded._fields]


def fold_forward(inputs: Fold) -> tuple[Tensor, ...]:
    dtype = inputs.weight_a.dtype
    outputs = Folded(*[empty(shape, dtype) for shape in inputs.output_shapes()])
    launch("fold_forward", dtype, inputs, **outputs._asdict())
    return outputs


def fold_backward(inputs: Fold, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    given = dict(zip(_GRADS, grads, strict=True))
    return launch_backward("fold_backward", inputs, Fold._fields, needs, **given)

from torch import Tensor

from ..signatures import Dropout
from .launch import launch
from .memory import empty


def dropout_forward(inputs: Dropout) -> tuple[Tensor, ...]:
    out = empty(inputs.src.shape, inputs.src.dtype)
    launch("dropout", out.dtype, inputs, out=out)
    return (out,)

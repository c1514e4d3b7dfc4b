from torch import Tensor

from ..signatures import Gradients, Softmax
from .launch import launch
from .memory import empty


def _run(name: str, inputs: Softmax, grad: Tensor | None) -> Tensor:
    out = empty(inputs.src.shape, inputs.src.dtype)
    launch(name, out.dtype, inputs, grad=grad, out=out)
    return out


def segment_softmax_forward(inputs: Softmax) -> tuple[Tensor, ...]:
    return (_run("segment_softmax_forward", inputs, None),)


def segment_softmax_backward(
    inputs: Softmax, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    return {"src": _run("segment_softmax_backward", inputs, grads[0])}

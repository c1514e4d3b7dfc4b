from torch import Tensor

from ..core.layout import Gradients
from ..reference.edgewise_mlp import EdgewiseMlp
from .launch import launch


def forward(inputs: EdgewiseMlp, out: Tensor | None, vectors: Tensor | None) -> None:
    launch("edgewise_mlp_forward", inputs, out=out, vectors=vectors)


def backward(
    inputs: EdgewiseMlp, grad: Tensor, grad_vectors: Tensor | None, into: Gradients
) -> None:
    launch("edgewise_mlp_backward", inputs, into, grad=grad, grad_vectors=grad_vectors)

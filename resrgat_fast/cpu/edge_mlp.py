from torch import Tensor

from ..core.layout import Gradients
from ..reference.edge_mlp import EdgeMlp
from .launch import launch


def forward(inputs: EdgeMlp, out: Tensor) -> None:
    launch("edge_mlp_forward", inputs, out=out)


def backward(inputs: EdgeMlp, grad: Tensor, into: Gradients) -> None:
    launch("edge_mlp_backward", inputs, into, grad=grad)

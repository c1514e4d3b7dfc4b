from torch import Tensor

from ..core.layout import Gradients
from ..reference.node_update import NodeUpdate
from .launch import launch


def forward(inputs: NodeUpdate, out: Tensor, hidden: Tensor) -> None:
    launch("node_update_forward", inputs, out=out, hidden=hidden)


def backward(inputs: NodeUpdate, hidden: Tensor, grad: Tensor, into: Gradients) -> None:
    launch("node_update_backward", inputs, into, hidden=hidden, grad=grad)

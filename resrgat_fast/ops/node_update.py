"""ADMPE's residual MLP as one autograd node, for the C++ backend."""

from typing import Any

from ..core.layout import Gradients
from ..reference.node_update import NodeUpdate
from ..reference.node_update import node_update as reference
from .op import Op, Tensors


def forward(by: Any, inputs: NodeUpdate) -> Tensors:
    out, hidden = inputs.x.new_empty(inputs.x.shape), inputs.x.new_empty(inputs.x.shape)
    by.node_update.forward(inputs, out, hidden)
    return out, hidden


def backward(by: Any, inputs: NodeUpdate, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    by.node_update.backward(inputs, kept[0], grads[0], into)


node_update = Op("node_update", NodeUpdate, reference, forward, backward, keeps=1)

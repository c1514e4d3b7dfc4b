"""The residual edge MLP. Backward recomputes the hidden layer."""

from ..backends import Launchers
from ..core.layout import Gradients, num_lines
from ..reference.edge_mlp import EdgeMlp
from ..reference.edge_mlp import edge_mlp as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: EdgeMlp) -> Tensors:
    out = inputs.x.new_empty(num_lines(inputs.view), inputs.x.shape[1])
    by.edge_mlp.forward(inputs, out)
    return (out,)


def backward(by: Launchers, inputs: EdgeMlp, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.edge_mlp.backward(inputs, grads[0], into)


edge_mlp = Op("edge_mlp", EdgeMlp, reference, forward, backward, strided=("node_hidden",))

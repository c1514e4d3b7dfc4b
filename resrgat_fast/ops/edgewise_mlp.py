"""The edge MLP on each edge's own input. Backward recomputes all but the product with nodes."""

from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients, num_lines
from ..reference.edgewise_mlp import EdgewiseMlp
from ..reference.edgewise_mlp import edgewise_mlp as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: EdgewiseMlp, known: Tensor | None = None) -> Tensors:
    """If the messages are `known`, it only lists the vectors."""
    lines, (edge_dim, width) = num_lines(inputs.view), inputs.edge_weight.shape
    out = inputs.x.new_empty(lines, width) if known is None else None
    vectors = inputs.factor().new_empty(lines, edge_dim) if inputs.return_vectors else None
    if out is not None or vectors is not None:
        by.edgewise_mlp.forward(inputs, out, vectors)
    return (known if out is None else out, vectors)[: 2 if inputs.return_vectors else 1]


def backward(
    by: Launchers, inputs: EdgewiseMlp, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.edgewise_mlp.backward(inputs, grads[0], grads[1] if inputs.return_vectors else None, into)


edgewise_mlp = Op(
    "edgewise_mlp", EdgewiseMlp, reference, forward, backward, strided=("node_hidden",)
)

"""The residual edge MLP where each edge has an input of its own: features, or a dropout mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Ids, Shape, View, num_nodes
from ..core.precision import NORM_EPS
from .dropout import INPUT_STREAM, MESSAGE_STREAM, drop
from .edges import TYPES, edge_list, of_each_edge
from .fold import moments


class EdgewiseMlp(NamedTuple):
    """An edge's vector is its type's line of `table` plus its own of `edge_attr`."""

    x: Tensor
    node_hidden: Tensor | None  # `W_x x`, without `input_dropout`
    node_weight: Tensor | None  # `W_x`, with it
    edge_weight: Tensor  # `W_a^T`
    bias_a: Tensor
    weight_b: Tensor
    bias_b: Tensor
    table: Tensor | None
    edge_attr: Tensor | None
    self_vector: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View  # PER_EDGE
    normed: bool
    input_dropout: float
    dropout: float
    return_vectors: bool

    def shapes(self) -> tuple[Shape, ...]:
        masks, view = self.input_dropout > 0, self.view
        if (self.node_hidden is None) != masks or (self.node_weight is None) == masks:
            raise ValueError("input_dropout needs node_weight, and its absence node_hidden")
        width, edge_dim = self.x.shape[-1], self.edge_weight.shape[0]
        nodes, square = (num_nodes(view), width), (width, width)
        weights = square, (edge_dim, width), (width,), square, (width,)
        return nodes, nodes, *weights, *vector_shapes(self, edge_dim)

    def factor(self) -> Tensor:
        """It has the dtype of the products, which autocast makes narrower than `x`."""
        return self.node_weight if self.node_hidden is None else self.node_hidden  # type: ignore[return-value]


def vector_shapes(inputs: EdgewiseMlp, edge_dim: int) -> tuple[Shape, Shape, Shape]:
    """Of `table`, `edge_attr` and `self_vector`."""
    view, table = inputs.view, inputs.table
    if table is None and inputs.edge_attr is None:
        raise ValueError("edges need a table or edge_attr, got neither")
    if table is not None and view.num_edges and not view.num_rows:
        raise ValueError("a table needs a graph with rows")
    if view.num_self and inputs.self_vector is None:
        raise ValueError("self edges need a self_vector, got None")
    types = 0 if table is None else max(table.shape[0], view.num_types)
    return (types, edge_dim), (view.num_edges, edge_dim), (edge_dim,)


def _vectors(inputs: EdgewiseMlp) -> Tensor:
    vectors = inputs.edge_attr
    if inputs.table is not None:
        lines = inputs.table.index_select(0, of_each_edge(TYPES, inputs.graph, inputs.view))
        vectors = lines if vectors is None else lines + vectors
    assert vectors is not None
    if inputs.self_vector is None:
        return vectors.clone()
    return torch.cat([vectors, inputs.self_vector.expand(inputs.view.num_self, -1)])


def edgewise_mlp(inputs: EdgewiseMlp) -> tuple[Tensor, ...]:
    """`m = x[u] + dropout(W_B celu(rstd * [W_x, W_a] j + b) + b_B)` for each edge and self edge.

    `j` is `input_dropout([x_u; a])`, and `rstd` is its own. The second result lists each `a`.
    """
    source = edge_list(inputs.graph, inputs.view).source
    sources, vectors = inputs.x.index_select(0, source), _vectors(inputs)
    joined = drop(torch.cat([sources, vectors], 1), inputs.seed, inputs.input_dropout, INPUT_STREAM)
    of_node, of_edge = joined.split([sources.size(1), vectors.size(1)], 1)
    if inputs.node_hidden is None:
        hidden = F.linear(of_node, inputs.factor())
    else:
        hidden = inputs.node_hidden.index_select(0, source)
    hidden = hidden + of_edge @ inputs.edge_weight
    if inputs.normed:
        hidden = hidden * (moments(joined)[:, 1:] + NORM_EPS).rsqrt()
    update = F.linear(F.celu(hidden + inputs.bias_a), inputs.weight_b, inputs.bias_b)
    messages = sources + drop(update, inputs.seed, inputs.dropout, MESSAGE_STREAM)
    return (messages, vectors) if inputs.return_vectors else (messages,)

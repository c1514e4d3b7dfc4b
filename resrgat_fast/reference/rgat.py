"""PyG's `RGATConv` on one set of nodes, with additive attention across relations.

Edge `e` runs from `j` to `i` and has the type `r`. Its value is `x_j weight[r]`, and its score is
`leaky_relu(x_i weight[r] q + value k + edge_logits[e])`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_EDGE, Ids, Shape, View
from .segment_attention import GatAttention, segment_attention
from .typed_product import TypedProduct, row_graph, row_view, typed_product


class Rgat(NamedTuple):
    x: Tensor
    weight: Tensor  # as for `TypedProduct`
    q: Tensor
    k: Tensor
    edge_logits: Tensor | None
    bias: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View
    blocks: int
    heads: int
    slope: float
    dropout: float
    dtype: torch.dtype

    def values(self) -> TypedProduct:
        return TypedProduct(self.x, self.weight, self.graph, self.view, self.blocks, self.dtype)

    def logits(self, folded: Tensor) -> TypedProduct:
        """Of each edge's target. They depend on the edge's type, so they cannot be the query."""
        return TypedProduct(self.x, folded, self.graph, self.view.reading(PER_EDGE), 1, self.dtype)

    def attention(self, *tensors: Tensor) -> GatAttention:
        """From a query of zeros, the rows' keys and values, the logits and the row graph."""
        options = row_view(self.view), self.heads, self.slope, self.dropout, False
        return GatAttention(*tensors, self.seed, *options)  # type: ignore[call-arg,arg-type]

    def shapes(self) -> tuple[Shape, ...]:
        (x, (types, depth, columns)), heads = self.values().shapes(), self.heads
        width = max(columns * self.blocks // heads, 1) * heads
        weight, vectors = (types, depth, width // self.blocks), (width, heads)
        return x, weight, vectors, vectors, (self.view.num_edges, heads), (width,)


def in_blocks(matrices: Tensor, blocks: int) -> Tensor:
    """Splits the rows of each matrix."""
    return matrices.unflatten(-2, (blocks, -1))


def fold_query(weight: Tensor, q: Tensor, blocks: int, out: Tensor | None = None) -> Tensor:
    """`weight[r] q`, for each `r`."""
    if blocks == 1:
        return torch.matmul(weight, q, out=out)
    out = None if out is None else in_blocks(out, blocks)
    return torch.matmul(in_blocks(weight, blocks), in_blocks(q, blocks), out=out).flatten(1, 2)


def rgat(inputs: Rgat) -> tuple[Tensor, ...]:
    (value,), view = typed_product(inputs.values()), inputs.view
    (logits,) = typed_product(inputs.logits(fold_query(inputs.weight, inputs.q, inputs.blocks)))
    logits = logits if inputs.edge_logits is None else logits + inputs.edge_logits
    query, rows = value.new_zeros(view.num_targets, inputs.heads), row_graph(inputs.graph, view)
    (out,) = segment_attention(inputs.attention(query, value @ inputs.k, value, logits, rows))
    return (out if inputs.bias is None else out + inputs.bias,)

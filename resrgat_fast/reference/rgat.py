"""PyG's `RGATConv` on one set of nodes, with additive attention across relations.

Edge `e` runs from `j` to `i` and has the type `r`. Its value is `x_j weight[r]`, and its score is
`leaky_relu(x_i query_weight[r] + value key_weight^T + edge_logits[e])`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_EDGE, Ids, Shape, View
from .segment_attention import GatAttention, segment_attention
from .typed_product import TypedProduct, row_view, typed_product


class Rgat(NamedTuple):
    x: Tensor
    weight: Tensor  # as for `TypedProduct`
    query_weight: Tensor
    key_weight: Tensor
    edge_logits: Tensor | None
    graph: Ids
    row_graph: Ids
    seed: Ids | None
    view: View
    blocks: int
    heads: int
    slope: float
    dropout: float
    dtype: torch.dtype

    def values(self) -> TypedProduct:
        return TypedProduct(self.x, self.weight, self.graph, self.view, self.blocks, self.dtype)

    def queries(self) -> TypedProduct:
        view = self.view.reading(PER_EDGE)
        return TypedProduct(self.x, self.query_weight, self.graph, view, 1, self.dtype)

    def attention(self, value: Tensor, key: Tensor, logits: Tensor) -> GatAttention:
        """The target's logit depends on the type, so it comes with the edge, not as the query."""
        query = key.new_zeros(self.view.num_targets, self.heads)
        options = row_view(self.view), self.heads, self.slope, self.dropout, False
        return GatAttention(query, key, value, logits, self.row_graph, self.seed, *options)

    def shapes(self) -> tuple[Shape, ...]:
        (x, (types, depth, columns)), heads = self.values().shapes(), self.heads
        width = max(columns * self.blocks // heads, 1) * heads
        weight = types, depth, width // self.blocks
        return x, weight, (types, depth, heads), (heads, width), (self.view.num_edges, heads)


def rgat(inputs: Rgat) -> tuple[Tensor, ...]:
    (value,), (logits,) = typed_product(inputs.values()), typed_product(inputs.queries())
    logits = logits if inputs.edge_logits is None else logits + inputs.edge_logits
    return segment_attention(inputs.attention(value, value @ inputs.key_weight.T, logits))

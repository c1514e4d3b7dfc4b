"""PyG's `TransformerConv` on one set of nodes: project, attend, and add the root."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Ids, Shape, View
from ..core.tape import fixed
from .segment_attention import Attention, dot_variant, segment_attention


class Transformer(NamedTuple):
    x: Tensor
    weight: Tensor  # for the query, the key, the value and the root, stacked
    bias: Tensor
    edge_key: Tensor | None
    edge_weight: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    dropout: float
    dtype: torch.dtype  # of the products and the result

    def shapes(self) -> tuple[Shape, ...]:
        view, depth = self.view, self.x.shape[-1]
        width = max(self.weight.shape[0] // (4 * self.heads), 1) * self.heads
        features = width if self.edge_weight is None else self.edge_weight.shape[-1]
        table = (view.num_edges, features), (width, features)
        return (view.num_sources, depth), (4 * width, depth), (4 * width,), *table

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Attention:
        scale = fixed(query.shape[1] // self.heads) ** -0.5
        options = self.view, self.heads, scale, True, self.dropout, False
        table = self.edge_key, self.edge_weight
        return dot_variant(query, key, value, *table, self.graph, self.seed, *options)


def transformer(inputs: Transformer) -> tuple[Tensor, ...]:
    query, key, value, root = F.linear(inputs.x, inputs.weight, inputs.bias).chunk(4, 1)
    return (segment_attention(inputs.attention(query, key, value))[0] + root,)

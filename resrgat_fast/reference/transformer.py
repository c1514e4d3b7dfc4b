"""PyG's `TransformerConv` on one set of nodes: project, attend, and add the root."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Ids, Shape, View
from ..core.tape import fixed
from .segment_attention import DotAttention, segment_attention


class Transformer(NamedTuple):
    x: Tensor
    weight: Tensor  # for the query, the key, the value and the root, stacked
    bias: Tensor
    edge_key: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    dropout: float
    dtype: torch.dtype  # of the products and the result

    def shapes(self) -> tuple[Shape, ...]:
        view, depth = self.view, self.x.shape[-1]
        width = max(self.weight.shape[0] // (4 * self.heads), 1) * self.heads
        return (view.num_sources, depth), (4 * width, depth), (4 * width,), (view.num_edges, width)

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> DotAttention:
        scale = fixed(query.shape[1] // self.heads) ** -0.5
        options = self.view, self.heads, scale, True, self.dropout, False
        return DotAttention(query, key, value, self.edge_key, self.graph, self.seed, *options)


def transformer(inputs: Transformer) -> tuple[Tensor, ...]:
    query, key, value, root = F.linear(inputs.x, inputs.weight, inputs.bias).chunk(4, 1)
    return (segment_attention(inputs.attention(query, key, value))[0] + root,)

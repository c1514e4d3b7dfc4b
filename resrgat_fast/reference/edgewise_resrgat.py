"""A ResRGAT layer with a message for each edge: for `edge_attr`, and for `input_dropout`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Ids, Shape, View
from ..core.tape import fixed
from .edgewise_mlp import EdgewiseMlp, edgewise_mlp, vector_shapes
from .fold import Fold, Folded, fold, unit_vectors, weight_shapes
from .segment_attention import MessageAttention, segment_attention


class EdgewiseResRgat(NamedTuple):
    """As `ResRgat`. Its fold is of the unit vectors, whose tables are `W_a^T` and `W_Ka^T`."""

    x: Tensor
    weight_a: Tensor  # these six as in `Fold`
    bias_a: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight_query: Tensor
    weight_key: Tensor
    weight_b: Tensor  # these five as in `EdgewiseMlp`
    bias_b: Tensor
    table: Tensor | None
    edge_attr: Tensor | None
    self_vector: Tensor | None
    weight_value: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View  # PER_EDGE
    heads: int
    input_dropout: float
    dropout: float
    attention_dropout: float
    dtype: torch.dtype  # of the products

    def shapes(self) -> tuple[Shape, ...]:
        width = max(self.x.shape[-1] // self.heads, 1) * self.heads
        edge_dim, square = max(self.weight_a.shape[-1] - width, 1), (width, width)
        weights = *weight_shapes(self, width, edge_dim), square, (width,)  # type: ignore[arg-type]
        return (self.view.num_sources, width), *weights, *vector_shapes(self, edge_dim), square  # type: ignore[arg-type]

    def fold(self, units: Tensor) -> Fold:
        return Fold(*self[1:7], units, None, self.dtype)  # type: ignore[call-arg]

    def maps_of_nodes(self, node_weight: Tensor) -> Tensor:
        """Of `[W_x; W_Q]`, or of its gradient. A masked `x` meets `W_x` on each edge."""
        return node_weight[self.x.shape[1] :] if self.input_dropout else node_weight

    def map_of_edges(self, node_weight: Tensor) -> Tensor | None:
        return node_weight[: self.x.shape[1]] if self.input_dropout else None

    def mlp(self, folded: Folded, projected: tuple[Tensor, ...]) -> EdgewiseMlp:
        """`projected` has a tensor for each of the `maps_of_nodes`."""
        return EdgewiseMlp(  # type: ignore[call-arg]
            self.x,
            None if self.input_dropout else projected[0],
            self.map_of_edges(folded.node_weight),
            folded.edge_hidden,
            folded.bias,
            *self[7:12],
            self.graph,
            self.seed,
            self.view,
            self.norm_weight is not None,
            self.input_dropout,
            self.dropout,
            folded.edge_key is not None,
        )

    def attention(
        self, folded: Folded, query: Tensor, messages: Tensor, vectors: Tensor | None = None
    ) -> MessageAttention:
        edge_weight = None if folded.edge_key is None else folded.edge_key.T
        tensors = query, messages, folded.key_weight, vectors, None, edge_weight, self.weight_value
        scale = fixed(query.shape[1] // self.heads) ** -0.5
        options = self.view, self.heads, scale, self.attention_dropout, False
        return MessageAttention(*tensors, self.graph, self.seed, *options)  # type: ignore[arg-type]


def edgewise_resrgat(inputs: EdgewiseResRgat) -> tuple[Tensor, ...]:
    folded = fold(inputs.fold(unit_vectors(inputs.weight_a)))
    projected = F.linear(inputs.x, inputs.maps_of_nodes(folded.node_weight))
    parts = projected.chunk(1 if inputs.input_dropout else 2, 1)
    lines = edgewise_mlp(inputs.mlp(folded, parts))
    return segment_attention(inputs.attention(folded, parts[-1], *lines))

"""A ResRGAT layer, as four steps: fold, project, edge MLP and attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape, View
from ..core.tape import fixed
from .edge_mlp import EdgeMlp, edge_mlp
from .fold import Fold, Folded, fold, weight_shapes
from .project import Project, project
from .segment_attention import MaskedMessageAttention, MessageAttention, segment_attention


class ResRgat(NamedTuple):
    """Its methods give each step's inputs, from the results of the steps before."""

    x: Tensor
    weight_a: Tensor  # these eight as in `Fold`
    bias_a: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight_query: Tensor
    weight_key: Tensor
    vectors: Tensor
    self_vector: Tensor | None
    weight_b: Tensor
    bias_b: Tensor
    weight_value: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View  # PER_ROW
    heads: int
    dropout: float
    attention_dropout: float
    dtype: torch.dtype  # of the products

    def shapes(self) -> tuple[Shape, ...]:
        view, width = self.view, max(self.x.shape[-1] // self.heads, 1) * self.heads
        types, edge_dim = max(self.vectors.shape[0], view.num_types), self.vectors.shape[-1]
        weights, square = weight_shapes(self, width, edge_dim), (width, width)  # type: ignore[arg-type]
        if view.num_self and self.self_vector is None:
            raise ValueError("self edges need a self_vector, got None")
        last = (types, edge_dim), (edge_dim,), square, (width,), square
        return (view.num_sources, width), *weights, *last

    def fold(self) -> Fold:
        return Fold(*self[1:9], self.dtype)  # type: ignore[call-arg]

    def edge_mlp(self, folded: Folded, node_hidden: Tensor) -> EdgeMlp:
        """With `dropout`, attention adds the residual, once it has masked a row for each edge."""
        return EdgeMlp(
            self.x,
            node_hidden,
            folded.edge_hidden,
            folded.edge_moments,
            folded.bias,
            self.weight_b,
            self.bias_b,
            self.graph,
            self.view,
            self.vectors.shape[1],
            not self.dropout,
        )

    def attention(
        self,
        query: Tensor,
        messages: Tensor,
        key_weight: Tensor | None,
        edge_key: Tensor | None,
        return_weights: bool = False,
    ) -> MessageAttention | MaskedMessageAttention:
        tensors = query, messages, key_weight, edge_key
        scale = fixed(query.shape[1] // self.heads) ** -0.5
        rest = self.graph, self.seed, self.view, self.heads, scale, self.attention_dropout
        if not self.dropout:
            return MessageAttention(*tensors, None, None, self.weight_value, *rest, return_weights)  # type: ignore[arg-type]
        last = return_weights, self.dropout
        return MaskedMessageAttention(*tensors, self.x, self.weight_value, *rest, *last)  # type: ignore[arg-type]


def resrgat(inputs: ResRgat) -> tuple[Tensor, ...]:
    folded = fold(inputs.fold())
    node_hidden, query = project(Project(inputs.x, folded.node_weight, None))
    (messages,) = edge_mlp(inputs.edge_mlp(folded, node_hidden))
    return segment_attention(inputs.attention(query, messages, folded.key_weight, folded.edge_key))

"""The multiply-adds in each op's products, for `FlopCounterMode`. Other ops have no products."""

from collections.abc import Callable
from typing import Any

from ..core.layout import num_lines
from ..reference.edge_mlp import EdgeMlp
from ..reference.fold import Fold
from ..reference.head_logits import HeadLogits
from ..reference.khop import KHop, KHopTypes
from ..reference.project import Project
from ..reference.resrgat import ResRgat
from ..reference.segment_attention import (
    Attention,
    DotAttention,
    GatAttention,
    Gatv2Attention,
    MaskedMessageAttention,
    MessageAttention,
)
from ..reference.sgru import Sgru
from ..reference.transformer import Transformer


def _linear(inputs: Project | Transformer) -> int:
    return inputs.x.shape[0] * inputs.weight.numel()


def _on_edges(inputs: Any, width: int) -> int:
    return (inputs.view.num_edges + inputs.view.num_self) * width


def _fold(inputs: Fold) -> int:
    (width, joined), key = inputs.weight_a.shape, inputs.weight_key
    columns = joined - width + (0 if key is None else key.shape[1] - width)
    return (inputs.vectors.shape[0] + (inputs.self_vector is not None)) * width * columns


def _edge_mlp(inputs: EdgeMlp | ResRgat) -> int:
    return num_lines(inputs.view) * inputs.weight_b.numel()


def _attention(inputs: Attention) -> int:
    """Each edge's score, and its share of the sum."""
    value = inputs.key if inputs.value is None else inputs.value
    return _on_edges(inputs, inputs.key.shape[1] + value.shape[1])


def _message_attention(inputs: Any) -> int:
    """The key's weight goes into each query, so each head scores the whole message."""
    width = inputs[0].shape[1]
    return inputs.view.num_targets * width**2 + _on_edges(inputs, (inputs.heads + 1) * width)


def _resrgat(inputs: ResRgat) -> int:
    projection = 2 * inputs.x.shape[0] * inputs.x.shape[1] ** 2
    return _fold(inputs.fold()) + projection + _edge_mlp(inputs) + _message_attention(inputs)


def _khop_types(inputs: KHopTypes) -> int:
    nodes, types, max_hops = inputs.counts.shape
    return nodes * types * (max_hops + inputs.values.shape[1])


PRODUCTS: dict[type, Callable[[Any], int]] = {
    Project: _linear,
    Fold: _fold,
    EdgeMlp: _edge_mlp,
    DotAttention: _attention,
    GatAttention: _attention,
    Gatv2Attention: _attention,
    MessageAttention: _message_attention,
    MaskedMessageAttention: _message_attention,
    ResRgat: _resrgat,
    Transformer: lambda op: _linear(op) + _on_edges(op, op.weight.shape[0] // 2),
    HeadLogits: lambda op: op.x.numel() * (1 if op.second is None else 2),
    Sgru: lambda op: op.input.shape[0] * 5 * op.update_weight.numel(),  # four gates, and the update
    KHop: lambda op: (op.node.shape[1] + op.view.num_rows * op.max_hops) * op.values.shape[1],
    KHopTypes: _khop_types,
}

"""Attention over the edges into each target: five variants of one skeleton.

    out_v^h = sum over edges e into v of dropout(softmax(score)_e^h) value_e^h

A variant has the fields that it needs. For the others it has constants, so that a backend reads
any variant in the same way. Below, `q` is the target's query, `k` the edge's key, and `a` its line
of the edge table `edge_key`, or 0. The weights, if asked for, are `[edges + self edges, H]`, before
dropout, and 0 on dropped loops.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import PER_ROW, PER_SOURCE, Ids, Shape, View, num_lines, num_nodes, table_lines
from .dropout import ATTENTION_STREAM, MESSAGE_STREAM, drop
from .edges import edge_list, message_lines, sum_by
from .segment_softmax import softmax_by

DOT, PROJECTED, ADDITIVE = range(3)  # the score functions

# What a variant has for each field that it lacks.
_CONSTANTS = {
    "value": None,  # the key serves
    "weight": None,
    "residual": None,
    "scale": 1.0,
    "slope": 0.0,
    "edge_in_value": False,
    "message_dropout": 0.0,
}
# What a backend may read of any variant.
FIELDS = (
    "query",
    "key",
    "edge_key",
    "graph",
    "seed",
    "view",
    "heads",
    "dropout",
    "score",
    *_CONSTANTS,
)


class DotAttention(NamedTuple):
    """The score is `scale * <q^h, k^h + a^h>`. Keys and values are `PER_SOURCE` or `PER_EDGE`."""

    query: Tensor
    key: Tensor
    value: Tensor
    edge_key: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    scale: float
    edge_in_value: bool  # adds `a` to the value too
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        width = _whole_heads(self.query, self.heads)
        values = width if self.edge_in_value else _whole_heads(self.value, self.heads)
        query, key, edge_key = _by_source(self.view, width)
        key = key if self.view.lines == PER_SOURCE else edge_key
        return query, key, (key[0], values), edge_key


class GatAttention(NamedTuple):
    """The score is `leaky_relu(q^h + k^h + a^h)`, of one logit for each head. `PER_SOURCE`."""

    query: Tensor
    key: Tensor
    value: Tensor
    edge_key: Tensor | None
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    slope: float
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        query, key, edge_key = _by_source(self.view, self.heads)
        return query, key, (key[0], _whole_heads(self.value, self.heads)), edge_key


class Gatv2Attention(NamedTuple):
    """The score is `<weight^h, leaky_relu(q^h + k^h + a^h)>`, and the value `k`. `PER_SOURCE`."""

    query: Tensor
    key: Tensor
    edge_key: Tensor | None
    weight: Tensor
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    slope: float
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        width = _whole_heads(self.query, self.heads)
        return *_by_source(self.view, width), (1, self.heads, width // self.heads)


class MessageAttention(NamedTuple):
    """The score is `scale * <q^h, (weight k)^h + a^h>`. Keys are `PER_ROW` or `PER_EDGE`."""

    query: Tensor
    key: Tensor
    weight: Tensor
    edge_key: Tensor | None
    value: Tensor | None  # None to use the key
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    scale: float
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        query, key, *tables = _by_message(self)
        return query, key, *tables, key


class MaskedMessageAttention(NamedTuple):
    """`MessageAttention` with `residual[source] + message_dropout(key)` as key and value."""

    query: Tensor
    key: Tensor
    weight: Tensor
    edge_key: Tensor | None
    residual: Tensor
    graph: Ids
    seed: Ids
    view: View
    heads: int
    scale: float
    dropout: float
    return_weights: bool
    message_dropout: float

    def shapes(self) -> tuple[Shape, ...]:
        query, *others = _by_message(self)
        return query, *others, (num_nodes(self.view), query[1])


_SCORES: dict[Any, Any] = {
    DotAttention: DOT,
    GatAttention: ADDITIVE,
    Gatv2Attention: ADDITIVE,
    MessageAttention: PROJECTED,
    MaskedMessageAttention: PROJECTED,
}
for _variant, _score in _SCORES.items():
    for _name, _constant in {**_CONSTANTS, "score": _score}.items():
        if _name not in _variant._fields:
            setattr(_variant, _name, _constant)

Attention = Any  # one of the five, with its constants


def _whole_heads(lines: Tensor, heads: int) -> int:
    return max(lines.shape[-1] // heads, 1) * heads


def _by_source(view: View, width: int) -> tuple[Shape, Shape, Shape]:
    """Of the query, the key and the edge table."""
    edges = view.num_edges + view.num_self
    return (view.num_targets, width), (num_nodes(view), width), (edges, width)


def _by_message(inputs: MessageAttention | MaskedMessageAttention) -> tuple[Shape, ...]:
    """Of the query, the key, the weight and the edge table."""
    view, width = inputs.view, _whole_heads(inputs.query, inputs.heads)
    lines = view.num_targets, num_lines(view), width, table_lines(view, inputs.edge_key)
    return tuple((size, width) for size in lines)


def segment_attention(inputs: Attention) -> tuple[Tensor, ...]:
    view, heads = inputs.view, inputs.heads
    source, target, line = edge_list(inputs.graph, view)

    def by_head(lines: Tensor) -> Tensor:
        return lines.unflatten(1, (heads, lines.size(1) // heads))

    key = inputs.key.index_select(0, line)
    if inputs.residual is not None:
        key = drop(key, inputs.seed, inputs.message_dropout, MESSAGE_STREAM)
        key = key + inputs.residual.index_select(0, source)
    value = key if inputs.value is None else inputs.value.index_select(0, line)
    if inputs.score == PROJECTED:
        key = key @ inputs.weight.T
    if inputs.edge_key is not None:
        table = message_lines(inputs.graph, view, inputs.edge_key.size(0)).table
        table = table.index_select(0, line) if view.lines == PER_ROW else table
        edge_key = inputs.edge_key.index_select(0, table)
        key = key + edge_key
        value = value + edge_key if inputs.edge_in_value else value

    query = inputs.query.index_select(0, target)
    if inputs.score == ADDITIVE:
        score = F.leaky_relu(query + key, inputs.slope)
        if inputs.weight is not None:
            score = (by_head(score) * inputs.weight).sum(2)
    else:
        score = by_head(query * key).sum(2) * inputs.scale
    if view.drop_loops:
        stored = torch.arange(source.size(0), device=source.device) < view.num_edges
        loop = (stored & (source == target)).unsqueeze(1)
        score, value = score.masked_fill(loop, -torch.inf), value.masked_fill(loop, 0)
    weights = softmax_by(score, target, view.num_targets)
    kept = drop(weights, inputs.seed, inputs.dropout, ATTENTION_STREAM)
    out = sum_by((kept.unsqueeze(2) * by_head(value)).flatten(1), target, view.num_targets)
    return (out, weights) if inputs.return_weights else (out,)

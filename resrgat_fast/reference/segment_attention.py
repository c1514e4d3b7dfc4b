"""Attention over the edges into each target: variants of one skeleton.

    out_v^h = sum over edges e into v of dropout(softmax(score)_e^h) value_e^h

A variant has the fields that it needs. For the others it has constants, so that a backend reads
any variant in the same way. Below, `q` is the target's query, `k` the edge's key, and `a` its line
of the edge table `edge_key`, or 0. With `edge_weight` the table is *narrow*, and `a` is that weight
times its line. The weights, if asked for, are `[edges + self edges, H]`, before dropout, and 0 on
dropped loops.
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
    "edge_weight": None,
    "value_weight": None,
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
        return _of_dot(self)


class NarrowDotAttention(NamedTuple):
    """`DotAttention` with a narrow table."""

    query: Tensor
    key: Tensor
    value: Tensor
    edge_key: Tensor
    edge_weight: Tensor
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    scale: float
    edge_in_value: bool
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        *others, table = _of_dot(self)
        return *others, *_narrow(self, table)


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
        return _of_gatv2(self)


class NarrowGatv2Attention(NamedTuple):
    """`Gatv2Attention` with a narrow table."""

    query: Tensor
    key: Tensor
    edge_key: Tensor
    weight: Tensor
    edge_weight: Tensor
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    slope: float
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        query, key, table, weight = _of_gatv2(self)
        table, edge_weight = _narrow(self, table)
        return query, key, table, weight, edge_weight


class MessageAttention(NamedTuple):
    """The score is `scale * <q^h, (weight k)^h + a^h>`. Keys are `PER_ROW` or `PER_EDGE`."""

    query: Tensor
    key: Tensor
    weight: Tensor
    edge_key: Tensor | None
    value: Tensor | None  # None to use the key
    edge_weight: Tensor | None  # not for `PER_ROW`
    value_weight: Tensor | None  # makes the value `value_weight k`
    graph: Ids
    seed: Ids | None
    view: View
    heads: int
    scale: float
    dropout: float
    return_weights: bool

    def shapes(self) -> tuple[Shape, ...]:
        if self.value is not None and self.value_weight is not None:
            raise ValueError("value and value_weight exclude each other, got both")
        query, key, weight, table, edge_weight = _by_message(self)
        return query, key, weight, table, key, edge_weight, weight


class MaskedMessageAttention(NamedTuple):
    """`MessageAttention` with `residual[source] + message_dropout(key)` as key and value."""

    query: Tensor
    key: Tensor
    weight: Tensor
    edge_key: Tensor | None
    residual: Tensor
    value_weight: Tensor | None
    graph: Ids
    seed: Ids
    view: View
    heads: int
    scale: float
    dropout: float
    return_weights: bool
    message_dropout: float

    def shapes(self) -> tuple[Shape, ...]:
        query, key, weight, table, _ = _by_message(self)
        return query, key, weight, table, (num_nodes(self.view), query[1]), weight


_SCORES: dict[Any, Any] = {
    DotAttention: DOT,
    NarrowDotAttention: DOT,
    GatAttention: ADDITIVE,
    Gatv2Attention: ADDITIVE,
    NarrowGatv2Attention: ADDITIVE,
    MessageAttention: PROJECTED,
    MaskedMessageAttention: PROJECTED,
}
for _variant, _score in _SCORES.items():
    for _name, _constant in {**_CONSTANTS, "score": _score}.items():
        if _name not in _variant._fields:
            setattr(_variant, _name, _constant)

Attention = Any  # one of the variants, with its constants


def dot_variant(*fields: Any) -> Attention:
    """From the fields of `NarrowDotAttention`, whose `edge_weight` may be None here."""
    if fields[4] is None:
        return DotAttention(*fields[:4], *fields[5:])
    return NarrowDotAttention(*fields)


def _whole_heads(lines: Tensor, heads: int) -> int:
    return max(lines.shape[-1] // heads, 1) * heads


def _by_source(view: View, width: int) -> tuple[Shape, Shape, Shape]:
    """Of the query, the key and the edge table."""
    edges = view.num_edges + view.num_self
    return (view.num_targets, width), (num_nodes(view), width), (edges, width)


def _narrow(inputs: Attention, table: Shape) -> tuple[Shape, Shape]:
    """Of the edge table and of `edge_weight`, from the table's shape at full width."""
    if inputs.edge_weight is None:
        return table, ()
    if inputs.edge_key is None or inputs.view.lines == PER_ROW:
        raise ValueError("edge_weight needs an edge_key with a line for each edge")
    features = max(inputs.edge_key.shape[-1], 1)
    return (table[0], features), (table[1], features)


def _of_dot(inputs: Attention) -> tuple[Shape, ...]:
    width = _whole_heads(inputs.query, inputs.heads)
    values = width if inputs.edge_in_value else _whole_heads(inputs.value, inputs.heads)
    query, key, edge_key = _by_source(inputs.view, width)
    key = key if inputs.view.lines == PER_SOURCE else edge_key
    return query, key, (key[0], values), edge_key


def _of_gatv2(inputs: Attention) -> tuple[Shape, ...]:
    width = _whole_heads(inputs.query, inputs.heads)
    return *_by_source(inputs.view, width), (1, inputs.heads, width // inputs.heads)


def _by_message(inputs: Attention) -> tuple[Shape, ...]:
    """Of the query, the key, the weight, the edge table and `edge_weight`."""
    view, width = inputs.view, _whole_heads(inputs.query, inputs.heads)
    table = _narrow(inputs, (table_lines(view, inputs.edge_key), width))
    return (view.num_targets, width), (num_lines(view), width), (width, width), *table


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
    if inputs.value_weight is not None:
        value = value @ inputs.value_weight.T
    if inputs.score == PROJECTED:
        key = key @ inputs.weight.T
    if inputs.edge_key is not None:
        table = message_lines(inputs.graph, view, inputs.edge_key.size(0)).table
        table = table.index_select(0, line) if view.lines == PER_ROW else table
        edge_key = inputs.edge_key.index_select(0, table)
        if inputs.edge_weight is not None:
            edge_key = edge_key @ inputs.edge_weight.T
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

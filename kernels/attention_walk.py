"""Attention's walk over each target's edges: the forward pass, and the first step of backward.

Tiles are `[targets, heads, channels]`. `PROJECTED` forms no key: `<q^h, (W k)^h>` is
`<W_h^T q^h, k>`, so each head gets a *wide* query that meets the whole of `k`. That of head `h`
and target `v` is line `h * targets + v`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .dropout import drop
from .edges import Edge, count_incoming, incoming_edge
from .online import base_of, inverse_of, raise_peak
from .segments import Span, own_span
from .tiles import load, program_columns, program_lines, store, zeros


class Channels(NamedTuple):
    """Where a tile's channels lie in a line, and which of them exist."""

    at: tl.tensor
    mask: tl.tensor


@triton.jit
def head_channels(
    head: tl.tensor, HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> Channels:
    channel = tl.arange(0, BLOCK)[None, None, :]
    return Channels(head * CHANNELS + channel, (head < HEADS) & (channel < CHANNELS))


@triton.jit
def own_tile(op: tl.tuple) -> tuple[Span, tl.tensor]:
    """This program's targets and heads."""
    span = own_span(op, op.graph.target_ptr, program_lines(op.lines)[:, None, None])
    return span, program_columns(op.head_block)[None, :, None]


@triton.jit
def message(op: tl.tuple, edge: Edge, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The edge's line of `key`, after dropout and with its residual."""
    key = load(op.key, edge.line, column, edge.live & mask)
    if op.residual is not None:
        key = drop(key, op.seed, op.message_mask, edge.id, column)
        key += load(op.residual, edge.source, column, edge.live & mask)
    return key


@triton.jit
def head_key(op: tl.tuple, edge: Edge, channels: Channels) -> tl.tensor:
    """What meets a head's own slice of the query. For `PROJECTED` that is the edge's part alone."""
    if op.projected:
        key = load(op.edge_key, edge.table, channels.at, edge.live & channels.mask)
    else:
        key = message(op, edge, channels.at, channels.mask)
        if op.edge_key is not None:
            key += load(op.edge_key, edge.table, channels.at, edge.live & channels.mask)
    return key


@triton.jit
def leaky(through: tl.tensor, sign: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    return tl.where(sign > 0, through, through * SLOPE)


@triton.jit
def weighted(op: tl.tuple, terms: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Times GATv2's vector. GAT has none."""
    if op.score_weight is not None:
        terms *= load(op.score_weight, 0, column, mask)
    return terms


@triton.jit
def _value(op: tl.tuple, edge: Edge, channels: Channels) -> tl.tensor:
    if op.value is None:
        value = message(op, edge, channels.at, channels.mask)
    else:
        value = load(op.value, edge.line, channels.at, edge.live & channels.mask)
    if op.edge_in_value:
        value += load(op.edge_key, edge.table, channels.at, edge.live & channels.mask)
    return value


@triton.jit
def softmax_walk(
    op: tl.tuple, span: Span, head: tl.tensor, outs: Channels
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores' peak, the sum of `w = exp(score - peak)`, and that of `w * dropout(value)`.

    With `op.grad`, `d_alpha = <grad, value>` stands for the value.
    """
    keys = head_channels(head, op.heads, op.key_channels, op.key_block)
    values = head_channels(head, op.heads, op.value_channels, op.value_block)
    query = load(op.query, span.segment, keys.at, span.live & keys.mask)
    if op.projected:
        wide, real = tl.arange(0, op.wide_block)[None, None, :], span.live & (head < op.heads)
        wide_query = load(op.wide_query, head * op.segments + span.segment, wide, real)
    if op.additive:
        score_weight = weighted(op, zeros(keys.at.shape, op.query) + 1, keys.at, keys.mask)
    if op.grad is not None:
        grad = load(op.grad, span.segment, values.at, span.live & values.mask)

    total = zeros((op.lines, op.head_block, 1), op.query)
    peak = total - float("inf")
    out = zeros((op.lines, op.head_block, outs.at.shape[2]), op.query)
    count = count_incoming(op, span)
    for step in range(tl.max(count)):
        edge = incoming_edge(op, span, count, step)
        if op.additive:
            joined = query + head_key(op, edge, keys)
            score = tl.sum(score_weight * leaky(joined, joined, op.slope), 2, keep_dims=True)
        elif op.projected:
            key = message(op, edge, wide, True)
            score = tl.sum(wide_query * key, 2, keep_dims=True)
            if op.edge_key is not None:
                score += tl.sum(query * head_key(op, edge, keys), 2, keep_dims=True)
            score *= op.scale
        else:
            score = tl.sum(query * head_key(op, edge, keys), 2, keep_dims=True) * op.scale
        score = tl.where(edge.live, score, float("-inf"))
        store(op.scores, edge.id, head, edge.exists, score)

        value = _value(op, edge, values)
        if op.grad is not None:
            value = tl.where(edge.live, tl.sum(grad * value, 2, keep_dims=True), 0.0)
        value = drop(value, op.seed, op.weight_mask, edge.id, head)
        if op.grad_weights is not None:
            value += load(op.grad_weights, edge.id, head, edge.live)
        store(op.d_alpha, edge.id, head, edge.exists, value)
        peak, factor, weight = raise_peak(peak, score)
        total = total * factor + weight
        out = out * factor + weight * value
    return peak, total, out


@triton.jit
def attend(op: tl.tuple) -> None:
    """`out = sum(alpha * dropout(value))`, or with `op.grad`, `sum(alpha * d_alpha)`.

    A line of the scratch holds a piece's peaks, then its sums of weights, then its sums.
    """
    span, head = own_tile(op)
    if op.grad is None:
        outs = head_channels(head, op.heads, op.value_channels, op.value_block)
    else:
        outs = Channels(head, head < op.heads)
    peak, total, out = softmax_walk(op, span, head, outs)
    real, out_at = head < op.heads, 2 * op.heads + outs.at
    if op.tail:
        store(op.scratch, span.item, head, span.live & real, peak)
        store(op.scratch, span.item, op.heads + head, span.live & real, total)
        store(op.scratch, span.item, out_at, span.live & outs.mask, out)
    else:
        if op.scratch is not None:
            for step in range(tl.max(span.pieces)):
                at, live = span.first_piece + step, step < span.pieces
                other = tl.where(live, load(op.scratch, at, head, live & real), float("-inf"))
                peak, factor, weight = raise_peak(peak, other)
                total = total * factor + weight * load(op.scratch, at, op.heads + head, live & real)
                out = out * factor + weight * load(op.scratch, at, out_at, live & outs.mask)
        inverse = inverse_of(total)
        store(op.out, span.item, outs.at, span.live & outs.mask, out * inverse)
        store(op.peak, span.item, head, span.live, base_of(peak))
        store(op.inverse_sum, span.item, head, span.live, inverse)

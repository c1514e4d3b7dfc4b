"""The last two steps of attention's backward: sums by target, then by line of the key."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .attention_walk import Blocks, Operands, Walked, head_columns, head_key, leaky, message
from .dropout import drop
from .edges import SIZES, Incoming, Sizes, count_incoming, incoming_edge
from .segments import find_span, finish_sum
from .tiles import END, Matrix, load, lookup, program_lines, store, zeros


class PerEdge(NamedTuple):
    """`[edges, H]` each, and 0 on dropped loops."""

    d_score: Any  # times the scale, except for ADDITIVE
    kept: Any  # alpha after dropout


class TargetSums(NamedTuple):
    query: Any
    wide_query: Any
    score_weight: Any  # each target's share
    end: tl.constexpr = END


class Outgoing(NamedTuple):
    """The edges of each line. Without `ptr`, a line is an edge."""

    ptr: Any
    slots: Any
    targets: Any
    edge_of_slot: Any


class LineSums(NamedTuple):
    key: Any
    value: Any
    residual: Any
    edge_key: Any  # where a line's edges share their table line
    edge_key_by_edge: Any  # where they do not: a Matrix
    end: tl.constexpr = END


@triton.jit(do_not_specialize=[*SIZES, "targets", "piece"])
def attention_by_target(
    op: Operands,
    graph: Incoming,
    blocks: Blocks,
    walked: Walked,
    edges: PerEdge,
    sums: TargetSums,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_self: tl.tensor,
    self_offset: tl.tensor,
    last_table: tl.tensor,
    targets: tl.tensor,
    piece: tl.tensor,
    TAIL: tl.constexpr,
) -> None:
    """`d_score = alpha * (d_alpha - sum(alpha * d_alpha))`, and what it gives the queries."""
    sizes = Sizes(num_edges, num_rows, num_self, self_offset, last_table)
    item = program_lines(blocks.lines)[:, None, None]
    span = find_span(graph.ptr, item, targets, targets, 0, piece, TAIL)
    head = tl.program_id(1) * blocks.heads + tl.arange(0, blocks.heads)[None, :, None]
    keys = head_columns(head, op.heads, op.key_channels, blocks.key)
    peak = load(walked.peak, span.segment, head, span.live)
    inverse = load(walked.inverse_sum, span.segment, head, span.live)
    mean = load(walked.out, span.segment, head, span.live)
    if op.score_weight is not None:
        query = load(op.query, span.segment, keys.at, span.live & keys.mask)

    d_query = zeros((blocks.lines, blocks.heads, blocks.key), op.query)
    d_score_weight = d_query
    d_wide_query = zeros((blocks.lines, blocks.heads, blocks.wide), op.query)
    count = count_incoming(span, sizes, TAIL)
    for step in range(tl.max(count)):
        edge = incoming_edge(graph, sizes, span, count, step)
        alpha = tl.exp(load(walked.scores, edge.id, head, edge.live) - peak) * inverse
        d_score = alpha * (load(walked.d_alpha, edge.id, head, edge.live) - mean)
        alpha, d_score = tl.where(edge.live, alpha, 0.0), tl.where(edge.live, d_score, 0.0)
        if op.score_weight is not None:
            joined = query + head_key(op, edge, keys)
            d_query += leaky(d_score, joined, op.scale)
            d_score_weight += d_score * leaky(joined, joined, op.scale)
        else:
            d_score *= op.scale
            if op.wide_query is not None:
                column = tl.arange(0, blocks.wide)[None, None, :]
                d_wide_query += d_score * message(op, edge, column, True)
            if op.wide_query is None or op.edge_key is not None:
                d_query += d_score * head_key(op, edge, keys)
        store(edges.d_score, edge.id, head, edge.exists, d_score)
        store(edges.kept, edge.id, head, edge.exists, drop(alpha, op.weight_mask, edge.id, head))

    if op.score_weight is not None:
        d_query *= load(op.score_weight, 0, keys.at, keys.mask)
        finish_sum(sums.score_weight, span, keys.at, keys.mask, d_score_weight, TAIL)
    if op.wide_query is not None:
        wide = head_columns(head, op.heads, op.key.width, blocks.wide)
        finish_sum(sums.wide_query, span, wide.at, wide.mask, d_wide_query, TAIL)
    finish_sum(sums.query, span, keys.at, keys.mask, d_query, TAIL)


@triton.jit(
    do_not_specialize=[
        "num_edges",
        "num_self",
        "first_self",
        "last_table",
        "lines",
        "listed",
        "piece",
    ]
)
def attention_by_line(
    op: Operands,
    graph: Outgoing,
    grad: Matrix,
    edges: PerEdge,
    sums: LineSums,
    type_of_row: tl.tensor,
    num_edges: tl.tensor,
    num_self: tl.tensor,
    first_self: tl.tensor,
    last_table: tl.tensor,
    lines: tl.tensor,
    listed: tl.tensor,
    piece: tl.tensor,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Given `edges`, every column is a sum of its own: tiles are `[lines, columns]`."""
    item = program_lines(LINES)[:, None]
    span = find_span(graph.ptr, item, lines, listed, 0, piece, TAIL)
    line, own = span.segment, span.segment - first_self
    count = span.length
    if not TAIL:
        count += (span.live & (own >= 0) & (own < num_self)).to(tl.int32)
    keys = tl.program_id(1) * KEYS + tl.arange(0, KEYS)[None, :]
    values = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]

    d_key = zeros((LINES, KEYS), op.query)
    d_residual, d_edge_key = d_key, d_key
    d_value = zeros((LINES, VALUES), op.query)
    for step in range(tl.max(count)):
        live, stored, at = step < count, step < span.length, span.start + step
        edge = at
        if graph.slots is not None:
            edge = lookup(graph.edge_of_slot, lookup(graph.slots, at, stored), stored)
        edge = tl.where(stored, edge, own + num_edges)
        target = tl.where(stored, lookup(graph.targets, at, stored), own)

        # What the edge's key, or for PROJECTED its table line, gets through the score.
        to_edge = load(op.query, target, keys, live)
        d_score = load(edges.d_score, edge, keys // op.key_channels, live)
        if op.score_weight is not None:
            joined = load(op.key, line, keys, live)
            if op.edge_key is not None:
                table = tl.minimum(edge, last_table)
                if type_of_row is not None:
                    table = tl.where(stored, lookup(type_of_row, line, stored), last_table)
                joined += load(op.edge_key, table, keys, live)
            d_score *= load(op.score_weight, 0, keys, True)
            to_edge = leaky(d_score, to_edge + joined, op.scale)
        else:
            to_edge *= d_score
        to_key = to_edge
        if op.wide_query is not None:
            to_key = zeros((LINES, KEYS), op.query)
            for head in range(op.heads):
                column = head * op.key.width + keys
                wide_query = load(op.wide_query, target, column, live & (keys < op.key.width))
                to_key += load(edges.d_score, edge, head, live) * wide_query

        kept = load(edges.kept, edge, values // op.value_channels, live)
        to_value = kept * load(grad, target, values, live)
        if op.value is None:
            to_key += to_value
        else:
            d_value += to_value
        if op.edge_in_value:
            to_edge += to_value
        if op.residual is not None:
            d_residual += to_key
            to_key = drop(to_key, op.message_mask, edge, keys)
        d_key += to_key
        d_edge_key += to_edge
        if sums.edge_key_by_edge is not None:
            store(sums.edge_key_by_edge, edge, keys, live, to_edge)

    if sums.key is not None:
        finish_sum(sums.key, span, keys, True, d_key, TAIL)
    if sums.value is not None:
        finish_sum(sums.value, span, values, True, d_value, TAIL)
    if sums.residual is not None:
        finish_sum(sums.residual, span, keys, True, d_residual, TAIL)
    if sums.edge_key is not None:
        finish_sum(sums.edge_key, span, keys, True, d_edge_key, TAIL)

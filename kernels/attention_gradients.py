"""The last two steps of attention's backward: sums by target, then by line of the key.

The first leaves `op.terms` for the second: for each edge its `d_score`, times any scale, and then
its `alpha` after dropout. Both are 0 on dropped loops.
"""

import triton
import triton.language as tl

from .attention_walk import (
    Channels,
    head_channels,
    head_key,
    leaky,
    message,
    own_tile,
    softmax_walk,
    weighted,
)
from .dropout import drop
from .edges import count_incoming, incoming_edge
from .online import base_of, inverse_of
from .segments import find_span, finish_sum, merge_sum
from .tiles import load, lookup, program_columns, program_lines, store, zeros


@triton.jit
def attention_by_target(op: tl.tuple) -> None:
    """`d_score = alpha * (d_alpha - sum(alpha * d_alpha))`, and `d_q = sum(d_score dscore/dq)`.

    Where a target may be split among programs, `attend` has already found that sum.
    """
    span, head = own_tile(op)
    keys = head_channels(head, op.heads, op.key_channels, op.key_block)
    if op.scratch is None:
        peak, total, mean = softmax_walk(op, span, head, Channels(head, head < op.heads))
        peak, inverse = base_of(peak), inverse_of(total)
        mean *= inverse
        tl.debug_barrier()  # another warp may have stored the scores that this one loads
    else:
        peak = load(op.peak, span.segment, head, span.live)
        inverse = load(op.inverse_sum, span.segment, head, span.live)
        mean = load(op.out, span.segment, head, span.live)
    if op.additive:
        query = load(op.query, span.segment, keys.at, span.live & keys.mask)

    d_query = zeros((op.lines, op.head_block, op.key_block), op.query)
    d_score_weight = d_query
    d_wide_query = zeros((op.lines, op.head_block, op.wide_block), op.query)
    count = count_incoming(op, span)
    for step in range(tl.max(count)):
        edge = incoming_edge(op, span, count, step)
        alpha = tl.exp(load(op.scores, edge.id, head, edge.live) - peak) * inverse
        d_score = alpha * (load(op.d_alpha, edge.id, head, edge.live) - mean)
        alpha, d_score = tl.where(edge.live, alpha, 0.0), tl.where(edge.live, d_score, 0.0)
        if op.additive:
            joined = query + head_key(op, edge, keys)
            d_query += leaky(d_score, joined, op.slope)
            d_score_weight += d_score * leaky(joined, joined, op.slope)
        else:
            d_score *= op.scale
            if op.projected:
                column = tl.arange(0, op.wide_block)[None, None, :]
                d_wide_query += d_score * message(op, edge, column, True)
            if not op.projected or op.edge_key is not None:
                d_query += d_score * head_key(op, edge, keys)
        store(op.terms, edge.id, head, edge.exists & (head < op.heads), d_score)
        kept = drop(alpha, op.seed, op.weight_mask, edge.id, head)
        store(op.terms, edge.id, op.heads + head, edge.exists, kept)

    d_query = weighted(op, d_query, keys.at, keys.mask)
    finish_sum(op, op.d_query, 0, span, keys.at, keys.mask, d_query)
    if op.projected:
        wide = head_channels(head, op.heads, op.key.width, op.wide_block)
        at = op.key.width + wide.at
        d_wide_query = merge_sum(op.scratch, span, at, wide.mask, d_wide_query, op.tail)
        if not op.tail:
            line, column = (
                head * op.segments + span.item,
                tl.arange(0, op.wide_block)[None, None, :],
            )
            store(op.to_weight, line, column, span.live & (head < op.heads), d_wide_query)
    else:
        finish_sum(op, op.to_weight, op.key.width, span, keys.at, keys.mask, d_score_weight)


@triton.jit
def attention_by_line(op: tl.tuple) -> None:
    """`d_k = sum(d_score dscore/dk)` and `d_v = sum(alpha grad)`, over the edges of a line.

    Given the terms, every column is a sum of its own: tiles are `[lines, columns]`.
    """
    graph, item = op.graph, program_lines(op.lines)[:, None]
    sizes = op.segments, op.listed, 0, op.piece
    if op.per_edge:
        span = find_span(None, item, *sizes, op.scratch, op.tail)
    else:
        ptr = graph.row_ptr if op.per_row else graph.source_ptr
        span = find_span(ptr, item, *sizes, op.scratch, op.tail)
    line, own = span.segment, span.segment - op.first_self
    count = span.length
    if not op.tail:
        count += (span.live & (own >= 0) & (own < graph.num_self)).to(tl.int32)
    keys, values = program_columns(op.key_block)[None, :], program_columns(op.value_block)[None, :]

    d_key = zeros((op.lines, op.key_block), op.query)
    d_residual, d_edge_key = d_key, d_key
    d_value = zeros((op.lines, op.value_block), op.query)
    for step in range(tl.max(count)):
        live, stored, at = step < count, step < span.length, span.start + step
        if op.per_edge:
            edge, target = at, lookup(graph.target, at, stored)
        else:
            edge = lookup(graph.edge_of_slot, lookup(graph.slot_by_source, at, stored), stored)
            target = lookup(graph.target_by_source, at, stored)
        edge, target = tl.where(stored, edge, own + graph.num_edges), tl.where(stored, target, own)

        # What the edge's key, or for PROJECTED its table line, gets through the score.
        to_edge = load(op.query, target, keys, live)
        d_score = load(op.terms, edge, keys // op.key_channels, live & (keys < op.key.width))
        if op.additive:
            joined = load(op.key, line, keys, live)
            if op.edge_key is not None:
                joined += load(op.edge_key, edge, keys, live)
            to_edge = leaky(weighted(op, d_score, keys, True), to_edge + joined, op.slope)
        else:
            to_edge *= d_score
        to_key = to_edge
        if op.projected:
            to_key = zeros((op.lines, op.key_block), op.query)
            for head in range(op.heads):
                wide_query = load(op.wide_query, head * op.targets + target, keys, live)
                to_key += load(op.terms, edge, head, live) * wide_query

        kept = load(op.terms, edge, op.heads + values // op.value_channels, live)
        to_value = kept * load(op.grad, target, values, live)
        if op.value is None:
            to_key += to_value
        else:
            d_value += to_value
        if op.edge_in_value:
            to_edge += to_value
        if op.residual is not None:
            d_residual += to_key
            to_key = drop(to_key, op.seed, op.message_mask, edge, keys)
        d_key += to_key
        d_edge_key += to_edge
        store(op.own_edge_key, edge, keys, live & (edge < op.own_lines), to_edge)

    finish_sum(op, op.d_key, 0, span, keys, True, d_key)
    finish_sum(op, op.to_residual, op.key.width, span, keys, True, d_residual)
    finish_sum(op, op.to_edge_key, 2 * op.key.width, span, keys, True, d_edge_key)
    finish_sum(op, op.d_value, 3 * op.key.width, span, values, True, d_value)

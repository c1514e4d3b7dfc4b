"""The other half of attention's backward: what each line of the keys and values gets."""

import triton
import triton.language as tl

from .attention_terms import leaky_slope
from .dropout import drop
from .segments import Span, find_span, merge_sum
from .slices import tile_of, window
from .tiles import load, program_lines, store, zeros


@triton.jit
def _weights(
    op: tl.tuple, edge: tl.tuple, head: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`d_score` times any scale, and `alpha` after dropout. Both are 0 on a dropped loop."""
    place, target, edge_id = edge
    score = load(op.terms, place, head, live)
    d_alpha = load(op.terms, place, op.heads + head, live)
    alpha = tl.exp(score - load(op.peak, target, head, live))
    alpha *= load(op.inverse_sum, target, head, live)
    d_score = alpha * (d_alpha - load(op.mean, target, head, live)) * op.scale
    if op.drop_loops:
        kept = score != float("-inf")
        alpha, d_score = tl.where(kept, alpha, 0.0), tl.where(kept, d_score, 0.0)
    return d_score, drop(alpha, op.seed, op.weight_mask, edge_id, tl.cast(head, tl.int32))


@triton.jit
def _edge_at(op: tl.tuple, at: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The edge's line of `op.terms`, its target and its id."""
    graph = op.graph
    if op.per_edge:
        edge = at, tl.load(graph.target + at, exists, 0), at
    else:
        slot = tl.load(graph.slot_by_source + at, exists, 0)
        target = tl.load(graph.target_by_source + at, exists, 0)
        edge = slot, target, tl.load(graph.edge_of_slot + slot, exists, 0)
    return edge


@triton.jit
def _through(
    op: tl.tuple,
    parts: tl.tuple,
    edge: tl.tuple,
    column: tl.tensor,
    mask: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """What a wide or narrow part gets: `sum over heads of d_score query^h + alpha grad^h`."""
    total = zeros((op.lines, op.block), op.key)
    for head in tl.range(op.heads, loop_unroll_factor=4):
        d_score, alpha = _weights(op, edge, head, live)
        line = head * op.targets + edge[1]
        total += d_score * load(parts[0], line, column, live & mask)
        if parts[1] is not None:
            total += alpha * load(parts[1], line, column, live & mask)
    return total


@triton.jit
def _finish(
    op: tl.tuple, out: tl.tuple, SUM: tl.constexpr, span: Span, at: tl.tuple, total: tl.tensor
) -> None:
    """The scratch has room for each sum's whole window, and so is read 16 bytes at a time."""
    if out is not None:
        part, channel, column, own = at
        place = (SUM * op.parts + part) * op.block + channel
        total = merge_sum(op.scratch, span, place, True, total, op.tail)
        if not op.tail:
            store(out, span.item, column, span.live & own, total)


@triton.jit
def attention_by_line(op: tl.tuple) -> None:
    """`d_key = sum of d_score dscore/dkey` and `d_value = sum of alpha grad`, over a line's edges.

    Here `d_score = alpha (d_alpha - mean)`, from what `attend` left. Every column is a sum of its
    own, so a line of a tile takes one *part*: one chunk of one head.
    """
    graph, worker = op.graph, program_lines(op.lines)[:, None]
    sizes = op.segments, op.listed, 0, op.piece
    if op.per_edge:
        span = find_span(None, worker // op.parts, *sizes, op.scratch, op.tail)
    else:
        ptr = graph.row_ptr if op.per_row else graph.source_ptr
        span = find_span(ptr, worker // op.parts, *sizes, op.scratch, op.tail)
    part, line = (worker % op.parts).to(tl.int32), span.segment
    head, chunk = part // op.chunks, part % op.chunks
    key_tile, value_tile = tile_of(op, head, op.key_block), tile_of(op, head, op.block)
    keys, of_keys, own_keys = window(op, key_tile, op.key.width, chunk)
    values, of_values, own_values = window(op, value_tile, op.value_width, chunk)
    table, of_table, own_table = keys, of_keys, own_keys
    if op.narrow_query is not None:
        table = part * op.block + value_tile.channel
        of_table = table < op.narrow_query.width
        own_table = of_table
    if op.additive:
        key = load(op.key, line, keys, span.live & of_keys)

    d_key = zeros((op.lines, op.key_block), op.key)
    d_residual, d_table, d_value = d_key, d_key, zeros((op.lines, op.block), op.key)
    node, start = (line - op.first_self).to(tl.int32), span.start.to(tl.int32)
    own = span.live & (node >= 0) & (node < (0 if op.tail else graph.num_self))
    count, following = span.length + own.to(tl.int32), start + 1 - own.to(tl.int32)
    place, target, edge_id = _edge_at(op, start, span.length > 0)
    loop = node + graph.num_edges
    edge = tl.where(own, loop, place), tl.where(own, node, target), tl.where(own, loop, edge_id)
    for step in range(tl.max(count)):
        upcoming = _edge_at(op, following + step, step + 1 < count)
        live, target, edge_id = step < count, edge[1], edge[2]
        d_score, alpha = _weights(op, edge, head, live)
        to_table = load(op.query, target, keys, live & of_keys)
        if op.additive:
            joined = to_table + key
            if op.edge_key is not None:
                joined += load(op.edge_key, edge_id, keys, live & of_keys)
            to_table = leaky_slope(joined, op.slope)
            if op.score_weight is not None:
                to_table *= load(op.score_weight, 0, keys, of_keys)
        to_table *= d_score
        to_key = to_table
        if op.projected:
            to_key = _through(op, (op.wide_query, op.wide_grad), edge, keys, of_keys, live)
        if not op.wide_values:
            to_value = alpha * load(op.grad, target, values, live & of_values)
            if op.value is None:
                to_key += to_value
            else:
                d_value += to_value
            if op.edge_in_value:
                to_table += to_value
        if op.narrow_query is not None and (op.own_table is not None or op.to_table is not None):
            to_table = _through(op, (op.narrow_query, op.narrow_grad), edge, table, of_table, live)
        if op.residual is not None:
            d_residual += to_key
            to_key = drop(to_key, op.seed, op.message_mask, edge_id, keys)
        d_key += to_key
        d_table += to_table
        store(op.own_table, edge_id, table, live & own_table & (edge_id < op.own_lines), to_table)
        edge = upcoming

    at = part, key_tile.channel, keys, own_keys
    _finish(op, op.d_key, 0, span, at, d_key)
    _finish(op, op.d_value, 1, span, (part, value_tile.channel, values, own_values), d_value)
    _finish(op, op.to_residual, 1, span, at, d_residual)  # no variant has both
    _finish(op, op.to_table, 2, span, (part, key_tile.channel, table, own_table), d_table)

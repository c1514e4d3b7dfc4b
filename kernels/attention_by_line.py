"""The other half of attention's backward: what each line of the keys and values gets."""

from typing import NamedTuple

import triton
import triton.language as tl

from .attention_terms import leaky_slope
from .dropout import drop
from .launch import Matrix
from .segments import Span, find_span, merge_sum
from .slices import Tile, column_of, store_window, tile_of, window
from .tiles import load, program_lines, store, zeros


class _Part(NamedTuple):
    """One chunk of one head, for each line of a tile."""

    part: tl.tensor
    tile: Tile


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
def _store(
    op: tl.tuple, out: Matrix, line: tl.tensor, at: _Part, live: tl.tensor, value: tl.tensor
) -> None:
    """A narrow table has no heads, so each part takes the next columns."""
    if at.tile.head is None:
        store(out, line, column_of(at.tile, at.part), live, value)
    else:
        store_window(op, out, line, at.tile, at.part % op.chunks, live, value)


@triton.jit
def _finish(
    op: tl.tuple, out: Matrix, SUM: tl.constexpr, span: Span, at: _Part, total: tl.tensor
) -> None:
    """The scratch has room for each sum's whole window."""
    if out is not None:
        place = (SUM * op.parts + at.part) * op.block + at.tile.channel
        total = merge_sum(op.scratch, span, place, True, total, op.tail)
        if not op.tail:
            _store(op, out, span.item, at, span.live, total)


@triton.jit
def attention_by_line(op: tl.tuple) -> None:
    """`d_key = sum of d_score dscore/dkey` and `d_value = sum of alpha grad`, over a line's edges.

    Here `d_score = alpha (d_alpha - mean)`, from what `attend` left. Every column is a sum of its
    own, so a line of a tile takes one `_Part`.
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
    of_key = _Part(part, tile_of(op, head, op.key_block))
    of_value, of_table = _Part(part, tile_of(op, head, op.block)), of_key
    keys, in_keys, _ = window(op, of_key.tile, op.key.width, chunk)
    values, in_values, _ = window(op, of_value.tile, op.value_width, chunk)
    if op.narrow_query is not None:
        of_table = _Part(part, Tile(None, of_key.tile.channel))
    if op.additive:
        key = load(op.key, line, keys, span.live & in_keys)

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
        to_table = load(op.query, target, keys, live & in_keys)
        if op.additive:
            joined = to_table + key
            if op.edge_key is not None:
                joined += load(op.edge_key, edge_id, keys, live & in_keys)
            to_table = leaky_slope(joined, op.slope)
            if op.score_weight is not None:
                to_table *= load(op.score_weight, 0, keys, in_keys)
        to_table *= d_score
        to_key = to_table
        if op.projected:
            to_key = _through(op, (op.wide_query, op.wide_grad), edge, keys, in_keys, live)
        if not op.wide_values:
            to_value = alpha * load(op.grad, target, values, live & in_values)
            if op.own_value:
                d_value += to_value
            else:
                to_key += to_value
            if op.edge_in_value:
                to_table += to_value
        if op.narrow_query is not None and (op.own_table is not None or op.to_table is not None):
            table = column_of(of_table.tile, part)
            to_table = _through(op, (op.narrow_query, op.narrow_grad), edge, table, True, live)
        if op.residual is not None:
            d_residual += to_key
            to_key = drop(to_key, op.seed, op.message_mask, edge_id, keys)
        d_key += to_key
        d_table += to_table
        _store(op, op.own_table, edge_id, of_table, live & (edge_id < op.own_lines), to_table)
        edge = upcoming

    _finish(op, op.d_key, 0, span, of_key, d_key)
    _finish(op, op.d_value, 1, span, of_value, d_value)
    _finish(op, op.to_residual, 1, span, of_key, d_residual)  # no variant has both
    if tl.max(count) > 0:  # no sum reads the terms of a padding row
        _finish(op, op.to_table, 2, span, of_table, d_table)

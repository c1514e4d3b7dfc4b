"""k-hop propagation, over the lists of a hop index or from its counts."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Arrays, Groups, unpack
from ..reference.khop import KHop, KHopTypes
from ..signatures import Gradients
from .segment_sum import segment_sum
from .segments import Span, Split, Sums, find_span, finish_sum, split
from .tiles import (
    Matrix,
    block,
    cdiv,
    load,
    lookup,
    matrix,
    program_lines,
    store,
    tile_lines,
    zeros,
)

_DEPTH = 8  # pairs of a list that are read in one step
_STRETCH = 8
_COLUMNS = 128
_PROGRAMS = 2048  # enough to fill a GPU; bounds the partial sums


class Lists(NamedTuple):
    """One direction of `Hops`, and the rows that start at each node."""

    ptr: Any
    node: Any
    distance: Any
    row_ptr: Any
    origin_of_row: Any
    type_of_row: Any


def _lists(inputs: KHop, arrays: Arrays, line: int) -> Lists:
    stored = (inputs.ptr, inputs.node, inputs.distance)
    ptr, node, distance = (part[line].contiguous() for part in stored)
    return Lists(
        ptr, node, distance, arrays.source_row_ptr, arrays.source_of_row, arrays.type_of_row
    )


@triton.jit(do_not_specialize=["nodes", "piece"])
def _spread(
    values: Matrix,
    weight: Matrix,
    sums: Sums,
    lists: Lists,
    nodes: tl.tensor,
    piece: tl.tensor,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """`out[i] = sum of weight[type(row), distance] * values[row]`, over the rows of i's origins."""
    item = program_lines(LINES)[:, None, None]
    depth = tl.arange(0, DEPTH)[None, :, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    span = find_span(lists.ptr, item, nodes, nodes, 0, piece, TAIL)
    terms = zeros((LINES, DEPTH, COLUMNS), values)
    for step in range(0, tl.max(span.length), DEPTH):
        live = step + depth < span.length
        origin = lookup(lists.node, span.start + step + depth, live)
        distance = lookup(lists.distance, span.start + step + depth, live)
        first = lookup(lists.row_ptr, origin, live)
        rows = (lookup(lists.row_ptr, origin + 1, live) - first).to(tl.int32)
        for rank in range(tl.max(rows)):
            row, found = first + rank, rank < rows
            share = load(weight, lookup(lists.type_of_row, row, found), distance, found)
            terms += share * load(values, row, column, found)
    finish_sum(sums, span, column, True, tl.sum(terms, 1, keep_dims=True), TAIL)


def khop_propagate_forward(inputs: KHop) -> tuple[Tensor, ...]:
    values, view = inputs.values, inputs.view
    nodes, width = view.num_sources, values.size(1)
    out = values.new_empty(nodes, width)
    if not width:
        return (out,)
    plan = split(nodes, inputs.node.size(1), inputs.longest, _STRETCH)
    columns = block(width, _COLUMNS)
    lines = tile_lines(_DEPTH * columns, values.dtype)
    lists = _lists(inputs, unpack(inputs.graph, view), 0)
    tensors = matrix(values), matrix(inputs.weight), plan.sums(out), lists
    for tail, programs in plan.launches(lines):
        _spread[programs, cdiv(width, columns)](
            *tensors, nodes, plan.piece, lines, _DEPTH, columns, tail
        )
    return (out,)


@triton.jit(do_not_specialize=["nodes", "rows", "piece"])
def _collect(
    grad: Matrix,
    values: Matrix,
    weight: Matrix,
    grad_values: Sums,
    grad_weight: Sums,
    lists: Lists,
    walk_ptr: tl.tensor,
    nodes: tl.tensor,
    rows: tl.tensor,
    piece: tl.tensor,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPS: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Each row walks its origin's receivers. `grad_weight` has a line for each row."""
    item = program_lines(LINES)[:, None, None]
    depth = tl.arange(0, DEPTH)[None, :, None]
    hop = tl.arange(0, HOPS)[None, None, :]
    if walk_ptr is None:
        used = item < tl.load(lists.row_ptr + nodes)
        origin = lookup(lists.origin_of_row, item, used)
        start = lookup(lists.ptr, origin, used)
        length = (lookup(lists.ptr, origin + 1, used) - start).to(tl.int32)
        span = Span(item, item < rows, item, start, length, item, length * 0)
    else:
        span = find_span(walk_ptr, item, rows, rows, 0, piece, TAIL)
        start = lookup(lists.ptr, lookup(lists.origin_of_row, span.segment, span.live), span.live)
        start += span.start - lookup(walk_ptr, span.segment, span.live)
    row_type = lookup(lists.type_of_row, span.segment, span.live)

    by_hop = zeros((LINES, DEPTH, HOPS), grad)
    for first in range(0, grad.width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, None, :]
        value = load(values, span.segment, column, span.live)
        terms = zeros((LINES, DEPTH, COLUMNS), grad)
        for step in range(0, tl.max(span.length), DEPTH):
            live = step + depth < span.length
            distance = lookup(lists.distance, start + step + depth, live)
            arriving = load(grad, lookup(lists.node, start + step + depth, live), column, live)
            if grad_values is not None:
                terms += load(weight, row_type, distance, live) * arriving
            if grad_weight is not None:
                product = tl.sum(arriving * value, 2, keep_dims=True)
                by_hop += tl.where(live & (distance == hop), product, 0.0)
        if grad_values is not None:
            finish_sum(grad_values, span, column, True, tl.sum(terms, 1, keep_dims=True), TAIL)
    if grad_weight is not None:
        finish_sum(grad_weight, span, hop, True, tl.sum(by_hop, 1, keep_dims=True), TAIL)


def _split_walks(inputs: KHop, lists: Lists) -> tuple[Split, Tensor | None]:
    """Lays the rows' walks end to end, if any may be long enough to be split."""
    view, longest = inputs.view, inputs.longest
    rows, most_rows = view.num_rows, min(view.num_types, view.max_out_degree)
    steps = min(
        rows * longest, inputs.node.size(1) * most_rows
    )  # a bound: the sum is on the device
    piece = max(split(rows, steps, longest, _STRETCH).piece, steps // max(rows, _PROGRAMS))
    if not rows or longest <= piece:
        return Split(rows, piece, 0), None
    used = torch.arange(rows, device=lists.ptr.device) < lists.row_ptr[-1]
    lengths = lists.ptr.diff().index_select(0, lists.origin_of_row) * used
    return Split(rows, piece, cdiv(steps, piece)), F.pad(lengths.cumsum(0), (1, 0))


def khop_propagate_backward(inputs: KHop, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    values, weight, view = inputs.values, inputs.weight, inputs.view
    (rows, width), (relations, max_hops) = values.shape, weight.shape
    if not rows or not width:
        return {"values": torch.zeros_like(values), "weight": torch.zeros_like(weight)}
    arrays = unpack(inputs.graph, view)
    lists = _lists(inputs, arrays, -1)
    plan, walk_ptr = _split_walks(inputs, lists)
    grad_values = values.new_empty(rows, width) if "values" in needs else None
    by_row = values.new_empty(rows, max_hops) if "weight" in needs else None
    columns, hops = block(width, _COLUMNS), block(max_hops)
    lines = tile_lines(_DEPTH * max(columns, hops), values.dtype)
    tensors = matrix(grads[0]), matrix(values), matrix(weight)
    outputs = plan.sums(grad_values), plan.sums(by_row)
    sizes = view.num_sources, rows, plan.piece, lines, _DEPTH, columns, hops
    for tail, programs in plan.launches(lines):
        _collect[(programs,)](*tensors, *outputs, lists, walk_ptr, *sizes, tail)
    found = {} if grad_values is None else {"values": grad_values}
    if by_row is not None:
        by_type = segment_sum(by_row, Groups(arrays.type_ptr, arrays.rows_by_type, rows))
        unseen = relations - view.num_types
        found["weight"] = F.pad(by_type, (0, 0, 0, unseen)) if unseen else by_type
    return found


@triton.jit
def _arrivals(
    counts: Matrix,
    weight: Matrix,
    line: tl.tensor,
    kind: tl.tensor,
    hop: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One type's counts by hop, their weighted sum, and whether the type arrives at all."""
    address = counts.data + line * counts.stride + hop
    count = tl.load(address, live & (hop < counts.width), 0)
    share = tl.where(count > 0, count * load(weight, kind, hop, True), 0.0)
    return count, tl.sum(share, 1, keep_dims=True), tl.max(count, 1, keep_dims=True) > 0


@triton.jit(do_not_specialize=["nodes", "types"])
def _spread_types(
    values: Matrix,
    weight: Matrix,
    counts: Matrix,
    out: Matrix,
    nodes: tl.tensor,
    types: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPS: tl.constexpr,
) -> None:
    """`out[i] = sum of counts[i, r, k] * weight[r, k] * values[r]`, over the counts above 0."""
    node = program_lines(LINES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    hop = tl.arange(0, HOPS)[None, :]
    total = zeros((LINES, COLUMNS), values)
    for kind in range(types):
        _, share, arrives = _arrivals(counts, weight, node * types + kind, kind, hop, node < nodes)
        total += tl.where(arrives, share * load(values, kind, column, True), 0.0)
    store(out, node, column, node < nodes, total)


def _tile(inputs: KHopTypes) -> tuple[int, int, int]:
    columns, hops = block(inputs.values.size(1), _COLUMNS), block(inputs.counts.size(2))
    return tile_lines(max(columns, hops), inputs.values.dtype), columns, hops


def khop_propagate_types_forward(inputs: KHopTypes) -> tuple[Tensor, ...]:
    values, weight, counts = inputs
    (nodes, types, _), width = counts.shape, values.size(1)
    if not counts.numel() or not width:
        return (values.new_zeros(nodes, width),)
    out = values.new_empty(nodes, width)
    lines, columns, hops = _tile(inputs)
    tensors = matrix(values), matrix(weight), matrix(counts.contiguous().flatten(0, 1)), matrix(out)
    _spread_types[cdiv(nodes, lines), cdiv(width, columns)](
        *tensors, nodes, types, lines, columns, hops
    )
    return (out,)


@triton.jit(do_not_specialize=["nodes", "types", "relations", "chunk"])
def _collect_types(
    grad: Matrix,
    values: Matrix,
    weight: Matrix,
    counts: Matrix,
    partial: Matrix,
    nodes: tl.tensor,
    types: tl.tensor,
    relations: tl.tensor,
    chunk: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPS: tl.constexpr,
) -> None:
    """One type over one chunk of nodes: a line of `partial` is `[grad_values, grad_weight]`."""
    program = tl.program_id(0).to(tl.int64)
    kind, start = program % relations, program // relations * chunk
    hop = tl.arange(0, HOPS)[None, :]
    by_hop = zeros((LINES, HOPS), grad)
    for first in range(0, grad.width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        value = load(values, kind, column, True)
        terms = zeros((LINES, COLUMNS), grad)
        for step in range(0, chunk, LINES):
            node = start + step + tl.arange(0, LINES)[:, None]
            live = (node < nodes) & (kind < types)
            count, share, arrives = _arrivals(counts, weight, node * types + kind, kind, hop, live)
            arriving = load(grad, node, column, arrives)
            terms += share * arriving
            by_hop += tl.where(count > 0, count * tl.sum(arriving * value, 1, keep_dims=True), 0.0)
        store(partial, program, column, column < grad.width, tl.sum(terms, 0, keep_dims=True))
    store(partial, program, grad.width + hop, True, tl.sum(by_hop, 0, keep_dims=True))


def khop_propagate_types_backward(
    inputs: KHopTypes, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    values, weight, counts = inputs
    (nodes, types, max_hops), (relations, width) = counts.shape, values.shape
    if not counts.numel() or not width:
        return {"values": torch.zeros_like(values), "weight": torch.zeros_like(weight)}
    lines, columns, hops = _tile(inputs)
    chunk = lines * cdiv(nodes, lines * cdiv(_PROGRAMS, relations))
    partial = values.new_empty(cdiv(nodes, chunk) * relations, width + max_hops)
    tensors = grads[0], values, weight, counts.contiguous().flatten(0, 1), partial
    _collect_types[(len(partial),)](
        *map(matrix, tensors), nodes, types, relations, chunk, lines, columns, hops
    )
    total = partial.unflatten(0, (-1, relations)).sum(0)
    return {"values": total[:, :width], "weight": total[:, width:]}

"""k-hop propagation, over the lists of a hop index or from its counts."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients, Groups, part
from ..core.replay import repeated
from ..reference.khop import KHop, KHopTypes
from . import segment_sum
from .launch import Launch, plan
from .segments import Span, Split, Walk, finish_sum, own_span, scratch_for, split
from .tiles import (
    block,
    cdiv,
    load,
    lookup,
    options,
    program_columns,
    program_lines,
    store,
    tile_lines,
    warp_lines,
    zeros,
)

_DEPTH = 4  # pairs of a list that are read in one step
_STRETCH = 2
_COLUMNS = 128
_PROGRAMS = 2048  # enough to fill a GPU; bounds the partial sums
_LISTS = ("ptr", "node", "distance")  # one direction of `Hops`


@triton.jit
def _pair(op: tl.tuple, span: Span, step: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its distance, and its origin's first row and number of rows."""
    live, ptr = step < span.length, op.graph.source_row_ptr
    origin = tl.load(op.node + span.start + step, live, 0)
    first = tl.load(ptr + origin, live, 0)
    distance = tl.load(op.distance + span.start + step, live, 0).to(tl.int32)
    return distance, first, tl.load(ptr + origin + 1, live, 0) - first


@triton.jit
def _spread(op: tl.tuple) -> None:
    """`out[i] = sum of weight[type(row), distance] * value[row]`, over the rows of i's origins."""
    graph, column = op.graph, program_columns(op.columns)[None, :]
    span = own_span(op, op.ptr, program_lines(op.lines)[:, None])
    total, pair = zeros((op.lines, op.columns), op.value), _pair(op, span, 0)
    for step in range(tl.max(span.length)):
        distance, first, rows = pair
        pair = _pair(op, span, step + 1)
        # Triton 3.6 would give a `for` loop the first pair's bound at every step.
        rank, most = 0, tl.max(rows)
        while rank < most:
            row, found = first + rank, rank < rows
            share = load(op.weight, tl.load(graph.type_of_row + row, found, 0), distance, found)
            total += share * load(op.value, row, column, found)
            rank += 1
    finish_sum(op, op.out, 0, span, column, True, total)


@triton.jit
def _collect(op: tl.tuple) -> None:
    """`d_value[row] = sum of weight[type(row), distance] * grad[i]`, over its origin's receivers.

    `by_hop[row, k]` is the sum of `<grad[i], value[row]>` over those at the distance `k`.
    """
    graph, item = op.graph, program_lines(op.lines)[:, None, None]
    depth, hop = tl.arange(0, op.depth)[None, :, None], tl.arange(0, op.hops)[None, None, :]
    if op.walk_ptr is None:
        used = item < tl.load(graph.source_row_ptr + op.nodes)
        origin = lookup(graph.source_of_row, item, used)
        start = lookup(op.ptr, origin, used)
        length = (lookup(op.ptr, origin + 1, used) - start).to(tl.int32)
        span = Span(item, item < op.segments, item, start, length, item, length * 0)
    else:
        span = own_span(op, op.walk_ptr, item)
        start = lookup(op.ptr, lookup(graph.source_of_row, span.segment, span.live), span.live)
        start += span.start - lookup(op.walk_ptr, span.segment, span.live)
    row_type = lookup(graph.type_of_row, span.segment, span.live)

    by_hop = zeros((op.lines, op.depth, op.hops), op.grad)
    for first in range(0, op.grad.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, None, :]
        value = load(op.value, span.segment, column, span.live)
        terms = zeros((op.lines, op.depth, op.columns), op.grad)
        for step in range(0, tl.max(span.length), op.depth):
            live = step + depth < span.length
            distance = tl.load(op.distance + start + step + depth, live, 0).to(tl.int32)
            receiver = tl.load(op.node + start + step + depth, live, 0)
            arriving = load(op.grad, receiver, column, live)
            terms += load(op.weight, row_type, distance, live) * arriving
            product = tl.sum(arriving * value, 2, keep_dims=True)
            by_hop += tl.where(live & (distance == hop), product, 0.0)
        finish_sum(op, op.d_value, 0, span, column, True, tl.sum(terms, 1, keep_dims=True))
    finish_sum(op, op.by_hop, op.grad.width, span, hop, True, tl.sum(by_hop, 1, keep_dims=True))


@plan
def _plan(width: int, max_hops: int) -> tuple[Walk, Walk]:
    columns, hops = block(width, _COLUMNS), block(max_hops)
    inputs = {"value": width, "weight": max_hops}
    constants = {"depth": _DEPTH, "columns": columns, "hops": hops}
    tile = warp_lines(columns), cdiv(width, columns)
    names: Any = {**inputs, "out": width, "scratch": width}, _LISTS, (), constants
    spread = Walk(_spread, *tile, *names, **options(1))
    outputs = {"grad": width, "d_value": width, "by_hop": max_hops, "scratch": width + max_hops}
    lines, ids = warp_lines(_DEPTH * max(columns, hops)), (*_LISTS, "walk_ptr")
    names = {**inputs, **outputs}, ids, ["nodes"], constants
    return spread, Walk(_collect, lines, 1, *names, **options(1))


def forward(inputs: KHop, out: Tensor) -> None:
    values, weight, ptr, node, distance, graph, view, max_hops, longest = inputs
    (nodes, width), division = out.shape, split(node.shape[1], longest, _STRETCH)
    matrices = values, weight, out, scratch_for(division[1], width, out)
    spread, _ = _plan(width, max_hops)
    spread(nodes, division, matrices, (ptr[0], node[0], distance[0]), (), graph, view)


def _split_walks(inputs: KHop) -> tuple[Split, Tensor | None]:
    """Lays the rows' walks end to end, if any may be long enough to be split."""
    graph, view, longest = inputs.graph, inputs.view, inputs.longest
    rows, most_rows = view.num_rows, min(view.num_types, view.max_out_degree)
    # A bound: the sum itself is on the device.
    steps = min(rows * longest, inputs.node.shape[1] * most_rows)
    piece = max(split(steps, longest, _STRETCH)[0], steps // max(rows, _PROGRAMS))
    if not rows or longest <= piece:
        return (piece, 0), None
    used = repeated(torch.arange, rows, device=graph.device).lt(
        part(graph, view, "source_row_ptr")[-1]
    )
    lengths = inputs.ptr[-1].diff().index_select(0, part(graph, view, "source_of_row")).mul(used)
    return (piece, cdiv(steps, piece)), F.pad(lengths.cumsum(0), (1, 0))


def backward(inputs: KHop, grad: Tensor, into: Gradients) -> None:
    values, weight, ptr, node, distance, graph, view, max_hops, _ = inputs
    (rows, width), d_weight = values.shape, into.get("weight")
    division, walk_ptr = _split_walks(inputs)
    by_hop = None if d_weight is None else values.new_empty(rows, max_hops)
    scratch = scratch_for(division[1], width + max_hops, grad)
    matrices = values, weight, grad, into.get("values"), by_hop, scratch
    ids = ptr[-1], node[-1], distance[-1], walk_ptr
    _, collect = _plan(width, max_hops)
    collect(rows, division, matrices, ids, (view.num_sources,), graph, view)
    if by_hop is not None and d_weight is not None:
        types = part(graph, view, "type_ptr"), part(graph, view, "rows_by_type")
        segment_sum.forward(by_hop, Groups(*types, rows), d_weight)


@triton.jit
def _arrivals(
    op: tl.tuple, node: tl.tensor, kind: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One type's counts by hop, their weighted sum, and whether the type arrives at all."""
    hop = tl.arange(0, op.hops)[None, :]
    address = op.counts + (node * op.types + kind) * op.weight.width + hop
    count = tl.load(address, live & (hop < op.weight.width), 0)
    share = tl.where(count > 0, count * load(op.weight, kind, hop, True), 0.0)
    return count, tl.sum(share, 1, keep_dims=True), tl.max(count, 1, keep_dims=True) > 0


@triton.jit
def _spread_types(op: tl.tuple) -> None:
    """`out[i] = sum of counts[i, r, k] * weight[r, k] * value[r]`, over the counts above 0."""
    node, column = program_lines(op.lines)[:, None], program_columns(op.columns)[None, :]
    total = zeros((op.lines, op.columns), op.value)
    for kind in range(op.types):
        _, share, arrives = _arrivals(op, node, kind, node < op.nodes)
        total += tl.where(arrives, share * load(op.value, kind, column, True), 0.0)
    store(op.out, node, column, node < op.nodes, total)


@triton.jit
def _collect_types(op: tl.tuple) -> None:
    """`d_value[r] = sum of share[i, r] grad[i]`; `d_weight[r] = sum of counts <grad[i], value[r]>`.

    A program takes one type over one chunk of nodes, and leaves both in a line of `op.partial`.
    """
    program = tl.program_id(0).to(tl.int64)
    kind, start = program % op.relations, program // op.relations * op.chunk
    by_hop = zeros((op.lines, op.hops), op.grad)
    for first in range(0, op.grad.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        value = load(op.value, kind, column, True)
        terms = zeros((op.lines, op.columns), op.grad)
        for step in range(0, op.chunk, op.lines):
            node = start + step + tl.arange(0, op.lines)[:, None]
            count, share, arrives = _arrivals(op, node, kind, (node < op.nodes) & (kind < op.types))
            arriving = load(op.grad, node, column, arrives)
            terms += share * arriving
            by_hop += tl.where(count > 0, count * tl.sum(arriving * value, 1, keep_dims=True), 0.0)
        store(op.partial, program, column, column < op.grad.width, tl.sum(terms, 0, keep_dims=True))
    hop = op.grad.width + tl.arange(0, op.hops)[None, :]
    store(op.partial, program, hop, True, tl.sum(by_hop, 0, keep_dims=True))


@plan
def _types_plan(width: int, max_hops: int, dtype: torch.dtype) -> tuple[Launch, Launch, int, int]:
    columns, hops = block(width, _COLUMNS), block(max_hops)
    lines = tile_lines(max(columns, hops), dtype)
    inputs, sizes = {"value": width, "weight": max_hops}, ("nodes", "types")
    constants = {"lines": lines, "columns": columns, "hops": hops}
    spread = Launch(_spread_types, {**inputs, "out": width}, ["counts"], sizes, constants)
    matrices = {**inputs, "grad": width, "partial": width + max_hops}
    collect = Launch(
        _collect_types, matrices, ["counts"], (*sizes, "relations", "chunk"), constants
    )
    return spread, collect, lines, cdiv(width, columns)


def types_forward(inputs: KHopTypes, out: Tensor) -> None:
    values, weight, counts = inputs
    nodes, types, max_hops = counts.shape
    spread, _, lines, tiles = _types_plan(values.shape[1], max_hops, out.dtype)
    spread(cdiv(nodes, lines), tiles, (values, weight, out), (counts,), (nodes, types))


def types_backward(inputs: KHopTypes, grad: Tensor, into: Gradients) -> None:
    values, weight, counts = inputs
    (nodes, types, max_hops), (relations, width) = counts.shape, values.shape
    _, collect, lines, _ = _types_plan(width, max_hops, grad.dtype)
    chunk = lines * cdiv(max(nodes, 1), lines * cdiv(_PROGRAMS, max(relations, 1)))
    partial = values.new_empty(cdiv(nodes, chunk), relations, width + max_hops)
    grid, sizes = (partial.shape[0] * relations, 1), (nodes, types, relations, chunk)
    collect(*grid, (values, weight, grad, partial), (counts,), sizes)
    for name, columns in zip(
        ("values", "weight"), partial.split_with_sizes((width, max_hops), 2), strict=True
    ):
        if (out := into.get(name)) is not None:
            torch.sum(columns, 0, out=out)

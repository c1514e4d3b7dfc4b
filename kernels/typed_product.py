"""A product by type: `out[l] = x[node(l)] weight[type(l)]`.

Lines are taken in the order of their types, so nearly every tile has one weight. The grid's second
axis runs over the blocks of a weight, and over each block's tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import MAX_TYPES, PER_ROW, Gradients, Groups, View, part
from ..core.precision import accumulator
from ..reference.typed_product import TypedProduct
from . import segment_sum
from .launch import Launch, plan
from .prepare import list_by_type
from .segments import scratch_for, split
from .tiles import (
    add_product,
    allows_tf32,
    block,
    cdiv,
    dot_precision,
    load,
    lookup,
    program_lines,
    store,
    zeros,
)

_LINES = 32  # a product's tile is [lines, inner] @ [inner, columns]
_STRETCH = 4  # of the pieces that a weight's gradient is summed in
_NO_TYPE = tl.constexpr(MAX_TYPES)

Listed = tuple[Tensor | None, ...]  # the edges by type: their pointers, and their ids


class _Lines(NamedTuple):
    ptr: tl.tensor  # into members, for each type
    members: tl.tensor
    kind: tl.tensor  # of each line
    node: tl.tensor


@triton.jit
def _lines(op: tl.tuple) -> _Lines:
    """The graph's rows, or its edges if there is a list of those."""
    graph = op.graph
    if op.members is None:
        found = _Lines(graph.type_ptr, graph.rows_by_type, graph.type_of_row, graph.source_of_row)
    else:
        found = _Lines(op.ptr, op.members, graph.edge_type, graph.target)
    return found


@triton.jit
def _typed_product(op: tl.tuple) -> None:
    """`out[l] = src[node(l)] W[type(l)]`, or for backward `out[l] = src[l] W[type(l)]^T`.

    In each block, `W` is `[depth, width]` once it is flipped. Rows with no edge become 0.
    """
    ids, at = _lines(op), program_lines(op.lines)[:, None]
    live = at < lookup(ids.ptr, op.types, True)
    line = tl.where(live, lookup(ids.members, at, live), at)
    kind = tl.where(live, lookup(ids.kind, line, live), _NO_TYPE).to(tl.int32)
    read = line if op.flipped else lookup(ids.node, line, live)
    part = tl.program_id(1) // op.tiles
    column = (tl.program_id(1) % op.tiles * op.columns + tl.arange(0, op.columns))[None, :]
    inside, written = column < op.width, part * op.width + column
    blank = zeros((op.lines, op.columns), op.src)
    store(op.out, line, written, ~live & (at < op.count) & inside, blank)

    current = tl.min(kind)
    while current < _NO_TYPE:
        own, total, matrix = kind == current, blank, current.to(tl.int64) * op.blocks + part
        for first in range(0, op.depth, op.inner):
            inner = first + tl.arange(0, op.inner)
            across, down = inner[None, :], inner[:, None]
            left = load(op.src, read, part * op.depth + across, own & (across < op.depth))
            if op.flipped:
                right = load(op.weight, matrix * op.width + column, down, inside)
            else:
                right = load(op.weight, matrix * op.depth + down, column, down < op.depth)
            total = add_product(total, left.to(op.factors), right.to(op.factors), op.precision)
        store(op.out, line, written, own & inside, total)
        current = tl.min(tl.where(kind > current, kind, _NO_TYPE))


@triton.jit
def _typed_product_weight(op: tl.tuple) -> None:
    """`d_W[t] = sum of x[node(l)]^T grad[l]` over the lines `l` of type `t`.

    The list is cut at each multiple of `op.piece`. With `op.tail`, program `k` sums piece `k + 1`
    up to the end of a type that began before it. Without, a program sums a type up to its first
    cut, and adds the pieces in order.
    """
    ids, item = _lines(op), tl.program_id(0).to(tl.int64)
    if op.tail:
        start = (item + 1) * op.piece
        listed = start < lookup(ids.ptr, op.types, True)
        kind = lookup(ids.kind, lookup(ids.members, start, listed), listed)
        began = listed & (lookup(ids.ptr, kind, True) < start)
        end = tl.where(began, lookup(ids.ptr, kind + 1, True), start)
    else:
        start = lookup(ids.ptr, tl.minimum(item, op.types), True)
        end = lookup(ids.ptr, tl.minimum(item + 1, op.types), True)
    first_piece = start // op.piece
    stop = tl.minimum((first_piece + 1) * op.piece, end)

    tile, part = tl.program_id(1) % op.tiles, tl.program_id(1) // op.tiles
    row = tile // op.column_tiles * op.rows + tl.arange(0, op.rows)
    column = (tile % op.column_tiles * op.columns + tl.arange(0, op.columns))[None, :]
    total = zeros((op.rows, op.columns), op.x)
    for step in range(0, (stop - start).to(tl.int32), op.lines):
        at = start + step + tl.arange(0, op.lines)[:, None]
        live = at < stop
        line, across = lookup(ids.members, at, live), row[None, :]
        node = lookup(ids.node, line, live)
        left = load(op.x, node, part * op.depth + across, live & (across < op.depth))
        right = load(op.grad, line, part * op.width + column, live & (column < op.width))
        total = add_product(
            total, tl.trans(left.to(op.factors)), right.to(op.factors), op.precision
        )

    own, inside = part * op.depth + row[:, None], row[:, None] < op.depth
    if op.tail:
        store(op.scratch, item * op.x.width + own, column, inside, total)
    else:
        if op.scratch is not None:
            for step in range(((end - 1) // op.piece - first_piece).to(tl.int32)):
                total += load(op.scratch, (first_piece + step) * op.x.width + own, column, inside)
        store(op.d_weight, item * op.x.width + own, column, inside, total)


class _Step(NamedTuple):
    launch: Launch
    tiles: int  # on the grid's second axis


class _Plan(NamedTuple):
    forward: _Step
    backward: _Step
    tails: _Step
    heads: _Step


_IDS = ("ptr", "members")


@plan
def _plan(depth: int, width: int, blocks: int, dtype: torch.dtype, tf32: bool) -> _Plan:
    """The sizes are those of one block."""
    shared: dict[str, Any] = {"factors": dtype, "precision": dot_precision(dtype, tf32)}
    step, most = 32 if dtype.itemsize == 2 else 16, 64 if dtype == torch.float64 else 128

    def product(inputs: int, outputs: int, flipped: bool) -> _Step:
        columns = block(outputs, most, 16)
        matrices = {"src": blocks * inputs, "weight": width, "out": blocks * outputs}
        tile = {"lines": _LINES, "inner": block(inputs, step, 16), "columns": columns}
        sizes = {"depth": inputs, "width": outputs, "tiles": (tiles := cdiv(outputs, columns))}
        constants = {**shared, **tile, **sizes, "blocks": blocks, "flipped": flipped}
        names = matrices, _IDS, ("types", "count"), constants
        return _Step(Launch(_typed_product, *names, num_stages=2), blocks * tiles)

    def gradient(tail: bool) -> _Step:
        rows, columns = block(depth, most // 2, 16), block(width, most // 2, 16)
        matrices = {
            "x": blocks * depth,
            "grad": blocks * width,
            "scratch": width,
            "d_weight": width,
        }
        tile = {"lines": step, "rows": rows, "columns": columns, "depth": depth, "width": width}
        tiles = cdiv(depth, rows) * cdiv(width, columns)
        grid = {"tiles": tiles, "column_tiles": cdiv(width, columns), "tail": tail}
        names = matrices, _IDS, ("types", "piece"), {**shared, **tile, **grid}
        return _Step(Launch(_typed_product_weight, *names, num_stages=2), blocks * tiles)

    products = product(depth, width, False), product(width, depth, True)
    return _Plan(*products, gradient(True), gradient(False))


def _plan_for(inputs: TypedProduct) -> _Plan:
    depth, width = inputs.x.shape[1] // inputs.blocks, inputs.weight.shape[2]
    return _plan(depth, width, inputs.blocks, inputs.dtype, allows_tf32())


def list_edges(graph: Tensor, view: View, ptr: Tensor, members: Tensor) -> None:
    if view.num_edges:
        list_by_type(part(graph, view, "edge_type"), ptr, members, view.num_types, view.num_edges)
    else:
        ptr.zero_()


def _multiply(step: _Step, src: Tensor, inputs: TypedProduct, listed: Listed, out: Tensor) -> None:
    count, view = out.shape[0], inputs.view
    fields = (src, inputs.weight, out), listed, (view.num_types, count), inputs.graph, view
    step.launch(cdiv(count, _LINES), step.tiles, *fields)


def forward(inputs: TypedProduct, listed: Listed, out: Tensor) -> None:
    _multiply(_plan_for(inputs).forward, inputs.x, inputs, listed, out)


def backward(
    inputs: TypedProduct, listed: Listed, grad: Tensor, into: Gradients, adds_to_x: bool
) -> None:
    found, x, graph, view = _plan_for(inputs), inputs.x, inputs.graph, inputs.view
    count, depth = grad.shape[0], x.shape[1]
    if (d_x := into.get("x")) is not None:
        lines = x.new_empty(count, depth, dtype=accumulator(x.dtype))
        _multiply(found.backward, grad, inputs, listed, lines)
        if view.lines == PER_ROW:
            groups = Groups(part(graph, view, "source_row_ptr"), None, view.num_types)
        else:
            slots = part(graph, view, "target_ptr"), part(graph, view, "edge_of_slot")
            groups = Groups(*slots, view.max_in_degree)
        segment_sum.forward(lines, groups, sums := torch.empty_like(d_x) if adds_to_x else d_x)
        if adds_to_x:
            d_x.add_(sums)
    if (d_weight := into.get("weight")) is not None:
        piece, pieces = split(count, count, _STRETCH)
        scratch = scratch_for(pieces and (pieces - 1) * depth, d_weight.shape[2], x)
        fields = (x, grad, scratch, d_weight), listed, (view.num_types, piece), graph, view
        if pieces:
            found.tails.launch(pieces - 1, found.tails.tiles, *fields)
        found.heads.launch(d_weight.shape[0], found.heads.tiles, *fields)

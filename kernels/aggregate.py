"""A sum by target of weighted lines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import PER_ROW, Gradients, View
from ..reference.aggregate import SUM, SYMMETRIC, WeightedSum
from .launch import Launch, plan
from .segments import Walk, finish_sum, merge_sum, own_span, scratch_for, split
from .tiles import (
    block,
    cdiv,
    load,
    options,
    program_columns,
    program_lines,
    store,
    tile_lines,
    zeros,
)

WARP_TILE = 128  # elements that one warp holds
DEPTH = 4  # members whose loads are in flight together


def warp_tile(width: int) -> tuple[int, int]:
    """The segments and columns of a program with one warp."""
    columns = block(width, WARP_TILE)
    return min(32, WARP_TILE // columns), columns


@triton.jit
def _norm_scale(op: tl.tuple) -> None:
    """`scale[i] = 1 / degree[i]`, or its root; and 0 where no edge counts."""
    span = own_span(op, op.graph.target_ptr, program_lines(op.lines)[:, None])
    degree = zeros((op.lines, 1), op.scale)
    if op.drop_loops:
        others = tl.full((op.lines, op.depth), 0, tl.int32)
        for step in range(0, tl.max(span.length), op.depth):
            member = step + tl.arange(0, op.depth)[None, :]
            live = member < span.length
            source = tl.load(op.graph.source_of_slot + span.start + member, live, 0)
            others += (live & (source != span.segment)).to(tl.int32)
        degree += tl.sum(others, 1, keep_dims=True)
    else:
        degree += span.length
    degree = merge_sum(op.scratch, span, 0, True, degree, op.tail)
    if not op.tail:
        degree += tl.where(span.item < op.graph.num_self, 1, 0)
        scale = 1 / tl.maximum(tl.sqrt(degree) if op.root else degree, 1)
        store(op.scale, span.item, 0, span.live, tl.where(degree > 0, scale, 0))


@triton.jit
def _weighted_sum(op: tl.tuple) -> None:
    """`out[s] = outer[s] * sum of weight[e] * inner[m] * src[m]` over the edges between `s` and `m`.

    Forward, `s` is a target and `m` a line. Backward they swap, and `src` is the gradient.
    """
    graph, column = op.graph, program_columns(op.columns)[None, :]
    if op.by_target:
        ptr, members = graph.target_ptr, graph.row_of_slot if op.per_row else graph.source_of_slot
    else:
        ptr, members = graph.row_ptr if op.per_row else graph.source_ptr, graph.target_by_source
    span = own_span(op, ptr, program_lines(op.lines)[:, None])
    total = zeros((op.lines, op.columns), op.src)
    for first in range(0, tl.max(span.length), op.depth):
        for step in tl.static_range(op.depth):
            live, at = first + step < span.length, span.start + first + step
            member = tl.load(members + at, live, 0)
            if op.drop_loops:
                live &= member != span.segment
            term = load(op.src, member, column, live)
            if op.inner is not None:
                term *= load(op.inner, member, 0, live)
            if op.weight is not None:
                slot = at if op.by_target else tl.load(graph.slot_by_source + at, live, 0)
                term *= load(op.weight, tl.load(graph.edge_of_slot + slot, live, 0), 0, live)
            total += term
    if op.has_self and not op.tail:
        has_self = span.item < graph.num_self
        own = load(op.src, span.item, column, has_self)
        total += own if op.inner is None else own * load(op.inner, span.item, 0, has_self)
    if op.outer is not None:
        total *= load(op.outer, span.segment, 0, span.live)
    finish_sum(op, op.out, 0, span, column, True, total)


@triton.jit
def _weight_gradient(op: tl.tuple) -> None:
    """`d_weight[e] = grad[i] . values[line] * outer[i] * inner[line]`."""
    graph, slot = op.graph, program_lines(op.lines)[:, None]
    listed = slot < graph.num_edges
    edge = tl.load(graph.edge_of_slot + slot, listed, 0)
    line = tl.load((graph.row_of_slot if op.per_row else graph.source_of_slot) + slot, listed, 0)
    target, live = tl.load(graph.target + edge, listed, 0), listed
    if op.drop_loops:
        live &= line != target
    products = zeros((op.lines, op.columns), op.src)
    for first in range(0, op.src.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        products += load(op.grad, target, column, live) * load(op.src, line, column, live)
    total = tl.sum(products, 1, keep_dims=True)
    if op.outer is not None:
        total *= load(op.outer, target, 0, live)
    if op.inner is not None:
        total *= load(op.inner, line, 0, live)
    store(op.out, edge, 0, listed, total)


@plan
def _scale_plan(root: bool, drop_loops: bool) -> Walk:
    constants = {"root": root, "drop_loops": drop_loops, "depth": 32}
    lines = 8 if drop_loops else 32
    return Walk(_norm_scale, lines, 1, {"scale": 1, "scratch": 1}, (), (), constants, **options(1))


@plan
def _sum_plan(width: int, by_target: bool, per_row: bool, drop_loops: bool, has_self: bool) -> Walk:
    lines, columns = warp_tile(width)
    matrices = dict.fromkeys(("src", "out", "scratch"), width)
    matrices |= dict.fromkeys(("weight", "inner", "outer"), 1)
    constants = {"by_target": by_target, "per_row": per_row, "drop_loops": drop_loops}
    constants |= {"has_self": has_self, "columns": columns, "depth": DEPTH}  # type: ignore[dict-item]
    tiles = cdiv(width, columns)
    return Walk(_weighted_sum, lines, tiles, matrices, (), (), constants, **options(1))


@plan
def _weight_plan(
    width: int, dtype: torch.dtype, per_row: bool, drop_loops: bool
) -> tuple[Launch, int]:
    columns = block(width, 32)
    lines = tile_lines(columns, dtype)
    matrices = {"src": width, "grad": width, "out": 1, "inner": 1, "outer": 1}
    constants = {"per_row": per_row, "drop_loops": drop_loops, "lines": lines, "columns": columns}
    return Launch(_weight_gradient, matrices, constants=constants, **options()), lines


def _flags(view: View) -> tuple[bool, bool]:
    return view.lines == PER_ROW, view.drop_loops != 0


def _sum(
    inputs: WeightedSum, src: Tensor, out: Tensor, scale: Tensor | None, by_target: bool
) -> None:
    view, width = inputs.view, src.shape[1]
    of_lines = scale if inputs.norm == SYMMETRIC else None
    scales = (of_lines, scale) if by_target else (scale, of_lines)
    division = split(view.num_edges, view.max_in_degree if by_target else view.max_out_degree)
    matrices = src, out, scratch_for(division[1], width, src), inputs.weight, *scales
    walk = _sum_plan(width, by_target, *_flags(view), view.num_self != 0)
    walk(out.shape[0], division, matrices, (), (), inputs.graph, view)


def forward(inputs: WeightedSum, out: Tensor, scale: Tensor | None) -> None:
    view, drop_loops = inputs.view, inputs.view.drop_loops != 0
    if inputs.norm != SUM:
        division = split(view.num_edges, view.max_in_degree if drop_loops else 0, 8)
        matrices = scale, scratch_for(division[1], 1, scale)
        walk = _scale_plan(inputs.norm == SYMMETRIC, drop_loops)
        walk(view.num_targets, division, matrices, (), (), inputs.graph, view)
    _sum(inputs, inputs.values, out, scale, True)


def backward(inputs: WeightedSum, scale: Tensor | None, grad: Tensor, into: Gradients) -> None:
    values, view = inputs.values, inputs.view
    if (d_values := into.get("values")) is not None:
        _sum(inputs, grad, d_values, scale, False)
    if (d_weight := into.get("weight")) is not None:
        launch, lines = _weight_plan(values.shape[1], values.dtype, *_flags(view))
        matrices = values, grad, d_weight, scale if inputs.norm == SYMMETRIC else None, scale
        launch(cdiv(view.num_edges, lines), 1, matrices, (), (), inputs.graph, view)

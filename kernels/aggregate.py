"""A sum by target of weighted lines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import PER_ROW, Gradients
from ..reference.aggregate import SYMMETRIC, WeightedSum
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
def _weight_of(op: tl.tuple, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    """0 unless live."""
    if op.weight is None:
        weight = tl.where(live, 1.0, zeros(live.shape, op.scale))
    else:
        weight = load(op.weight, tl.load(op.graph.edge_of_slot + slot, live, 0), 0, live)
    return weight


@triton.jit
def _norm_scale(op: tl.tuple) -> None:
    """`scale[i] = (1 / degree[i] or its root, the weight of the self edge)`; 0 for no degree."""
    span = own_span(op, op.graph.target_ptr, program_lines(op.lines)[:, None])
    degree, last = zeros((op.lines, 1), op.scale), tl.full((op.lines, 1), -1, tl.int32)
    if op.walks:
        weights = zeros((op.lines, op.depth), op.scale)
        loops = tl.full((op.lines, op.depth), -1, tl.int32)
        for step in range(0, tl.max(span.length), op.depth):
            member = step + tl.arange(0, op.depth)[None, :]
            live, slot = member < span.length, (span.start + member).to(tl.int32)
            if op.drop_loops:
                is_loop = tl.load(op.graph.source_of_slot + slot, live, -1) == span.segment
                live, loops = live & ~is_loop, tl.where(is_loop, slot, loops)
            weights += _weight_of(op, slot, live)
        degree, last = tl.sum(weights, 1, keep_dims=True), tl.max(loops, 1, keep_dims=True)
    else:
        degree += span.length
    degree = merge_sum(op.scratch, span, 0, True, degree, op.tail)
    if op.tail:
        tl.store(op.last_loops + span.item, last, span.live)
    else:
        if op.last_loops is not None:
            for step in range(tl.max(span.pieces)):
                found = tl.load(op.last_loops + span.first_piece + step, step < span.pieces, -1)
                last = tl.maximum(last, found)
        own = tl.where(last < 0, op.self_weight, _weight_of(op, last, last >= 0))
        degree += tl.where(span.item < op.graph.num_self, own, 0)
        scale = 1 / tl.where(degree == 0, 1, tl.sqrt(degree) if op.root else degree)
        store(op.scale, span.item, 0, span.live, tl.where(degree == 0, 0, scale))
        store(op.scale, span.item, 1, span.live, own)


@triton.jit
def _weighted_sum(op: tl.tuple) -> None:
    """`out[s] = outer[s] * sum of weight[e] * inner[m] * src[m]` over the edges of `s`.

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
                term *= _weight_of(op, slot, live)
            total += term
    if op.has_self and not op.tail:
        has_self = span.item < graph.num_self
        factor = load(op.inner, span.item, 0, has_self) * load(op.inner, span.item, 1, has_self)
        total += factor * load(op.src, span.item, column, has_self)
    if op.outer is not None:
        total *= load(op.outer, span.segment, 0, span.live)
    finish_sum(op, op.out, 0, span, column, True, total)


@triton.jit
def _weight_gradient(op: tl.tuple) -> None:
    """`d_weight[e] = grad[i] . values[line] * outer[i] * inner[line]`, even for a dropped loop."""
    graph, slot = op.graph, program_lines(op.lines)[:, None]
    live = slot < graph.num_edges
    edge = tl.load(graph.edge_of_slot + slot, live, 0)
    line = tl.load((graph.row_of_slot if op.per_row else graph.source_of_slot) + slot, live, 0)
    target = tl.load(graph.target + edge, live, 0)
    products = zeros((op.lines, op.columns), op.src)
    for first in range(0, op.src.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        products += load(op.grad, target, column, live) * load(op.src, line, column, live)
    total = tl.sum(products, 1, keep_dims=True)
    if op.outer is not None:
        total *= load(op.outer, target, 0, live)
    if op.inner is not None:
        total *= load(op.inner, line, 0, live)
    store(op.out, edge, 0, live, total)


@plan
def _scale_plan(root: bool, walks: bool, drop_loops: bool, self_weight: float) -> Walk:
    matrices, lines = {"scale": 2, "scratch": 1, "weight": 1}, 8 if walks else 32
    constants = {"root": root, "walks": walks, "drop_loops": drop_loops, "depth": 32}
    constants |= {"self_weight": self_weight}  # type: ignore[dict-item]
    return Walk(_norm_scale, lines, 1, matrices, ["last_loops"], (), constants, **options(1))


@plan
def _sum_plan(width: int, by_target: bool, per_row: bool, drop_loops: bool, has_self: bool) -> Walk:
    lines, columns = warp_tile(width)
    matrices = dict.fromkeys(("src", "out", "scratch"), width)
    matrices |= {"weight": 1, "inner": 2, "outer": 2}
    constants = {"by_target": by_target, "per_row": per_row, "drop_loops": drop_loops}
    constants |= {"has_self": has_self, "columns": columns, "depth": DEPTH}  # type: ignore[dict-item]
    tiles = cdiv(width, columns)
    return Walk(_weighted_sum, lines, tiles, matrices, (), (), constants, **options(1))


@plan
def _weight_plan(width: int, dtype: torch.dtype, per_row: bool) -> tuple[Launch, int]:
    columns = block(width, 32)
    lines = tile_lines(columns, dtype)
    matrices = {"src": width, "grad": width, "out": 1, "inner": 2, "outer": 2}
    constants = {"per_row": per_row, "lines": lines, "columns": columns}
    return Launch(_weight_gradient, matrices, constants=constants, **options()), lines


def _sum(
    inputs: WeightedSum, src: Tensor, out: Tensor, scale: Tensor | None, by_target: bool
) -> None:
    view, width = inputs.view, src.shape[1]
    of_lines = scale if inputs.norm == SYMMETRIC else None
    scales = (of_lines, scale) if by_target else (scale, of_lines)
    division = split(view.num_edges, view.max_in_degree if by_target else view.max_out_degree)
    matrices = src, out, scratch_for(division[1], width, src), inputs.weight, *scales
    walk = _sum_plan(
        width, by_target, view.lines == PER_ROW, view.drop_loops != 0, view.num_self != 0
    )
    walk(out.shape[0], division, matrices, (), (), inputs.graph, view)


def _fill_scale(inputs: WeightedSum, scale: Tensor) -> None:
    view, root = inputs.view, inputs.norm == SYMMETRIC
    weight, drop_loops = inputs.weight if root else None, view.drop_loops != 0
    walks = drop_loops or weight is not None
    _, pieces = division = split(view.num_edges, view.max_in_degree if walks else 0, 8)
    ids = (scale.new_empty(pieces, dtype=torch.int32) if pieces else None,)
    walk = _scale_plan(root, walks, drop_loops, inputs.self_weight)
    matrices = scale, scratch_for(pieces, 1, scale), weight
    walk(view.num_targets, division, matrices, ids, (), inputs.graph, view)


def forward(inputs: WeightedSum, out: Tensor, scale: Tensor | None) -> None:
    if scale is not None:
        _fill_scale(inputs, scale)
    _sum(inputs, inputs.values, out, scale, True)


def backward(inputs: WeightedSum, scale: Tensor | None, grad: Tensor, into: Gradients) -> None:
    values, view = inputs.values, inputs.view
    if (d_values := into.get("values")) is not None:
        _sum(inputs, grad, d_values, scale, False)
    if (d_weight := into.get("weight")) is not None:
        launch, lines = _weight_plan(values.shape[1], values.dtype, view.lines == PER_ROW)
        matrices = values, grad, d_weight, scale if inputs.norm == SYMMETRIC else None, scale
        launch(cdiv(view.num_edges, lines), 1, matrices, (), (), inputs.graph, view)

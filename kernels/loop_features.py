"""The features of GAT's self loops."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..reference.loop_features import LoopFeatures
from .launch import Launch, plan
from .segment_sum import SHALLOW, STRETCH, sum_tile
from .segments import Walk, merge_sum, own_span, scratch_for, split
from .tiles import cdiv, load, lookup, options, program_columns, program_lines, store, zeros


@triton.jit
def _loop_features(op: tl.tuple) -> None:
    """`out[e] = features[e]`, but 0 on loops; `out[E + v] = factor[v] * sum of out[e]` into `v`.

    Each tile of columns counts the edges for itself, in a column of the scratch after the sums.
    """
    graph, column = op.graph, program_columns(op.columns)[None, None, :]
    span = own_span(op, graph.target_ptr, program_lines(op.lines)[:, None, None])
    depth = tl.arange(0, op.depth)[None, :, None]
    terms = zeros((op.lines, op.depth, op.columns), op.features)
    counts = zeros((op.lines, op.depth, 1), op.features)
    for step in range(0, tl.max(span.length), op.depth):
        live, slot = step + depth < span.length, span.start + step + depth
        edge = lookup(graph.edge_of_slot, slot, live)
        kept = live & (lookup(graph.source_of_slot, slot, live) != span.segment)
        features = load(op.features, edge, column, kept)
        store(op.out, edge, column, live, features)
        terms += features
        counts += kept.to(counts.dtype)
    total, count = tl.sum(terms, 1, keep_dims=True), tl.sum(counts, 1, keep_dims=True)
    total = merge_sum(op.scratch, span, column, column < op.out.width, total, op.tail)
    count = merge_sum(op.scratch, span, op.out.width + tl.program_id(1), True, count, op.tail)
    if not op.tail:
        factor = 1 / tl.maximum(count * op.mean, 1.0)
        store(op.factors, span.item, 0, span.live & (tl.program_id(1) == 0), factor)
        own = span.item < graph.num_self
        store(op.out, graph.num_edges + span.item, column, own, total * factor)


@triton.jit
def _loop_features_backward(op: tl.tuple) -> None:
    """`d_features[e] = grad[e] + factor[v] * grad[E + v]`, but 0 on loops."""
    graph = op.graph
    edge, column = program_lines(op.lines)[:, None], program_columns(op.columns)[None, :]
    live = edge < graph.num_edges
    target = lookup(graph.target, edge, live)
    kept = live & (lookup(graph.source, edge, live) != target)
    looped = kept & (target < graph.num_self)
    through_loop = load(op.grad, graph.num_edges + target, column, looped)
    total = load(op.grad, edge, column, kept) + load(op.factors, target, 0, looped) * through_loop
    store(op.d_features, edge, column, live, total)


@plan
def _plan(width: int, dtype: torch.dtype, mean: bool) -> tuple[Walk, Launch]:
    lines, columns = sum_tile(width, SHALLOW, dtype)
    tiles = cdiv(width, columns)
    matrices = {"features": width, "out": width, "factors": 1, "scratch": width + tiles}
    constants = {"depth": SHALLOW, "columns": columns, "mean": int(mean)}
    gradients = {"factors": 1, "grad": width, "d_features": width}
    return (
        Walk(_loop_features, lines, tiles, matrices, (), (), constants, **options()),
        Launch(_loop_features_backward, gradients, (), (), {"lines": lines, "columns": columns}),
    )


def forward(inputs: LoopFeatures, out: Tensor, factors: Tensor) -> None:
    features, graph, view, mean = inputs
    walk, _ = _plan(out.shape[1], out.dtype, mean)
    division = split(view.num_edges, view.max_in_degree, STRETCH)
    scratch = scratch_for(division[1], out.shape[1] + walk.column_tiles, out)
    walk(view.num_targets, division, (features, out, factors, scratch), (), (), graph, view)


def backward(inputs: LoopFeatures, factors: Tensor, grad: Tensor, into: Gradients) -> None:
    _, graph, view, mean = inputs
    walk, launch = _plan(grad.shape[1], grad.dtype, mean)
    grid = cdiv(view.num_edges, walk.lines), walk.column_tiles
    launch(*grid, (factors, grad, into["features"]), (), (), graph, view)

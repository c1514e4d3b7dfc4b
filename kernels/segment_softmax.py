"""Softmax within segments: one walk for the statistics, and one to write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..reference.segment_softmax import SegmentSoftmax
from .launch import Matrix, plan
from .online import base_of, inverse_of, raise_peak
from .segments import Span, Walk, own_span, scratch_for, split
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
    zeros,
)

_DEPTH = 4  # members of a segment that are read in one step


@triton.jit
def _members(op: tl.tuple, span: Span, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    offset = step + tl.arange(0, op.depth)[None, :, None]
    line, live = span.start + offset, offset < span.length
    if op.members is not None:
        line = lookup(op.members, line, live)
    return line, live


@triton.jit
def _save(
    out: Matrix, piece: tl.tensor, column: tl.tensor, mask: tl.tensor, statistics: tl.tuple
) -> None:
    for part in tl.static_range(3):
        store(out, 3 * piece + part, column, mask, statistics[part])


@triton.jit
def _restore(
    src: Matrix, piece: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.where(mask, load(src, 3 * piece, column, mask), float("-inf"))
    return peak, load(src, 3 * piece + 1, column, mask), load(src, 3 * piece + 2, column, mask)


@triton.jit
def _segment_softmax(op: tl.tuple) -> None:
    """`p = softmax(src)`, or with `op.grad`, `p * (grad - sum(p * grad))`.

    A tail is visited twice: to measure it, and after the heads, to write it. The scratch has three
    lines for each piece: its peak, its sum of weights, and that of weight * grad. `op.merged` has
    the same for a whole segment, at its first piece.
    """
    column = program_columns(op.columns)[None, None, :]
    span = own_span(op, op.ptr, program_lines(op.lines)[:, None, None])
    steps = tl.max(span.length)
    if op.tail and op.out is not None:
        peak, total, weighted = _restore(op.merged, span.first_piece, column, span.live)
    else:
        total = zeros((op.lines, 1, op.columns), op.src)
        peak, weighted = total - float("inf"), total
        for step in range(0, steps, op.depth):
            line, live = _members(op, span, step)
            score = tl.where(live, load(op.src, line, column, live), float("-inf"))
            peak, factor, _ = raise_peak(peak, tl.max(score, 1, keep_dims=True))
            weight = tl.exp(score - base_of(peak))
            total = total * factor + tl.sum(weight, 1, keep_dims=True)
            if op.grad is not None:
                term = weight * load(op.grad, line, column, live)
                weighted = weighted * factor + tl.sum(term, 1, keep_dims=True)
        if op.tail:
            _save(op.scratch, span.item, column, span.live, (peak, total, weighted))
        elif op.scratch is not None:
            for step in range(tl.max(span.pieces)):
                part = _restore(op.scratch, span.first_piece + step, column, step < span.pieces)
                peak, factor, share = raise_peak(peak, part[0])
                total = total * factor + part[1] * share
                weighted = weighted * factor + part[2] * share
            _save(op.merged, span.first_piece, column, span.pieces > 0, (peak, total, weighted))
    if op.out is not None:
        base, inverse = base_of(peak), inverse_of(total)
        for step in range(0, steps, op.depth):
            line, live = _members(op, span, step)
            out = tl.exp(load(op.src, line, column, live) - base) * inverse
            if op.grad is not None:
                out *= load(op.grad, line, column, live) - weighted * inverse
            store(op.out, line, column, live, out)


@plan
def _plan(width: int, dtype: torch.dtype) -> Walk:
    columns = block(width, 64)
    tile = tile_lines(2 * _DEPTH * columns, dtype), cdiv(width, columns)
    matrices = dict.fromkeys(("src", "grad", "scratch", "merged", "out"), width)
    names = matrices, ["ptr", "members"], (), {"depth": _DEPTH, "columns": columns}
    return Walk(_segment_softmax, *tile, *names, **options())  # type: ignore[arg-type]


def _run(inputs: SegmentSoftmax, grad: Tensor | None, out: Tensor | None) -> None:
    src, ptr, members, longest = inputs
    (lines, width), segments = src.shape, ptr.shape[0] - 1
    walk, (piece, pieces) = _plan(width, src.dtype), split(lines, longest, _DEPTH)
    matrices = src, grad, scratch_for(3 * pieces, width, src), scratch_for(3 * pieces, width, src)
    rest = (ptr, members), (segments, piece)
    tails = cdiv(pieces, walk.lines), walk.column_tiles
    walk.tails(*tails, (*matrices, None), *rest)
    walk.heads(cdiv(segments, walk.lines), walk.column_tiles, (*matrices, out), *rest)
    walk.tails(*tails, (*matrices, out), *rest)


def forward(inputs: SegmentSoftmax, out: Tensor) -> None:
    _run(inputs, None, out)


def backward(inputs: SegmentSoftmax, grad: Tensor, into: Gradients) -> None:
    _run(inputs, grad, into["src"])

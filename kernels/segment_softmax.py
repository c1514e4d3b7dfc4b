"""Softmax within segments: one walk for the statistics, and one to write.

A tile is one warp's `[segments, members, columns]`, and each lane keeps a running softmax of its
own. Hubs are measured by an earlier launch, piece by piece.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..reference.segment_softmax import SegmentSoftmax
from .launch import Launch, plan
from .online import base_of, inverse_of, raise_peak
from .segments import Span, find_span, scratch_for, split
from .tiles import block, cdiv, load, lookup, options, program_columns, store, warp_lines, zeros

_STRETCH = 4
_SHALLOW, _DEEP = 4, 16  # members of a segment that are read in one step, at most


class _Statistics(NamedTuple):
    peak: tl.tensor
    total: tl.tensor  # of `exp(src - peak)`
    weighted: tl.tensor  # of that times `grad`


@triton.jit
def _span(op: tl.tuple, program: tl.tensor, TAIL: tl.constexpr) -> Span:
    item = program.to(tl.int64) * op.lines + tl.arange(0, op.lines)[:, None, None]
    return find_span(op.ptr, item, op.segments, op.segments, 0, op.piece, op.scratch, TAIL)


@triton.jit
def _members(op: tl.tuple, start: tl.tensor, length: tl.tensor, step: tl.tensor) -> tl.tuple:
    offset = step + tl.arange(0, op.depth)[None, :, None]
    line, live = start + step + tl.arange(0, op.depth)[None, :, None], offset < length
    if op.members is not None:
        line = tl.load(op.members + line, live, 0)
    return line, live


@triton.jit
def _join(sums: _Statistics, other: _Statistics) -> _Statistics:
    peak, factor, share = raise_peak(sums.peak, other.peak)
    total = sums.total * factor + other.total * share
    return _Statistics(peak, total, sums.weighted * factor + other.weighted * share)


@triton.jit
def _measure(
    op: tl.tuple, start: tl.tensor, length: tl.tensor, pieces: Span, column: tl.tensor
) -> _Statistics:
    """Of some members, and of the `pieces`, if any, that an earlier launch has measured."""
    zero = zeros((op.lines, op.depth, op.columns), op.src)
    sums = _Statistics(zero - float("inf"), zero, zero)
    for step in range(0, tl.max(length), op.depth):
        line, live = _members(op, start, length, step)
        score = tl.where(live, load(op.src, line, column, live), float("-inf"))
        grad = zero if op.grad is None else load(op.grad, line, column, live)
        sums = _join(sums, _Statistics(score, zero + 1, grad))
    if pieces is not None and op.scratch is not None:
        for step in range(0, tl.max(pieces.pieces), op.depth):
            piece = step + tl.arange(0, op.depth)[None, :, None]
            line, live = 3 * (pieces.first_piece + piece), piece < pieces.pieces
            peak = tl.where(live, load(op.scratch, line, column, live), float("-inf"))
            total = load(op.scratch, line + 1, column, live)
            sums = _join(sums, _Statistics(peak, total, load(op.scratch, line + 2, column, live)))
    highest = tl.max(sums.peak, 1, keep_dims=True)
    share = tl.exp(sums.peak - base_of(highest))
    weighted = tl.sum(sums.weighted * share, 1, keep_dims=True)
    return _Statistics(highest, tl.sum(sums.total * share, 1, keep_dims=True), weighted)


@triton.jit
def _measure_hubs(op: tl.tuple) -> None:
    """Three lines of the scratch get a piece's `_Statistics`. The first takes in its head."""
    span, column = _span(op, tl.program_id(0), True), program_columns(op.columns)[None, None, :]
    first = span.live & (span.item == span.first_piece)
    start = tl.where(first, lookup(op.ptr, span.segment, first), span.start)
    found = _measure(op, start, span.length + (span.start - start).to(tl.int32), None, column)
    for part in tl.static_range(3):
        store(op.scratch, 3 * span.item + part, column, span.live, found[part])


@triton.jit
def _write(op: tl.tuple, span: Span) -> None:
    column, length = program_columns(op.columns)[None, None, :], span.length
    found = _measure(op, span.start, tl.where(span.pieces > 0, 0, length), span, column)
    base, inverse = base_of(found.peak), inverse_of(found.total)
    for step in range(0, tl.max(length), op.depth):
        line, live = _members(op, span.start, length, step)
        out = tl.exp(load(op.src, line, column, live) - base) * inverse
        if op.grad is not None:
            out *= load(op.grad, line, column, live) - found.weighted * inverse
        store(op.out, line, column, live, out)


@triton.jit
def _segment_softmax(op: tl.tuple) -> None:
    """`p = softmax(src)`, or with `op.grad`, `p * (grad - sum(p * grad))`."""
    program = tl.program_id(0)
    if program >= op.tails:
        _write(op, _span(op, program - op.tails, False))
    elif op.scratch is not None:
        _write(op, _span(op, program, True))


@plan
def _plan(width: int, deep: bool) -> tuple[Launch, Launch, int, int]:
    """Also returns a tile's segments, and the tiles of columns."""
    columns = block(width, 128)
    depth = min(_DEEP if deep else _SHALLOW, 2 * warp_lines(columns))
    tile = {"lines": cdiv(warp_lines(columns), depth), "depth": depth, "columns": columns}
    matrices = dict.fromkeys(("src", "grad", "scratch", "out"), width)
    names: Any = matrices, ["ptr", "members"], ("segments", "piece", "tails"), tile
    launches = (
        Launch(_measure_hubs, *names, **options(1)),
        Launch(_segment_softmax, *names, **options(1)),
    )
    return *launches, tile["lines"], cdiv(width, columns)


def _run(inputs: SegmentSoftmax, grad: Tensor | None, out: Tensor | None) -> None:
    src, ptr, members, longest = inputs
    (size, width), segments = src.shape, ptr.shape[0] - 1
    measure, write, lines, tiles = _plan(width, size > _DEEP // 2 * segments)
    piece, pieces = split(size, longest, _STRETCH)
    matrices, tails = (src, grad, scratch_for(3 * pieces, width, src)), cdiv(pieces, lines)
    rest = (ptr, members), (segments, piece, tails)
    measure(tails, tiles, (*matrices, None), *rest)
    write(tails + cdiv(segments, lines), tiles, (*matrices, out), *rest)


def forward(inputs: SegmentSoftmax, out: Tensor) -> None:
    _run(inputs, None, out)


def backward(inputs: SegmentSoftmax, grad: Tensor, into: Gradients) -> None:
    _run(inputs, grad, into["src"])

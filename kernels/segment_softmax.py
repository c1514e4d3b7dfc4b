"""Softmax within segments: one walk for the statistics, and one to write."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..signatures import Gradients, Softmax
from .online import base_of, inverse_of, raise_peak
from .segments import Span, find_span, split
from .tiles import (
    END,
    Matrix,
    block,
    cdiv,
    load,
    lookup,
    matrix,
    options,
    program_lines,
    store,
    tile_lines,
    zeros,
)

_DEPTH = 4  # members of a segment that are read in one step


class _Operands(NamedTuple):
    src: Any
    grad: Any  # None in forward
    out: Any
    ptr: Any
    members: Any
    partial: Any  # three lines for each piece: its peak, sum of weights and of weight * grad
    merged: Any  # the same for a whole segment, at its first piece
    end: tl.constexpr = END


@triton.jit
def _members(
    op: _Operands, span: Span, step: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offset = step + tl.arange(0, DEPTH)[None, :, None]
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


@triton.jit(do_not_specialize=["segments", "piece"])
def _segment_softmax(
    op: _Operands,
    segments: tl.tensor,
    piece: tl.tensor,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """`p = softmax(src)`, or with `grad`, `p * (grad - sum(p * grad))`.

    A tail is visited twice: to measure it, and after the heads, to `WRITE` it.
    """
    item = program_lines(LINES)[:, None, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    span = find_span(op.ptr, item, segments, segments, 0, piece, TAIL)
    steps = tl.max(span.length)
    if TAIL and WRITE:
        peak, total, weighted = _restore(op.merged, span.first_piece, column, span.live)
    else:
        total = zeros((LINES, 1, COLUMNS), op.src)
        peak, weighted = total - float("inf"), total
        for step in range(0, steps, DEPTH):
            line, live = _members(op, span, step, DEPTH)
            score = tl.where(live, load(op.src, line, column, live), float("-inf"))
            peak, factor, _ = raise_peak(peak, tl.max(score, 1, keep_dims=True))
            weight = tl.exp(score - base_of(peak))
            total = total * factor + tl.sum(weight, 1, keep_dims=True)
            if op.grad is not None:
                term = weight * load(op.grad, line, column, live)
                weighted = weighted * factor + tl.sum(term, 1, keep_dims=True)
        if TAIL:
            _save(op.partial, item, column, span.live, (peak, total, weighted))
        else:
            for step in range(tl.max(span.pieces)):
                part = _restore(op.partial, span.first_piece + step, column, step < span.pieces)
                peak, factor, share = raise_peak(peak, part[0])
                total = total * factor + part[1] * share
                weighted = weighted * factor + part[2] * share
            _save(op.merged, span.first_piece, column, span.pieces > 0, (peak, total, weighted))
    if WRITE:
        base, inverse = base_of(peak), inverse_of(total)
        for step in range(0, steps, DEPTH):
            line, live = _members(op, span, step, DEPTH)
            out = tl.exp(load(op.src, line, column, live) - base) * inverse
            if op.grad is not None:
                out *= load(op.grad, line, column, live) - weighted * inverse
            store(op.out, line, column, live, out)


def _run(inputs: Softmax, grad: Tensor | None) -> Tensor:
    src, ptr, members, longest = inputs
    out, (lines, width) = src.new_empty(src.shape), src.shape
    if not out.numel():
        return out
    plan = split(ptr.size(0) - 1, lines, longest, _DEPTH)
    partial, merged = (plan.scratch(src, 3 * width).view(-1, width) for _ in range(2))
    operands = _Operands(
        src=matrix(src),
        grad=matrix(grad),
        out=matrix(out),
        ptr=ptr.contiguous(),
        members=None if members is None else members.contiguous(),
        partial=matrix(partial),
        merged=matrix(merged),
    )
    columns = block(width, 64)
    tile = tile_lines(2 * _DEPTH * columns, src.dtype)
    *tails, heads = plan.launches(tile)
    for write, launches in ((False, tails), (True, [heads, *tails])):
        for tail, programs in launches:
            _segment_softmax[programs, cdiv(width, columns)](
                operands, plan.segments, plan.piece, tile, _DEPTH, columns, tail, write, **options()
            )
    return out


def segment_softmax_forward(inputs: Softmax) -> tuple[Tensor, ...]:
    return (_run(inputs, None),)


def segment_softmax_backward(
    inputs: Softmax, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    return {"src": _run(inputs, grads[0])}

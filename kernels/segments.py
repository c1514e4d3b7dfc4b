"""The walk over segments that the kernels share.

A program takes a tile of segments and steps through their members together. A long segment is
split with no table. With the shortest piece `L`, its *head* runs from its start to the first
multiple `k L` that is at least `L` further, and the rest, its *tail*, is cut into the pieces `k`,
`k + 1` and so on. Their length follows from the segment's own: about its root, which balances
walking a piece against merging them. So the host need not know the degrees.

A kernel is launched with `op.tail` to leave piece `k`'s result in line `k` of a scratch matrix, and
then without, to walk the heads and merge the pieces in order. So there are no atomics. Where no
segment is long, the scratch is None, and there is one launch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import View
from ..core.precision import accumulator
from .launch import Columns, Launch, Matrix, Tensors
from .tiles import cdiv, load, lookup, store

PIECE = 64  # the shortest piece

Split = tuple[int, int]  # the shortest piece, and the most pieces: 0 if no segment has a tail


def split(members: int, longest: int, stretch: int = 1) -> Split:
    """`longest` is an upper bound. Cheap walks `stretch` the shortest piece."""
    piece = PIECE * stretch
    return piece, cdiv(members, piece) if longest > piece else 0


def scratch_for(pieces: int, width: int, like: Any) -> Tensor | None:
    return like.new_empty(pieces, width, dtype=accumulator(like.dtype)) if pieces else None


class Walk:
    """A `Launch` over the tails and one over the heads, with `lines` lines in a program's tile.

    A segment takes `parts` of them. The kernel also gets `op.segments`, `op.piece`, `op.lines` and
    `op.tail`.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        lines: int,
        column_tiles: int,
        matrices: Mapping[str, int | Columns],
        ids: Sequence[str],
        sizes: Sequence[str],
        constants: dict[str, Any],
        parts: int = 1,
        **options: Any,
    ) -> None:
        self.lines, self.column_tiles, self.parts = lines, column_tiles, parts
        names = matrices, ids, ("segments", "piece", *sizes)
        self.tails, self.heads = (
            Launch(kernel, *names, {**constants, "lines": lines, "tail": tail}, **options)
            for tail in (True, False)
        )

    def __call__(
        self,
        segments: int,
        division: Split,
        matrices: Tensors,
        ids: Tensors = (),
        sizes: tuple[int, ...] = (),
        graph: Tensor | None = None,
        view: View | None = None,
    ) -> None:
        (piece, pieces), lines, tiles = division, self.lines, self.column_tiles
        sizes = segments, piece, *sizes
        if pieces and segments:
            self.tails(cdiv(pieces * self.parts, lines), tiles, matrices, ids, sizes, graph, view)
        self.heads(cdiv(segments * self.parts, lines), tiles, matrices, ids, sizes, graph, view)


class Span(NamedTuple):
    """What each line of a tile walks. All have the shape of `item`."""

    item: tl.tensor  # the segment, or in a tail the piece
    live: tl.tensor
    segment: tl.tensor  # valid where live
    start: tl.tensor
    length: tl.tensor  # 0 unless live
    first_piece: tl.tensor  # the segment's tail
    pieces: tl.tensor


@triton.jit
def _bound(
    ptr: tl.tensor, at: tl.tensor, segments: tl.tensor, listed: tl.tensor, extra: tl.tensor
) -> tl.tensor:
    bound = tl.minimum(at, listed)
    if ptr is not None:
        bound = lookup(ptr, bound, True)
    return bound + tl.where(at >= segments, extra, 0)


@triton.jit
def find_span(
    ptr: tl.tensor,
    item: tl.tensor,
    segments: tl.tensor,
    listed: tl.tensor,
    extra: tl.tensor,
    piece: tl.tensor,
    scratch: Matrix,
    TAIL: tl.constexpr,
) -> Span:
    """`ptr` bounds the first `listed` segments. The rest are empty, but the last has `extra` more.

    Without `ptr`, each listed segment has one member. `item` is int64, of any shape.
    """
    segment = item
    if TAIL:
        segment, size = item * 0, segments
        while size > 1:  # the last segment that starts at or before the piece
            middle = segment + size // 2
            before = _bound(ptr, middle, segments, listed, extra) <= item * piece
            segment = tl.where(before, middle, segment)
            size -= size // 2
    start = _bound(ptr, segment, segments, listed, extra)
    end = _bound(ptr, segment + 1, segments, listed, extra)
    live, first_piece, pieces = item < segments, item * 0, item * 0
    if TAIL:
        live = item < 0
    if scratch is not None:  # noqa: SIM102, since only this test is a constant
        if tl.max((end - start > piece).to(tl.int32)) > 0:
            first_piece = (start + piece - 1) // piece + 1
            tail = tl.maximum(end - first_piece * piece, 0)
            stride = tail * 0 + piece
            for _ in tl.static_range(8):
                stride = tl.where(tail > 8 * stride * stride, 2 * stride, stride)
            pieces = (tail + stride - 1) // stride
            if TAIL:
                live = (item >= first_piece) & (item < first_piece + pieces)
                start = first_piece * piece + (item - first_piece) * stride
            end = tl.minimum(start + stride if TAIL else first_piece * piece, end)
    length = tl.where(live, end - start, 0).to(tl.int32)
    pieces = tl.where(live, pieces, 0).to(tl.int32)
    return Span(item, live, segment, start, length, first_piece, pieces)


@triton.jit
def own_span(op: tl.tuple, ptr: tl.tensor, item: tl.tensor) -> Span:
    """For a `Walk` with `op.scratch`, whose segments `ptr` all lists."""
    return find_span(ptr, item, op.segments, op.segments, 0, op.piece, op.scratch, op.tail)


@triton.jit
def merge_sum(
    scratch: Matrix,
    span: Span,
    column: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """Stores a piece's sum, or returns a head's sum plus those of its pieces."""
    if TAIL:
        store(scratch, span.item, column, span.live & mask, total)
    elif scratch is not None:
        for step in range(tl.max(span.pieces)):
            total += load(scratch, span.first_piece + step, column, (step < span.pieces) & mask)
    return total


@triton.jit
def finish_sum(
    op: tl.tuple,
    out: Matrix,
    first: tl.constexpr,
    span: Span,
    column: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
) -> None:
    """Completes a sum into `out`, if any. Its pieces use `op.scratch` from column `first` on."""
    if out is not None:
        inside = (column < out.width) & mask
        total = merge_sum(op.scratch, span, first + column, inside, total, op.tail)
        if not op.tail:
            store(out, span.item, column, span.live & mask, total)

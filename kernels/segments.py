"""The walk over segments that the kernels share.

A program takes a tile of segments and steps through their members together. A long segment is
split with no table. With the piece length `L`, its *head* runs from its start to the first
multiple of `L` that is at least `L` further, and each `[k L, (k + 1) L)` beyond is piece `k` of
its *tail*. A kernel is launched with `TAIL` to leave piece `k`'s result in line `k` of a scratch
matrix, and then without, to walk the heads and merge the pieces in order. So there are no atomics.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..signatures import accumulator
from .tiles import cdiv, load, lookup, matrix, store

PIECE = 64  # the shortest piece


class Split(NamedTuple):
    """How some segments are divided among programs."""

    segments: int
    piece: int
    pieces: int  # 0 if no segment can have a tail

    def launches(self, lines: int) -> Iterator[tuple[bool, int]]:
        """`TAIL` and the number of programs, for each launch in order."""
        if self.pieces:
            yield True, cdiv(self.pieces, lines)
        if self.segments:
            yield False, cdiv(self.segments, lines)

    def scratch(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty((self.pieces, width), dtype=accumulator(like.dtype))

    def sums(self, out: Tensor | None) -> "Sums | None":
        return None if out is None else Sums(matrix(out), matrix(self.scratch(out, out.size(1))))


def split(segments: int, members: int, longest: int, stretch: int = 1) -> Split:
    """The root balances walking a piece against merging them. Cheap walks `stretch` the minimum."""
    piece = max(PIECE * stretch, math.isqrt(longest))
    return Split(segments, piece, cdiv(members, piece) if segments and longest > piece else 0)


class Sums(NamedTuple):
    """A result with a line for each segment, and its scratch."""

    out: Any
    scratch: Any


class Span(NamedTuple):
    """What each line of a tile walks. All have the shape of `item`."""

    item: tl.tensor  # the segment, or with TAIL the piece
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
    first_piece = (start + piece - 1) // piece + 1
    pieces = tl.maximum((end + piece - 1) // piece - first_piece, 0)
    if TAIL:
        live = (item >= first_piece) & (item < first_piece + pieces)
        start, stop = item * piece, (item + 1) * piece
    else:
        live = item < segments
        stop = first_piece * piece
    length = tl.where(live, tl.minimum(stop, end) - start, 0).to(tl.int32)
    pieces = tl.where(live, pieces, 0).to(tl.int32)
    return Span(item, live, segment, start, length, first_piece, pieces)


@triton.jit
def finish_sum(
    sums: Sums, span: Span, column: tl.tensor, mask: tl.tensor, total: tl.tensor, TAIL: tl.constexpr
) -> None:
    """Stores a piece's sum, or a head's sum plus those of its pieces."""
    if TAIL:
        store(sums.scratch, span.item, column, span.live & mask, total)
    else:
        for step in range(tl.max(span.pieces)):
            total += load(
                sums.scratch, span.first_piece + step, column, (step < span.pieces) & mask
            )
        store(sums.out, span.item, column, span.live & mask, total)

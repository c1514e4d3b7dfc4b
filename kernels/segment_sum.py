"""Sums of lines by any grouping."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Groups
from .launch import Matrix, plan
from .segments import Span, Walk, find_span, finish_sum, scratch_for, split
from .tiles import (
    block,
    cdiv,
    load,
    lookup,
    options,
    program_columns,
    program_lines,
    tile_lines,
    zeros,
)

SHALLOW, DEEP = 4, 32  # members of a segment that are read in one step
STRETCH = 8


def sum_tile(width: int, depth: int, dtype: torch.dtype) -> tuple[int, int]:
    """Its segments and columns."""
    columns = block(width, 64 if depth == DEEP else 128)
    return tile_lines(depth * columns, dtype), columns


@triton.jit
def sum_span(
    src: Matrix,
    span: Span,
    column: tl.tensor,
    members: tl.tensor,
    renamed: tl.tensor,
    stored: tl.tensor,
    first_extra: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The sum of `src[renamed[members[i]]]` over a span, where either list may be None.

    With `stored`, the places from there on stand for the lines from `first_extra` on. Tiles are
    `[members, segments, columns]`: warps then divide the segments, or else the members of the one.
    """
    axis: tl.constexpr = 0 if span.item.shape[1] > 1 else 1
    depth = tl.arange(0, DEPTH)[:, None, None] if axis == 0 else tl.arange(0, DEPTH)[None, :, None]
    terms = zeros((span.item + depth + column).shape, src)
    for step in range(0, tl.max(span.length), DEPTH):
        live = step + depth < span.length
        at = span.start + step + depth
        line, listed = at, live
        if stored is not None:
            listed = live & (at < stored)
        if members is not None:
            line = lookup(members, at, listed)
        if renamed is not None:
            line = lookup(renamed, line, listed)
        if stored is not None:
            line = tl.where(listed, line, at - stored + first_extra)
        terms += load(src, line, column, live)
    return tl.sum(terms, axis, keep_dims=True)


@triton.jit
def _segment_sum(op: tl.tuple) -> None:
    """`out[s] = sum of src[m]` over the members `m` of segment `s`."""
    item, column = (
        program_lines(op.lines)[None, :, None],
        program_columns(op.columns)[None, None, :],
    )
    span = find_span(op.ptr, item, op.segments, op.listed, 0, op.piece, op.scratch, op.tail)
    total = sum_span(op.src, span, column, op.members, None, None, None, op.depth)
    finish_sum(op, op.out, 0, span, column, True, total)


@plan
def _plan(width: int, dtype: torch.dtype, depth: int) -> Walk:
    lines, columns = sum_tile(width, depth, dtype)
    matrices = dict.fromkeys(("src", "out", "scratch"), width)
    names = matrices, ["ptr", "members"], ["listed"], {"depth": depth, "columns": columns}
    return Walk(_segment_sum, lines, cdiv(width, columns), *names, **options())  # type: ignore[arg-type]


def forward(src: Tensor, groups: Groups, out: Tensor) -> None:
    """Lines of `out` beyond the segments become 0."""
    ptr, members, longest = groups
    listed, (segments, width) = ptr.shape[0] - 1, out.shape
    size = (src if members is None else members).shape[0]
    division = split(size, longest, STRETCH)
    matrices = src, out, scratch_for(division[1], width, src)
    walk = _plan(width, src.dtype, DEEP if size >= DEEP * listed else SHALLOW)
    walk(segments, division, matrices, (ptr, members), (listed,))

"""Sums of lines: by any grouping, by source, and into an edge table."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..layout import PER_ROW, PER_SOURCE, Arrays, Groups, View
from .segments import Sums, find_span, finish_sum, split
from .tiles import (
    Matrix,
    block,
    cdiv,
    load,
    lookup,
    matrix,
    options,
    program_lines,
    tile_lines,
    zeros,
)

_SHALLOW, _DEEP = 4, 32  # members of a segment that are read in one step
_STRETCH = 8


@triton.jit(
    do_not_specialize=["segments", "listed", "piece", "first_self", "num_self", "self_offset"]
)
def _segment_sum(
    src: Matrix,
    sums: Sums,
    ptr: tl.tensor,
    members: tl.tensor,
    segments: tl.tensor,
    listed: tl.tensor,
    piece: tl.tensor,
    first_self: tl.tensor,
    num_self: tl.tensor,
    self_offset: tl.tensor,
    SELVES_LAST: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Self line `v` goes to the last segment, or else to segment `v + self_offset`."""
    item = program_lines(LINES)[:, None, None]
    depth = tl.arange(0, DEPTH)[None, :, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    span = find_span(ptr, item, segments, listed, num_self * SELVES_LAST, piece, TAIL)
    stored = tl.load(ptr + listed)
    terms = zeros((LINES, DEPTH, COLUMNS), src)
    for step in range(0, tl.max(span.length), DEPTH):
        live = step + depth < span.length
        at = span.start + step + depth
        line = at
        if members is not None:
            line = lookup(members, at, live & (at < stored))
        if SELVES_LAST:
            line = tl.where(at < stored, line, at - stored + first_self)
        terms += load(src, line, column, live)
    total = tl.sum(terms, 1, keep_dims=True)
    if not SELVES_LAST and not TAIL:
        own = item - self_offset
        total += load(src, first_self + own, column, (own >= 0) & (own < num_self))
    finish_sum(sums, span, column, True, total, TAIL)


def _sum(
    src: Tensor,
    groups: Groups,
    segments: int,
    dtype: torch.dtype,
    depth: int,
    num_self: int = 0,
    self_offset: int | None = 0,
) -> Tensor:
    """The last `num_self` lines are self lines. With no offset they go to the last segment."""
    ptr, members, longest = groups
    (lines, width), selves_last = src.shape, self_offset is None
    out = src.new_empty((segments, width), dtype=dtype)
    if not width:
        return out
    stored = lines - num_self if members is None else members.size(0)
    extra = num_self * selves_last
    plan = split(segments, stored + extra, longest + extra, _STRETCH)
    columns = block(width, 64 if depth == _DEEP else 128)
    tile = tile_lines(depth * columns, src.dtype)
    members = None if members is None else members.contiguous()
    tensors = matrix(src), plan.sums(out), ptr.contiguous(), members
    sizes = segments, ptr.size(0) - 1, plan.piece, lines - num_self, num_self, self_offset or 0
    for tail, programs in plan.launches(tile):
        _segment_sum[programs, cdiv(width, columns)](
            *tensors, *sizes, selves_last, tile, depth, columns, tail, **options()
        )
    return out


def segment_sum(src: Tensor, groups: Groups) -> Tensor:
    """`[segments, C]`: the sum of the lines of `src` in each segment."""
    segments = groups.ptr.size(0) - 1
    members = (src if groups.members is None else groups.members).size(0)
    depth = _DEEP if members >= _DEEP * segments else _SHALLOW
    return _sum(src, groups, segments, src.dtype, depth)


def sum_by_source(src: Tensor, arrays: Arrays, view: View, like: Tensor) -> Tensor:
    """Sums a line for each message into a line for each of `like`, in its dtype."""
    nodes = like.size(0)
    if view.lines == PER_SOURCE:
        return F.pad(src, (0, 0, 0, nodes - src.size(0))).to(like.dtype)
    if view.lines == PER_ROW:
        groups = Groups(arrays.source_row_ptr, None, min(view.max_out_degree, view.num_types))
    else:
        edges = arrays.edge_of_slot.index_select(0, arrays.slot_by_source)
        groups = Groups(arrays.source_ptr, edges, view.max_out_degree)
    return _sum(src, groups, nodes, like.dtype, _SHALLOW, view.num_self, view.self_offset)


def sum_into_table(src: Tensor, arrays: Arrays, view: View, size: int) -> Tensor:
    """The gradient of an edge table, from a line for each row (`PER_ROW`) or else each edge."""
    if view.lines == PER_ROW:
        groups = Groups(arrays.type_ptr, arrays.rows_by_type, view.num_rows)
        return _sum(src, groups, size, src.dtype, _DEEP, view.num_self, None)
    if size == src.size(0):
        return src
    if size > src.size(0):
        return F.pad(src, (0, 0, 0, size - src.size(0)))
    return torch.cat([src[: size - 1], src[size - 1 :].sum(0, keepdim=True)])

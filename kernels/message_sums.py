"""What messages pass back to their sources and to an edge table, and programs to a parameter.

The three sums are one launch, in which a program's place in the grid gives its role. Each may
have two results, which take the left and the right columns of its terms.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import PER_ROW, View, num_nodes
from .edges import reading
from .launch import Columns, Launch, Matrix, Tensors, plan
from .segment_sum import DEEP, SHALLOW, STRETCH, sum_span, sum_tile
from .segments import find_span, merge_sum, scratch_for, split
from .tiles import cdiv, load, options, store, zeros

_SHARES, _SHARE_COLUMNS = tl.constexpr(128), tl.constexpr(16)  # a tile of the third sum
_SHALLOW, _DEEP = tl.constexpr(SHALLOW), tl.constexpr(DEEP)

Sum = tuple[Tensor | None, Tensor | None, Tensor | None]  # the terms, and the two results
NO_SUM: Sum = (None, None, None)


class Layout(NamedTuple):
    """Of one sum."""

    terms: Columns
    left: int | Columns
    right: int | Columns = 1


_UNUSED = Layout(Columns(1, 1), 1)


@triton.jit
def _place(
    program: tl.tensor, terms: Matrix, LINES: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's segments and columns."""
    tiles: tl.constexpr = (terms.width + COLUMNS - 1) // COLUMNS
    item = (program // tiles).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None, None]
    return item, program % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]


@triton.jit
def _store_both(
    left: Matrix,
    right: Matrix,
    LEFT: tl.constexpr,
    line: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
) -> None:
    store(left, line, column, mask, total)
    store(right, line, column - LEFT, mask & (column >= LEFT), total)


@triton.jit
def _by_source(op: tl.tuple, program: tl.tensor) -> None:
    graph, sizes = op.graph, (op.nodes, op.sources, 0, op.source_piece)
    item, column = _place(program, op.to_source, op.source_lines, op.source_columns)
    if op.per_row:
        span = find_span(graph.source_row_ptr, item, *sizes, op.source_scratch, op.tail)
        total = sum_span(op.to_source, span, column, None, None, None, None, _SHALLOW)
    else:
        span = find_span(graph.source_ptr, item, *sizes, op.source_scratch, op.tail)
        slots, edges = graph.slot_by_source, graph.edge_of_slot
        total = sum_span(op.to_source, span, column, slots, edges, None, None, _SHALLOW)
    total = merge_sum(op.source_scratch, span, column, True, total, op.tail)
    if not op.tail:
        own = item - graph.self_offset
        total += load(
            op.to_source, op.first_self + own, column, (own >= 0) & (own < graph.num_self)
        )
        _store_both(
            op.source_left, op.source_right, op.source_split, item, column, span.live, total
        )


@triton.jit
def _by_table_line(op: tl.tuple, program: tl.tensor) -> None:
    """The self edges go to the last line. Unless lines are rows, that line is the only segment."""
    graph = op.graph
    item, column = _place(program, op.to_table, op.table_lines, op.table_columns)
    sizes = op.shared, op.types, graph.num_self, op.table_piece
    if op.per_row:
        span = find_span(graph.type_ptr, item, *sizes, op.table_scratch, op.tail)
        rows, stored = graph.rows_by_type, tl.load(graph.type_ptr + op.types)
        total = sum_span(op.to_table, span, column, rows, None, stored, op.first_self, _DEEP)
    else:
        span = find_span(None, item, *sizes, op.table_scratch, op.tail)
        total = sum_span(op.to_table, span, column, None, None, op.types, op.first_self, _DEEP)
    total = merge_sum(op.table_scratch, span, column, True, total, op.tail)
    if not op.tail:
        line = item if op.per_row else item + graph.num_edges
        _store_both(op.table_left, op.table_right, op.table_split, line, column, span.live, total)


@triton.jit
def _of_shares(op: tl.tuple, program: tl.tensor) -> None:
    column = program * _SHARE_COLUMNS + tl.arange(0, _SHARE_COLUMNS)[None, :]
    terms = zeros((_SHARES, _SHARE_COLUMNS), op.shares)
    for first in range(0, op.num_shares, _SHARES):
        line = first + tl.arange(0, _SHARES)[:, None]
        terms += load(op.shares, line, column, line < op.num_shares)
    total = tl.sum(terms, 0, keep_dims=True)
    _store_both(op.shares_left, op.shares_right, op.shares_split, 0, column, True, total)


@triton.jit
def _message_sums(op: tl.tuple) -> None:
    """`by_source[u] = sum over the messages from u`, and so for each shared line of a table."""
    program = tl.program_id(0)
    if program < op.table_start:
        if op.shares is not None:  # the longest programs come first
            _of_shares(op, program)
    elif program < op.source_start:
        if op.to_table is not None:
            _by_table_line(op, (program - op.table_start).to(tl.int32))
    elif op.to_source is not None:
        _by_source(op, (program - op.source_start).to(tl.int32))


class MessageSums:
    """Part of a plan. The terms of the first two sums have a line for each row or each edge."""

    def __init__(
        self,
        lines: int,
        dtype: torch.dtype,
        source: Layout = _UNUSED,
        table: Layout = _UNUSED,
        shares: Layout = _UNUSED,
    ) -> None:
        self.source_width, self.table_width = source.terms.width, table.terms.width
        self.source_lines, source_columns = sum_tile(self.source_width, SHALLOW, dtype)
        self.table_lines, table_columns = sum_tile(self.table_width, DEEP, dtype)
        self.source_tiles = cdiv(self.source_width, source_columns)
        self.table_tiles = cdiv(self.table_width, table_columns)
        self.share_tiles = cdiv(shares.terms.width, _SHARE_COLUMNS.value)
        matrices: dict[str, int | Columns] = {}
        constants: dict[str, Any] = reading(lines)
        roles = ("shares", "shares"), ("to_source", "source"), ("to_table", "table")
        for (terms, role), layout in zip(roles, (shares, source, table), strict=True):
            matrices |= {
                terms: layout.terms,
                f"{role}_left": layout.left,
                f"{role}_right": layout.right,
            }
            left = layout.left
            constants[f"{role}_split"] = left.width if isinstance(left, Columns) else left
        matrices |= {"source_scratch": self.source_width, "table_scratch": self.table_width}
        constants |= {"source_lines": self.source_lines, "source_columns": source_columns}
        constants |= {"table_lines": self.table_lines, "table_columns": table_columns}
        sizes = ["table_start", "source_start", "num_shares", "first_self"]
        sizes += ["nodes", "sources", "source_piece", "shared", "types", "table_piece"]
        self.tails, self.heads = (
            Launch(_message_sums, matrices, (), sizes, {**constants, "tail": tail}, **options())
            for tail in (True, False)
        )

    def of_shares(self, shares: Tensor, left: Tensor | None, right: Tensor | None) -> None:
        """The third sum alone: `shares` has a line from each program of an earlier launch."""
        if left is not None or right is not None:
            sizes = self.share_tiles, self.share_tiles, shares.shape[0], *[0] * 7
            self.heads(self.share_tiles, 1, (shares, left, right, *[None] * 8), (), sizes)

    def __call__(self, graph: Tensor, view: View, source: Sum, table: Sum, shares: Sum) -> None:
        """A sum whose terms are None is left out.

        Unless lines are rows, the table's lines for single edges are left for the caller to fill.
        """
        results = table[2] if table[1] is None else table[1]
        sizes, pieces, tail_grid, grid = self._divide(
            view,
            source[0] is not None,
            0 if results is None else results.shape[0],
            None if shares[0] is None else shares[0].shape[0],
        )
        scratches: Tensors = None, None
        if tail_grid[0]:
            scratches = (
                scratch_for(pieces[0], self.source_width, source[0]),
                scratch_for(pieces[1], self.table_width, table[0]),
            )
            split_sums = (source if pieces[0] else NO_SUM) + (table if pieces[1] else NO_SUM)
            tails = NO_SUM + split_sums + scratches
            self.tails(tail_grid[0], 1, tails, (), tail_grid[1:] + sizes, graph, view)
        matrices = shares + source + table + scratches
        self.heads(grid[0], 1, matrices, (), grid[1:] + sizes, graph, view)

    def _divide(
        self, view: View, by_source: bool, table: int, shares: int | None
    ) -> tuple[tuple[int, ...], ...]:
        """The sizes, each sum's pieces, and for both launches: programs, and two roles' starts."""
        per_row = view.lines == PER_ROW
        stored = view.num_rows if per_row else view.num_edges
        longest = min(view.max_out_degree, view.num_types) if per_row else view.max_out_degree
        nodes = num_nodes(view) if by_source else 0
        source_piece, source_pieces = split(stored, longest * by_source, STRETCH)
        shared, types = (table, view.num_types) if per_row else (min(table, 1), 0)
        members = stored * per_row + view.num_self if table else 0
        table_piece, table_pieces = split(members, members, STRETCH)

        def grid(first: int, table_items: int, source_items: int) -> tuple[int, int, int]:
            start = first + cdiv(table_items, self.table_lines) * self.table_tiles
            return start + cdiv(source_items, self.source_lines) * self.source_tiles, first, start

        sizes = (
            shares or 0,
            stored,
            nodes,
            view.num_sources,
            source_piece,
            shared,
            types,
            table_piece,
        )
        heads = grid(0 if shares is None else self.share_tiles, shared, nodes)
        return sizes, (source_pieces, table_pieces), grid(0, table_pieces, source_pieces), heads


def sum_of(terms: Tensor | None, left: Tensor | None, right: Tensor | None = None) -> Sum:
    return NO_SUM if left is None and right is None else (terms, left, right)


def own_lines(view: View, table: Tensor) -> tuple[int, bool]:
    """How many lines of an edge table serve a single edge, and whether any other is left."""
    if view.lines == PER_ROW:
        return 0, True
    size = table.shape[0]
    return (size, False) if size == view.num_edges + view.num_self else (size - 1, True)


@plan
def share_sums(left: int, right: int, dtype: torch.dtype) -> MessageSums:
    """For `of_shares` alone."""
    return MessageSums(
        PER_ROW, dtype, shares=Layout(Columns(left + right, left + right), left, right)
    )

"""What messages pass back to their sources and to an edge table, and programs to a parameter.

The sums are one launch, in which a program's place in the grid gives its role. Each of the three
may have two results, which take the left and the right columns of its terms. The last two may also
have a *second* sum, with terms of its own and one result.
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

# A tile of the third sum, and its lines: the first has many shares, the second many columns.
_SHARE_TILE, _TALL, _SHORT = map(tl.constexpr, (2048, 128, 32))
_TERMS = 0, 6, 9, 11, 3  # where each role's terms stand among the matrices
_SHALLOW, _DEEP = tl.constexpr(SHALLOW), tl.constexpr(DEEP)

Sum = tuple[Tensor | None, Tensor | None, Tensor | None]  # the terms, and the two results
NO_SUM: Sum = (None, None, None)
Second = tuple[Tensor | None, Tensor | None]  # the terms, and the result
NO_SECOND: Second = (None, None)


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
    item = (program // tiles).to(tl.int64) * LINES + tl.arange(0, LINES)[None, :, None]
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
def _by_table_line(
    op: tl.tuple, program: tl.tensor, terms: Matrix, scratch: Matrix, outs: tl.tuple
) -> None:
    """The self edges go to the last line. Unless lines are rows, that line is the only segment."""
    graph = op.graph
    item, column = _place(program, terms, op.table_lines, op.table_columns)
    sizes = op.shared, op.types, graph.num_self, op.table_piece
    if op.per_row:
        span = find_span(graph.type_ptr, item, *sizes, scratch, op.tail)
        rows, stored = graph.rows_by_type, tl.load(graph.type_ptr + op.types)
        total = sum_span(terms, span, column, rows, None, stored, op.first_self, _DEEP)
    else:
        span = find_span(None, item, *sizes, scratch, op.tail)
        total = sum_span(terms, span, column, None, None, op.types, op.first_self, _DEEP)
    total = merge_sum(scratch, span, column, True, total, op.tail)
    if not op.tail:
        line = item if op.per_row else item + graph.num_edges
        _store_both(outs[0], outs[1], op.table_split, line, column, span.live, total)


@triton.jit
def _of_shares(
    program: tl.tensor, shares: Matrix, count: tl.tensor, LINES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's columns, and their sums."""
    size: tl.constexpr = _SHARE_TILE // LINES
    column = program.to(tl.int32) * size + tl.arange(0, size)[None, :]
    terms = zeros((LINES, size), shares)
    for first in range(0, count, LINES):
        line = first + tl.arange(0, LINES)[:, None]
        terms += load(shares, line, column, line < count)
    return column, tl.sum(terms, 0, keep_dims=True)


@triton.jit
def _message_sums(op: tl.tuple) -> None:
    """`by_source[u] = sum over the messages from u`, and so for each shared line of a table.

    The longest programs come first.
    """
    program = tl.program_id(0)
    if program < op.table_start:
        if op.shares is not None:
            column, total = _of_shares(program, op.shares, op.num_shares, _TALL)
            _store_both(op.shares_left, op.shares_right, op.shares_split, 0, column, True, total)
    elif program < op.second_table_start:
        if op.to_table is not None:
            at = (program - op.table_start).to(tl.int32)
            _by_table_line(op, at, op.to_table, op.table_scratch, (op.table_left, op.table_right))
    elif program < op.second_shares_start:
        if op.to_second_table is not None:
            at = (program - op.second_table_start).to(tl.int32)
            _by_table_line(op, at, op.to_second_table, op.second_scratch, (op.second_table, None))
    elif program < op.source_start:
        if op.second_shares is not None:
            at = program - op.second_shares_start
            column, total = _of_shares(at, op.second_shares, op.num_second_shares, _SHORT)
            store(op.second_sum, 0, column, True, total)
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
        second_table: int = 1,
        second_shares: int = 1,
    ) -> None:
        self.widths = source.terms.width, table.terms.width, second_table  # of the scratches
        self.second_shares = second_shares
        self.source_lines, source_columns = sum_tile(self.widths[0], SHALLOW, dtype)
        self.table_lines, table_columns = sum_tile(self.widths[1], DEEP, dtype)
        self.tiles = (  # in the order of the roles
            cdiv(shares.terms.width, _SHARE_TILE.value // _TALL.value),
            cdiv(self.widths[1], table_columns),
            cdiv(second_table, table_columns),
            cdiv(second_shares, _SHARE_TILE.value // _SHORT.value),
            cdiv(self.widths[0], source_columns),
        )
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
        matrices |= dict.fromkeys(("to_second_table", "second_table"), second_table)
        matrices |= dict.fromkeys(("second_shares", "second_sum"), second_shares)
        scratches = "source_scratch", "table_scratch", "second_scratch"
        matrices |= dict(zip(scratches, self.widths, strict=True))
        constants |= {"source_lines": self.source_lines, "source_columns": source_columns}
        constants |= {"table_lines": self.table_lines, "table_columns": table_columns}
        sizes = ["table_start", "second_table_start", "second_shares_start", "source_start"]
        sizes += ["num_shares", "num_second_shares", "first_self"]
        sizes += ["nodes", "sources", "source_piece", "shared", "types", "table_piece"]
        self.tails, self.heads = (
            Launch(_message_sums, matrices, (), sizes, {**constants, "tail": tail}, **options())
            for tail in (True, False)
        )

    def of_shares(self, shares: Tensor, left: Tensor | None, right: Tensor | None) -> None:
        """The third sum alone: `shares` has a line from each program of an earlier launch."""
        if left is not None or right is not None:
            sizes = *[self.tiles[0]] * 4, shares.shape[0], *[0] * 8
            self.heads(self.tiles[0], 1, (shares, left, right, *[None] * 13), (), sizes)

    def __call__(
        self,
        graph: Tensor,
        view: View,
        source: Sum,
        table: Sum,
        shares: Sum,
        second_table: Second = NO_SECOND,
        second_shares: Second = NO_SECOND,
    ) -> None:
        """A sum whose terms are None is left out. The two tables have as many lines.

        Unless lines are rows, a table's lines for single edges are left for the caller to fill.
        """
        per_row, tables = view.lines == PER_ROW, (table[0] is not None, second_table[0] is not None)
        stored = view.num_rows if per_row else view.num_edges
        longest = min(view.max_out_degree, view.num_types) if per_row else view.max_out_degree
        nodes = 0 if source[0] is None else num_nodes(view)
        source_piece, source_pieces = split(stored, 0 if source[0] is None else longest, STRETCH)
        size = next((out.shape[0] for out in (*table[1:], second_table[1]) if out is not None), 0)
        shared, types = (size, view.num_types) if per_row else (min(size, 1), 0)
        members = stored * per_row + view.num_self if size else 0
        table_piece, table_pieces = split(members, members, STRETCH)
        counts = (
            0 if shares[0] is None else shares[0].shape[0],
            0 if second_shares[0] is None else second_shares[0].shape[0] // self.second_shares,
        )
        sizes = *counts, stored, nodes, view.num_sources, source_piece, shared, types, table_piece

        def run(launch: Launch, matrices: Tensors, table_items: int, source_items: int) -> None:
            by_table = cdiv(table_items, self.table_lines)
            programs = 1, by_table, by_table, 1, cdiv(source_items, self.source_lines)
            ends = [0]
            for terms, count, tiles in zip(_TERMS, programs, self.tiles, strict=True):
                ends.append(ends[-1] if matrices[terms] is None else ends[-1] + count * tiles)
            launch(ends[-1], 1, matrices, (), (*ends[1:-1], *sizes), graph, view)

        pieces = source_pieces, *(table_pieces if given else 0 for given in tables)
        terms = source[0], table[0], second_table[0]
        scratches = tuple(map(scratch_for, pieces, self.widths, terms))
        if source_pieces or table_pieces:
            tails: Tensors = (source if pieces[0] else NO_SUM) + (table if pieces[1] else NO_SUM)
            tails += second_table if pieces[2] else NO_SECOND
            run(self.tails, NO_SUM + tails + NO_SECOND + scratches, table_pieces, source_pieces)
        matrices = shares + source + table + second_table + second_shares + scratches
        run(self.heads, matrices, shared, nodes)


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

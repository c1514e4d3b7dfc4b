"""How a kernel finds an edge's source, message and table line. `layout.View` has the rules."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..layout import PER_EDGE, PER_ROW, Arrays, View
from .segments import Span
from .tiles import constant, lookup

# For do_not_specialize: the integers that `sizes_of` gives.
SIZES = ["num_edges", "num_rows", "num_self", "self_offset", "last_table"]


class Incoming(NamedTuple):
    """The edges into each target."""

    ptr: Any
    edge_of_slot: Any
    source_of_slot: Any
    row_of_slot: Any
    type_of_row: Any
    per_row: tl.constexpr
    per_edge: tl.constexpr
    drop_loops: tl.constexpr


class Sizes(NamedTuple):
    num_edges: Any
    num_rows: Any
    num_self: Any
    self_offset: Any
    last_table: Any


class Edge(NamedTuple):
    id: tl.tensor
    source: tl.tensor
    line: tl.tensor  # of the key and the value
    table: tl.tensor
    exists: tl.tensor
    live: tl.tensor  # and is no dropped loop


def incoming(arrays: Arrays, view: View) -> Incoming:
    return Incoming(
        arrays.target_ptr,
        arrays.edge_of_slot,
        arrays.source_of_slot,
        arrays.row_of_slot,
        arrays.type_of_row,
        constant(view.lines == PER_ROW),
        constant(view.lines == PER_EDGE),
        constant(bool(view.drop_loops)),
    )


def sizes_of(view: View, table_size: int) -> Sizes:
    return Sizes(view.num_edges, view.num_rows, view.num_self, view.self_offset, table_size - 1)


@triton.jit
def count_incoming(span: Span, sizes: Sizes, TAIL: tl.constexpr) -> tl.tensor:
    """A target's self edge follows the stored edges of its head."""
    count = span.length
    if not TAIL:
        count += (span.live & (span.segment < sizes.num_self)).to(tl.int32)
    return count


@triton.jit
def incoming_edge(
    graph: Incoming, sizes: Sizes, span: Span, count: tl.tensor, step: tl.tensor
) -> Edge:
    """The edge that each target of a tile has at `step`."""
    stored, slot, target = step < span.length, span.start + step, span.segment
    edge = tl.where(stored, lookup(graph.edge_of_slot, slot, stored), target + sizes.num_edges)
    source = lookup(graph.source_of_slot, slot, stored)
    exists = step < count
    live = exists
    if graph.drop_loops:
        live &= ~(stored & (source == target))
    source = tl.where(stored, source, target + sizes.self_offset)
    if graph.per_row:
        line = tl.where(stored, lookup(graph.row_of_slot, slot, stored), target + sizes.num_rows)
        table = tl.where(stored, lookup(graph.type_of_row, line, stored), sizes.last_table)
    else:
        line = edge if graph.per_edge else source
        table = tl.minimum(edge, sizes.last_table)
    return Edge(edge, source, line, table, exists, live)

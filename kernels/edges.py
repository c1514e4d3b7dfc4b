"""How a kernel finds an edge's source, message and table line. `layout.View` has the rules."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..core.layout import PER_EDGE, PER_ROW
from .segments import Span
from .tiles import lookup


class Edge(NamedTuple):
    id: tl.tensor
    source: tl.tensor
    line: tl.tensor  # of the key and the value
    table: tl.tensor
    exists: tl.tensor
    live: tl.tensor  # and is no dropped loop


def reading(lines: int, drop_loops: int = 0) -> dict[str, Any]:
    """The constants that the functions below take from `op`, beside the size `last_table`."""
    return {"per_row": lines == PER_ROW, "per_edge": lines == PER_EDGE, "drop_loops": drop_loops}


@triton.jit
def count_incoming(op: tl.tuple, span: Span) -> tl.tensor:
    """A target's self edge follows the stored edges of its head."""
    count = span.length
    if not op.tail:
        count += (span.live & (span.segment < op.graph.num_self)).to(tl.int32)
    return count


@triton.jit
def incoming_edge(op: tl.tuple, span: Span, count: tl.tensor, step: tl.tensor) -> Edge:
    """The edge that each target of a tile has at `step`."""
    graph = op.graph
    stored, slot, target = step < span.length, span.start + step, span.segment
    edge = tl.where(stored, lookup(graph.edge_of_slot, slot, stored), target + graph.num_edges)
    source = lookup(graph.source_of_slot, slot, stored)
    exists = step < count
    live = exists
    if op.drop_loops:
        live &= ~(stored & (source == target))
    source = tl.where(stored, source, target + graph.self_offset)
    if op.per_row:
        line = tl.where(stored, lookup(graph.row_of_slot, slot, stored), target + graph.num_rows)
        table = tl.where(stored, lookup(graph.type_of_row, line, stored), op.last_table)
    else:
        line = edge if op.per_edge else source
        table = tl.minimum(edge, op.last_table)
    return Edge(edge, source, line, table, exists, live)

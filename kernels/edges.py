"""How a kernel finds an edge's source, message and table line. `layout.View` has the rules."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..core.layout import PER_EDGE, PER_ROW


class Edge(NamedTuple):
    """The compiler drops the loads of the fields that a kernel does not read."""

    slot: tl.tensor  # for a self edge, its id
    id: tl.tensor
    source: tl.tensor
    line: tl.tensor  # of the key and the value
    table: tl.tensor


def reading(lines: int, drop_loops: int = 0) -> dict[str, Any]:
    """The constants that the functions below take from `op`, beside the size `last_table`."""
    return {"per_row": lines == PER_ROW, "per_edge": lines == PER_EDGE, "drop_loops": drop_loops}


@triton.jit
def stored_edge(op: tl.tuple, slot: tl.tensor, exists: tl.tensor) -> Edge:
    graph = op.graph
    edge = tl.load(graph.edge_of_slot + slot, exists, 0)
    source = tl.load(graph.source_of_slot + slot, exists, 0)
    if op.per_row:
        line = tl.load(graph.row_of_slot + slot, exists, 0)
        table = tl.load(graph.type_of_row + line, exists, 0)
    else:
        line, table = edge if op.per_edge else source, edge
    return Edge(slot, edge, source, line, table)


@triton.jit
def first_edge(op: tl.tuple, target: tl.tensor, own: tl.tensor, stored: Edge) -> Edge:
    """The target's self edge where it has its `own`, else `stored`."""
    graph, last = op.graph, tl.cast(op.last_table, tl.int32)
    edge, source = target + graph.num_edges, target + graph.self_offset
    if op.per_row:
        line, table = target + graph.num_rows, last
    else:
        line, table = edge if op.per_edge else source, tl.minimum(edge, last)
    return Edge(
        tl.where(own, edge, stored.slot),
        tl.where(own, edge, stored.id),
        tl.where(own, source, stored.source),
        tl.where(own, line, stored.line),
        tl.where(own, table, stored.table),
    )

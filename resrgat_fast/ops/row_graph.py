"""A typed graph seen with its rows as the sources, so that attention can read a value for each.

Edges by row are sorted as edges by source are, so nothing is sorted again.
"""

import torch
from torch import Tensor

from ..core.layout import Arrays, View, starts
from ..core.private import needs_standard_ops
from ..reference.typed_product import row_graph as unsorted_row_graph
from ..reference.typed_product import row_view
from .op import is_symbolic

# The new buffer up to `slot_by_source`, as runs of the typed graph's parts, each from one name up
# to another. The result has no rows, so what stands in their parts is never read.
_RUNS = (
    ("source", "edge_type"),
    ("target_ptr", "source_of_slot"),
    ("row_of_slot", "source_ptr"),
    ("row_of_slot", "source_ptr"),
    ("row_ptr", "source_of_row"),
)


def _build(graph: Tensor, view: View) -> Tensor:
    at, edges = dict(zip(Arrays._fields, starts(view), strict=False)), view.num_edges
    parts = [graph[at[first] : at[end]] for first, end in _RUNS]
    unread = at["source_of_row"] - at["row_ptr"] + 8  # pointers for each source, and two more
    buffer = torch.cat([*parts, graph[at["slot_by_source"] : at["row_ptr"] + unread]])
    slots = graph[at["edge_of_slot"] : at["edge_of_slot"] + edges]
    return buffer.scatter_(0, slots, parts[2])  # each edge's row is its source


@torch.library.custom_op("resrgat_fast::row_graph", mutates_args=())
def _build_op(graph: Tensor, view: list[int]) -> Tensor:
    return _build(graph, View(*view))


@_build_op.register_fake
def _(graph: Tensor, view: list[int]) -> Tensor:
    return graph.new_empty(starts(row_view(View(*view)))[-1])


def sorted_row_graph(graph: Tensor, view: View) -> Tensor:
    """Its buffer, as kernels read it under `row_view(view)`."""
    symbolic = isinstance(graph, Tensor) and is_symbolic(graph)
    return _build_op(graph, list(view)) if symbolic else _build(graph, view)


def row_graph(graph: Tensor, view: View) -> Tensor:
    return (unsorted_row_graph if needs_standard_ops() else sorted_row_graph)(graph, view)

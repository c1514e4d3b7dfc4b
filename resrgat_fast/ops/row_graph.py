"""A typed graph seen with its rows as the sources, so that attention can read a value for each."""

import torch
from torch import Tensor

from ..core.layout import Arrays, View, part, starts
from ..core.private import needs_standard_ops
from ..reference.edges import ROWS, TARGETS, of_each_edge
from ..reference.typed_product import row_view
from .op import is_symbolic

# The part of the typed graph that each part is. Edges by row are sorted as edges by source are, so
# nothing is sorted again. The result has no types and no rows.
_RENAMED = {"source_of_slot": "row_of_slot", "source_ptr": "row_ptr"}
_READ = Arrays._fields.index("row_ptr")


def _row_buffer(graph: Tensor, view: View) -> Tensor:
    own, new = dict(zip(Arrays._fields, starts(view), strict=False)), starts(row_view(view))
    firsts = [own[_RENAMED.get(name, name)] for name in Arrays._fields[:_READ]]
    parts = [graph[first : first + new[at + 1] - new[at]] for at, first in enumerate(firsts)]
    buffer = torch.cat([*parts, graph.new_zeros(new[-1] - new[_READ])])
    edges, rows = part(graph, view, "edge_of_slot"), part(graph, view, "row_of_slot")
    buffer.scatter_(0, edges, rows)  # the source of each edge
    return buffer


@torch.library.custom_op("resrgat_fast::row_graph", mutates_args=())
def _row_buffer_op(graph: Tensor, view: list[int]) -> Tensor:
    return _row_buffer(graph, View(*view))


@_row_buffer_op.register_fake
def _(graph: Tensor, view: list[int]) -> Tensor:
    return graph.new_empty(starts(row_view(View(*view)))[-1])


def row_graph(graph: Tensor, view: View) -> Tensor:
    """Its buffer, whose view is `row_view(view)`."""
    if graph.ndim == 2 or needs_standard_ops():
        ends = [of_each_edge(kind, graph, view).long() for kind in (ROWS, TARGETS, TARGETS)]
        return torch.stack(ends)
    return _row_buffer_op(graph, list(view)) if is_symbolic(graph) else _row_buffer(graph, view)

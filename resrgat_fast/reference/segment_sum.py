"""Moves lines along a graph's edges, and sums those that meet."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape, View, num_nodes
from ..core.tape import fixed
from .edges import EDGES, ROWS, SOURCES, TARGETS, TYPES, of_each_edge, sum_by

# What the lines of `src` and of the result stand for. `way ^ 1` is the way back.
ENDS = (
    *((SOURCES, TARGETS), (TARGETS, SOURCES)),
    *((SOURCES, EDGES), (EDGES, SOURCES)),
    *((TARGETS, EDGES), (EDGES, TARGETS)),
    *((TYPES, EDGES), (EDGES, TYPES)),
    *((ROWS, EDGES), (EDGES, ROWS)),
)
(
    SOURCES_TO_TARGETS,
    TARGETS_TO_SOURCES,
    SOURCES_TO_EDGES,
    EDGES_TO_SOURCES,
    TARGETS_TO_EDGES,
    EDGES_TO_TARGETS,
    TYPES_TO_EDGES,
    EDGES_TO_TYPES,
    ROWS_TO_EDGES,
    EDGES_TO_ROWS,
) = range(len(ENDS))


def count(kind: int, view: View) -> int:
    """The lines that a tensor of this kind has, or for types, has at least."""
    if kind == SOURCES:
        return num_nodes(view)
    if kind == TYPES:
        return view.num_types + (1 if view.num_self else 0)
    stored = view.num_edges if kind == EDGES else view.num_rows
    return view.num_targets if kind == TARGETS else stored + view.num_self


def first_self_line(kind: int, view: View) -> int:
    """Self edge `v` has the line `v` places after this one. Of types, they all have the last."""
    if kind in (SOURCES, TARGETS):
        return view.self_offset if kind == SOURCES else 0
    return view.num_edges if kind == EDGES else view.num_rows


class SegmentSum(NamedTuple):
    src: Tensor
    graph: Ids
    view: View
    way: int

    def shapes(self) -> tuple[Shape, ...]:
        origin, _ = ENDS[fixed(self.way)]
        lines = count(origin, self.view)
        return ((max(lines, self.src.shape[0]) if origin == TYPES else lines, self.src.shape[-1]),)


def _lines(kind: int, graph: Tensor, view: View, size: int) -> Tensor:
    selves = torch.arange(view.num_self, device=graph.device)
    selves = selves * 0 + (size - 1) if kind == TYPES else selves + first_self_line(kind, view)
    return torch.cat([of_each_edge(kind, graph, view), selves])


def segment_sum(inputs: SegmentSum) -> tuple[Tensor, ...]:
    """`out[destination(e)] += src[origin(e)]` for each edge `e`, the view's self edges included."""
    out, graph, view, way = inputs
    origin, destination = ENDS[way]
    if origin != EDGES:
        out = out.index_select(0, _lines(origin, graph, view, out.size(0)))
    if destination != EDGES:
        size = count(destination, view)
        out = sum_by(out, _lines(destination, graph, view, size), size)
    return (out,)

"""Moves values along edges."""

from torch import Tensor

from ..signatures import EDGES, ROWS, SOURCES, TARGETS, Route
from .edges import stored_edges, stored_rows, sum_by


def index_of(kind: int, inputs: Route) -> Tensor:
    """The source, target, row or type of each edge."""
    if kind == ROWS:
        return stored_rows(inputs.graph, inputs.view)
    return stored_edges(inputs.graph, inputs.view)[{SOURCES: 0, TARGETS: 1}.get(kind, 2)]


def route(inputs: Route) -> tuple[Tensor, ...]:
    """`out[destination(e)] += src[origin(e)]` for each stored edge `e`."""
    out = inputs.src
    if inputs.origin != EDGES:
        out = out.index_select(0, index_of(inputs.origin, inputs))
    if inputs.destination != EDGES:
        out = sum_by(out, index_of(inputs.destination, inputs), inputs.size)
    return (out,)

"""Gathers and sums along edges, deterministic in both directions."""

from types import ModuleType

import torch.nn.functional as F
from torch import Tensor

from ..graph import Graph
from ..layout import Groups, unpack
from ..reference import route as reference
from ..signatures import EDGES, ROWS, SOURCES, TARGETS, TYPES, Gradients, Route
from .primitive import Outputs, Primitive


def _forward(by: ModuleType, inputs: Route) -> Outputs:
    src, graph, view, origin, destination, size = inputs
    if destination == EDGES:
        return (src.index_select(0, reference.index_of(origin, inputs)),)
    arrays = unpack(graph, view)
    if destination == TARGETS:
        members = arrays.source_of_slot if origin == SOURCES else arrays.edge_of_slot
        groups = Groups(arrays.target_ptr, members, view.max_in_degree)
    else:
        members = arrays.target_by_source
        if origin == EDGES:
            members = arrays.edge_of_slot.index_select(0, arrays.slot_by_source)
        ptr = arrays.source_ptr if destination == SOURCES else arrays.row_ptr
        groups = Groups(ptr, members, view.max_out_degree)
    out = by.segment_sum(src, groups)
    if destination == TYPES:
        out = by.segment_sum(out, Groups(arrays.type_ptr, arrays.rows_by_type, view.num_rows))
    return (out if len(out) == size else F.pad(out, (0, 0, 0, size - len(out))),)


def _backward(by: ModuleType, inputs: Route, grads: Outputs, needs: set[str]) -> Gradients:
    src, graph, view, origin, destination, _ = inputs
    return {"src": _forward(by, Route(grads[0], graph, view, destination, origin, len(src)))[0]}


_route = Primitive(
    Route,
    reference.route,
    lambda inputs: (inputs.src.new_empty(inputs.size, inputs.src.size(1)),),
    forward=_forward,
    backward=_backward,
)


def route(src: Tensor, graph: Graph, origin: int, destination: int) -> Tensor:
    """`out[destination(e)] += src[origin(e)]` for each edge `e`.

    One end is `EDGES`, or the two are `SOURCES` and `TARGETS`.
    """
    view = graph.view
    sizes = {
        EDGES: view.num_edges,
        SOURCES: view.num_sources,
        TARGETS: view.num_targets,
        ROWS: view.num_rows,
        TYPES: view.num_types,
    }
    inputs = Route(src, graph.buffer, view, origin, destination, sizes[destination])
    return _route(inputs)[0]

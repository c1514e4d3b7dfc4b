"""Gathers and sums along edges, deterministic in both directions."""

import torch
from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients, Groups, View, part
from ..core.precision import sum_into
from ..core.tape import fixed
from ..reference.edges import EDGES, SOURCES, TARGETS, TYPES, of_each_edge
from ..reference.segment_sum import ENDS, SegmentSum, count, first_self_line
from ..reference.segment_sum import segment_sum as reference
from .op import Op, Tensors


def _groups(graph: Tensor, view: View, origin: int, destination: int) -> Groups:
    """The lines of `origin` that go to each target, source or row."""
    if destination == TARGETS:
        members = part(graph, view, "source_of_slot" if origin == SOURCES else "edge_of_slot")
        return Groups(part(graph, view, "target_ptr"), members, view.max_in_degree)
    if origin == TARGETS:
        members = part(graph, view, "target_by_source")
    else:
        slots = part(graph, view, "slot_by_source")
        members = part(graph, view, "edge_of_slot").index_select(0, slots)
    ptr = part(graph, view, "source_ptr" if destination == SOURCES else "row_ptr")
    return Groups(ptr, members, view.max_out_degree)


def _fill(by: Launchers, inputs: SegmentSum, out: Tensor) -> None:
    src, graph, view, way = inputs
    origin, destination = ENDS[fixed(way)]
    if destination == EDGES:
        stored = out[: view.num_edges] if view.num_self else out
        torch.index_select(src, 0, of_each_edge(origin, graph, view), out=stored)
    elif destination != TYPES:
        by.segment_sum.forward(src, _groups(graph, view, origin, destination), out)
    else:
        rows = src.new_empty(view.num_rows, src.shape[1])
        by.segment_sum.forward(src, _groups(graph, view, origin, destination), rows)
        types = part(graph, view, "type_ptr"), part(graph, view, "rows_by_type"), view.num_rows
        by.segment_sum.forward(rows, Groups(*types), out)
    if not view.num_self:
        return
    terms, sums = _of_self_edges(src, origin, view), _of_self_edges(out, destination, view)
    if destination == TYPES:
        sum_into(sums, terms)
    else:
        sums.copy_(terms) if destination == EDGES else sums.add_(terms)


def _of_self_edges(lines: Tensor, kind: int, view: View) -> Tensor:
    if kind == TYPES:
        return lines[-1]
    first = first_self_line(kind, view)
    return lines[first : first + view.num_self]


def forward(by: Launchers, inputs: SegmentSum) -> Tensors:
    out = inputs.src.new_empty(count(ENDS[fixed(inputs.way)][1], inputs.view), inputs.src.shape[1])
    _fill(by, inputs, out)
    return (out,)


def backward(
    by: Launchers, inputs: SegmentSum, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    assert into["src"] is not None
    _fill(by, SegmentSum(grads[0], inputs.graph, inputs.view, fixed(inputs.way) ^ 1), into["src"])


segment_sum = Op("segment_sum", SegmentSum, reference, forward, backward)

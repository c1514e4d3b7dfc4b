"""Explicit lists of edges and messages, which the kernels never form.

Where only standard ops may run, a graph is not sorted at all: its buffer is `[3, E]` sources,
targets and types, and every edge is a row of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_ROW, PER_SOURCE, View, part

# What an edge has one of.
EDGES, SOURCES, TARGETS, TYPES, ROWS = range(5)


class Lines(NamedTuple):
    source: Tensor
    table: Tensor  # the line of an edge table


class EdgeList(NamedTuple):
    """The caller's edges in the caller's order, then the self edges."""

    source: Tensor
    target: Tensor
    line: Tensor  # of the key and the value


def of_each_edge(kind: int, graph: Tensor, view: View) -> Tensor:
    """The source, target, type or row of each stored edge, as int32 or int64."""
    if graph.ndim == 2:
        if kind == ROWS:
            return torch.arange(view.num_edges, device=graph.device)
        return graph[kind - SOURCES]
    if kind == ROWS:
        rows, edges = part(graph, view, "row_of_slot"), part(graph, view, "edge_of_slot")
        return torch.empty_like(rows).scatter(0, edges.long(), rows)
    if kind == TYPES and not view.typed:
        return graph.new_zeros(view.num_edges)
    return part(graph, view, ("source", "target", "edge_type")[kind - SOURCES])


def message_lines(graph: Tensor, view: View, table_size: int) -> Lines:
    """What each message is made from. For `PER_SOURCE` it lists the edges."""
    selves = torch.arange(view.num_self, device=graph.device)
    if view.lines != PER_ROW:
        source = of_each_edge(SOURCES, graph, view)
        table = torch.arange(view.num_edges + view.num_self, device=graph.device)
        table = table.clamp(max=table_size - 1)
    else:
        if graph.ndim == 2:
            source, _, table = graph.unbind()
        else:
            source, table = part(graph, view, "source_of_row"), part(graph, view, "type_of_row")
        table = torch.cat([table, selves * 0 + (table_size - 1)])
    return Lines(torch.cat([source, selves + view.self_offset]), table)


def edge_list(graph: Tensor, view: View) -> EdgeList:
    selves = torch.arange(view.num_self, device=graph.device)
    source = torch.cat([of_each_edge(SOURCES, graph, view), selves + view.self_offset])
    target = torch.cat([of_each_edge(TARGETS, graph, view), selves])
    if view.lines == PER_ROW:
        line = torch.cat([of_each_edge(ROWS, graph, view), selves + view.num_rows])
    elif view.lines == PER_SOURCE:
        line = source
    else:
        line = torch.arange(view.num_edges + view.num_self, device=graph.device)
    return EdgeList(source, target, line)


def sum_by(src: Tensor, index: Tensor, size: int) -> Tensor:
    """`out[i]` is the sum of the lines of `src` whose index is `i`."""
    # scatter_add, not index_add: ONNX exports the latter as if indices never repeated.
    index = index.long().view([-1] + [1] * (src.dim() - 1)).expand_as(src)
    return src.new_zeros((size, *src.shape[1:])).scatter_add(0, index, src)

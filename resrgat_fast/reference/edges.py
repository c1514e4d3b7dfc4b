"""Explicit lists of edges and messages, which the kernels never form.

Where only standard ops may run, a graph is not sorted at all: its buffer is `[3, E]` sources,
targets and types, and every edge is a row of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import PER_ROW, PER_SOURCE, View, row_of_edge, unpack


class Lines(NamedTuple):
    source: Tensor
    table: Tensor  # the line of an edge table


class EdgeList(NamedTuple):
    """The caller's edges in the caller's order, then the self edges."""

    source: Tensor
    target: Tensor
    line: Tensor  # of the key and the value


def stored_edges(graph: Tensor, view: View) -> tuple[Tensor, ...]:
    """Source, target and type of each edge."""
    if graph.dim() == 2:
        return graph.unbind()
    source, target, edge_type = unpack(graph, view)[:3]
    return source.long(), target.long(), (edge_type if view.typed else source * 0).long()


def stored_rows(graph: Tensor, view: View) -> Tensor:
    """The row of each edge."""
    if graph.dim() == 2:
        return torch.arange(view.num_edges, device=graph.device)
    return row_of_edge(unpack(graph, view)).long()


def message_lines(graph: Tensor, view: View, table_size: int) -> Lines:
    """What each message is made from. For `PER_SOURCE` it lists the edges."""
    selves = torch.arange(view.num_self, device=graph.device)
    source, _, table = stored_edges(graph, view)
    if view.lines == PER_ROW:
        if graph.dim() == 1:
            arrays = unpack(graph, view)
            source, table = arrays.source_of_row.long(), arrays.type_of_row.long()
        table = torch.cat([table, selves * 0 + (table_size - 1)])
    else:
        table = torch.arange(view.num_edges + view.num_self, device=graph.device)
        table = table.clamp(max=table_size - 1)
    return Lines(torch.cat([source, selves + view.self_offset]), table)


def edge_list(graph: Tensor, view: View) -> EdgeList:
    selves = torch.arange(view.num_self, device=graph.device)
    source, target, _ = stored_edges(graph, view)
    source, target = torch.cat([source, selves + view.self_offset]), torch.cat([target, selves])
    if view.lines == PER_ROW:
        line = torch.cat([stored_rows(graph, view), selves + view.num_rows])
    elif view.lines == PER_SOURCE:
        line = source
    else:
        line = torch.arange(view.num_edges + view.num_self, device=graph.device)
    return EdgeList(source, target, line)


def sum_by(src: Tensor, index: Tensor, size: int) -> Tensor:
    """`out[i]` is the sum of the lines of `src` whose index is `i`."""
    # scatter_add, not index_add: ONNX exports the latter as if indices never repeated.
    index = index.view([-1] + [1] * (src.dim() - 1)).expand_as(src)
    return src.new_zeros((size, *src.shape[1:])).scatter_add(0, index, src)

"""The nodes that have an edge. In one relation of a large graph they are few."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...backends import is_free_to_choose
from ...core.layout import unpack
from ...graph import Graph
from ...ops.op import is_symbolic

_FEWEST_ELEMENTS = 2**17  # below that, finding the nodes costs more than mapping them all


class Linked(NamedTuple):
    """The same edges in the same order, between renumbered nodes."""

    graph: Graph
    sources: Tensor  # the nodes' own ids
    targets: Tensor
    num_targets: int  # of the whole graph

    def gather(self, source: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor | None]:
        lines = source.index_select(0, self.sources)
        return lines, None if target is None else target.index_select(0, self.targets)

    def spread(self, out: Tensor) -> Tensor:
        """To all targets, with 0 for those that have no edge."""
        return out.new_zeros(self.num_targets, out.shape[1]).index_copy_(0, self.targets, out)


def find_linked(graph: Graph, width: int) -> Linked | None:
    """None unless that halves the nodes. On a GPU it would wait for the device."""
    if not (graph.buffer.is_cpu and is_free_to_choose()) or is_symbolic(graph.buffer):
        return None
    sources, targets, edges = graph.view[:3]
    if edges > sources + targets or (sources + targets) * width < _FEWEST_ELEMENTS:
        return None
    arrays = unpack(graph.buffer, graph.view)
    ids = [ptr.diff().nonzero().squeeze(1) for ptr in (arrays.source_ptr, arrays.target_ptr)]
    sizes = len(ids[0]), len(ids[1])
    if 2 * sum(sizes) > sources + targets:
        return None
    ends = _renumbered(arrays.source, ids[0], sources), _renumbered(arrays.target, ids[1], targets)
    return Linked(Graph(torch.stack(ends), None, sizes), ids[0], ids[1], targets)


def _renumbered(ends: Tensor, ids: Tensor, nodes: int) -> Tensor:
    return (
        ids.new_zeros(nodes)
        .scatter_(0, ids, torch.arange(len(ids), device="cpu"))
        .index_select(0, ends)
    )

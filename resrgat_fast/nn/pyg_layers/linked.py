"""The nodes that have an edge. In one relation of a large graph they are few."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...backends import is_free_to_choose
from ...graph import Graph
from ...ops.op import is_symbolic

_FEWEST_ELEMENTS = 2**16  # below that, finding the nodes costs more than mapping them all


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
    most = min(edges, sources) + min(edges, targets)
    if 2 * most > sources + targets or (sources + targets - most) * width < _FEWEST_ELEMENTS:
        return None
    (source_ids, source), (target_ids, target) = (
        ends.unique(return_inverse=True) for ends in graph.edge_index
    )
    sizes = len(source_ids), len(target_ids)
    between = Graph(torch.stack([source, target]), None, sizes)
    return Linked(between, source_ids, target_ids, targets)

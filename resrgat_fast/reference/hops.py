"""Breadth-first search from every node, with PyTorch ops that can be exported."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import View
from ..core.private import is_compiling
from .edges import SOURCES, TARGETS, TYPES, of_each_edge, sum_by

_BLOCK_EDGES = 2**21  # followed at once; bounds the working memory


class Hops(NamedTuple):
    """Which nodes (*origins*) lie less than K edges upstream of which (*receivers*).

    Line 0 of the last three lists each receiver's origins, and line -1 each origin's receivers. A
    symmetric graph may have one line for both, and there is none if pairs are not kept. Each list
    starts with the node itself, and its distances never fall. If counts are not kept, they are
    those of no node: `[0, R, K]`.
    """

    counts: Tensor  # int32 [N, R, K]: the edges of each type that reach a node at each hop
    ptr: Tensor  # int32 [lines, N + 1] into the next two
    node: Tensor  # int32 [lines, pairs]
    distance: Tensor  # uint8 [lines, pairs]; the origin's incoming edges arrive at hop distance + 1


def owners(distance: Tensor) -> Tensor:
    """The node to whose list each pair belongs."""
    return (distance == 0).long().cumsum(0) - 1


def without_pairs(counts: Tensor) -> Hops:
    ptr, node = counts.new_empty(0, counts.size(0) + 1), counts.new_empty(0, 0)
    return Hops(counts, ptr, node, counts.new_empty(0, 0, dtype=torch.uint8))


def longest_list(hops: Hops) -> int:
    return int(hops.ptr.diff().max()) if hops.node.numel() else 0


def within(hops: Hops, max_hops: int) -> Hops:
    """What the same search finds if it stops earlier."""
    counts = hops.counts[:, :, :max_hops].contiguous()
    if not hops.node.numel():
        return hops._replace(counts=counts)
    # With a mask, PyTorch would first list the places that it selects, at 16 bytes each.
    ptr, node, distance = (part.cpu().numpy() for part in hops[1:])
    near, new_ptr = distance < max_hops, np.zeros_like(ptr)
    for line, starts in enumerate(ptr):
        new_ptr[line, 1:] = np.add.reduceat(near[line], starts[:-1], dtype=np.int32).cumsum()
    lists = new_ptr, node[near].reshape(len(ptr), -1), distance[near].reshape(len(ptr), -1)
    return Hops(counts, *(torch.from_numpy(part).to(counts.device) for part in lists))


def are_equivalent(found: Hops, right: Hops) -> bool:
    """Searches differ in the order of equally distant nodes, and in their number of lines."""
    if [t.dtype for t in found] != [t.dtype for t in right]:
        return False
    if all(map(torch.equal, found, right)):
        return True
    lines = {len(tensor) for tensor in found[1:]}
    if lines not in ({1}, {2}) or not len(right.ptr) or not found.counts.equal(right.counts):
        return False

    def in_order(hops: Hops, line: int) -> tuple[Tensor, ...]:
        node, distance = hops.node[line].long(), hops.distance[line]
        run = F.pad((distance.diff() != 0) | (distance[1:] == 0), (1, 0))[: len(node)].cumsum(0)
        return hops.ptr[line], distance, (run * 2**32 + node).sort().values

    return found.node.shape == found.distance.shape and all(
        all(map(torch.equal, in_order(found, line), in_order(right, line))) for line in (0, -1)
    )


class _Search:
    """A pair is the integer `(receiver * N + origin) * K + distance`."""

    def __init__(self, graph: Tensor, view: View, max_hops: int, counts: bool) -> None:
        self.nodes, self.types, self.max_hops = view.num_targets, view.num_types, max_hops
        self.counts = counts
        source, target, edge_type = (
            of_each_edge(kind, graph, view).long() for kind in (SOURCES, TARGETS, TYPES)
        )
        order = target.sort().indices
        self.source, self.edge_type = source[order], edge_type[order]
        self.degree = sum_by(torch.ones_like(target), target, self.nodes)
        self.end = self.degree.cumsum(0)

    def _incoming(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """For each edge into one of `nodes`: that node's position, and the edge's."""
        degree = self.degree[nodes]
        ends = degree.cumsum(0)
        position = torch.arange(degree.sum() + 1, device=nodes.device)  # type: ignore[call-overload]
        steps = torch.zeros_like(position).scatter_add(0, ends, torch.ones_like(ends))
        owner = steps.cumsum(0)[:-1]
        return owner, position[:-1] + (self.end[nodes] - ends)[owner]

    def decode(self, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ends = pairs // self.max_hops
        receiver = ends // self.nodes
        return receiver, ends - receiver * self.nodes, pairs % self.max_hops  # ONNX has no % N

    def run(self, first: int, last: int, may_split: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the counts and the pairs of receivers `first..last`, in blocks."""
        receiver = origin = torch.arange(first, last, device=self.end.device)
        pairs, counts = (receiver * self.nodes + origin) * self.max_hops, []
        lines = last - first if self.counts else 0
        for hop in range(1, self.max_hops + 1):
            if may_split and last - first > 1 and self.degree[origin].sum() > _BLOCK_EDGES:
                for half in itertools.pairwise((first, (first + last) // 2, last)):
                    yield from self.run(*half, may_split)
                return
            owner, edge = self._incoming(origin)
            receiver = receiver[owner]
            if self.counts:
                cell = (receiver - first) * self.types + self.edge_type[edge]
                counts.append(sum_by(torch.ones_like(cell), cell, lines * self.types).int())
            else:
                counts.append(pairs.new_zeros(0, dtype=torch.int32))
            if hop < self.max_hops:
                found = (receiver * self.nodes + self.source[edge]) * self.max_hops + hop
                pairs = torch.cat([pairs, found]).sort().values
                ends = pairs // self.max_hops
                pairs = pairs[ends != F.pad(ends, (1, 0), value=-1)[:-1]]  # the shortest stays
                receiver, origin, _ = self.decode(pairs[pairs % self.max_hops == hop])
        yield torch.stack(counts, 1).view(lines, self.types, self.max_hops), pairs

    def lists(self, owner: Tensor, node: Tensor, distance: Tensor) -> tuple[Tensor, ...]:
        order = ((owner * self.max_hops + distance) * self.nodes + node).sort().indices
        ptr = F.pad(sum_by(torch.ones_like(owner), owner, self.nodes).cumsum(0), (1, 0))
        return ptr.int(), node[order].int(), distance[order].to(torch.uint8)


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, counts: bool, max_pairs: int
) -> Hops | None:
    """Returns None, before any is stored, if there are more than `max_pairs` pairs to keep."""
    search, nodes = _Search(graph, view, max_hops, counts), view.num_targets
    readable = not (is_compiling() or torch.jit.is_tracing())
    if readable and pairs and nodes**2 > max_pairs:
        sizes = (len(found) for _, found in search.run(0, nodes, True))
        if any(total > max_pairs for total in itertools.accumulate(sizes)):
            return None
    blocks = [block if pairs else block[:1] for block in search.run(0, nodes, readable)]
    table = torch.cat([block[0] for block in blocks])
    if not pairs:
        return without_pairs(table)
    receiver, origin, distance = search.decode(torch.cat([block[-1] for block in blocks]))
    lines = search.lists(receiver, origin, distance), search.lists(origin, receiver, distance)
    return Hops(table, *(torch.stack(both) for both in zip(*lines, strict=True)))

"""Which edges reach which nodes in how many hops: searched once, and shared by every layer."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .core.arguments import check_indices, check_positive
from .core.private import needs_standard_ops
from .graph import Edges, Graph, HoldsGraph, as_graph
from .ops.hops import TooManyEntries, count_hops, is_readable, search_hops
from .reference.hops import Hops, are_equivalent, longest_list, owners, within
from .stored import State, Stored

MAX_HOPS = 256  # distances are uint8
MAX_ENTRIES = 2**31 - 1  # offsets are int32
DEFAULT_ENTRIES = 2**28
FEW_TYPES = 32  # whose counts take no more room than a node's features


def check_limits(max_hops: int, max_entries: int = DEFAULT_ENTRIES) -> None:
    limits = (("max_hops", max_hops, MAX_HOPS), ("max_entries", max_entries, MAX_ENTRIES))
    for name, value, limit in limits:
        check_positive(**{name: value})
        if value is None or value > limit:
            raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value}")


def _reverse(graph: Graph, edge_index: Edges, edge_type: Tensor | None) -> Graph:
    """The caller's own tensors, where there are any, save a copy out of the graph."""
    if not isinstance(edge_index, Tensor):
        edge_index, edge_type = graph.edge_index, graph.edge_type
    flipped = check_indices("edge_index", edge_index, None).flip(0)
    return Graph(flipped, edge_type, graph.num_targets, num_relations=graph.view.num_types or 1)


def _search(
    graph: Graph, max_hops: int, pairs: bool, counts: bool, max_entries: int
) -> tuple[Hops, int]:
    """Pairs stand in for counts that do not fit, or that have more (node, type) lines than them."""
    buffer, view = graph.buffer, graph.view
    nodes, types = view.num_targets, max(view.num_types, 1)

    def search(pairs: bool, counts: bool, limit: int = max_entries) -> tuple[Hops, int]:
        return search_hops(buffer, view, max_hops, pairs, counts, limit)

    if not counts or needs_standard_ops():
        return search(pairs, counts)
    lines = nodes * types
    if not is_readable(buffer):  # shapes must decide, and there are at most nodes ** 2 pairs
        if types > FEW_TYPES and (types > nodes or lines * max_hops > max_entries):
            return search(True, False)
        return search(pairs, True)
    fit = lines * max_hops <= max_entries
    if fit and (types <= FEW_TYPES or not nodes):
        return search(pairs, True)
    try:
        hops, longest = search(True, False, lines - 1 if fit and not pairs else max_entries)
    except TooManyEntries:
        if pairs:
            raise
        return search(False, True)
    if fit and hops.node.size(1) >= lines:
        hops = hops._replace(counts=count_hops(buffer, view, hops, max_entries))
    return hops, longest


class HopIndex(HoldsGraph, Stored):
    """An immutable record of the edges that reach each node within `max_hops`.

    An edge reaches its target at hop 1, and a node `d` edges downstream of it at hop `d + 1`. The
    index goes wherever `edge_index` goes. It is searched on the CPU; using it needs no host
    synchronisation.

    Args:
        edge_index, edge_type, num_nodes, num_relations: as for `Graph`, or a `Graph` and None.
        max_hops: from 1 to 256.
        pairs: False if the index is only for `khop_propagate_types`, which can do with the counts.
            With many types, the pairs are kept in their place if they are fewer.
        counts: False keeps the pairs alone, which is all that `khop_propagate` reads.
        max_entries: the most node pairs, and the most counts, to store. Past it, a `ValueError`
            is raised before the memory is taken.
    """

    def __init__(
        self,
        edge_index: Edges,
        edge_type: Tensor | None,
        num_nodes: int,
        max_hops: int,
        *,
        pairs: bool = True,
        counts: bool = True,
        max_entries: int = DEFAULT_ENTRIES,
        num_relations: int | None = None,
    ) -> None:
        check_limits(max_hops, max_entries)
        max_hops, max_entries = int(max_hops), int(max_entries)
        if not (pairs or counts):
            raise ValueError("pairs and counts are both False, so the index would hold nothing")
        if isinstance(num_nodes, (tuple, list)):
            raise ValueError(
                f"num_nodes must be one count: hops need one node set, got {num_nodes}"
            )
        if isinstance(edge_index, (Graph, HoldsGraph)):
            sizes, device = (num_nodes, num_nodes), edge_index.device  # type: ignore[union-attr]
            graph = as_graph(edge_index, edge_type, sizes, device, num_relations)
        else:
            graph = Graph(edge_index, edge_type, num_nodes, num_relations=num_relations)
        self.graph = graph
        self.hops, self.longest = _search(graph, max_hops, bool(pairs), bool(counts), max_entries)
        # Its rows are the distinct (target, type) pairs, whose edges travel together.
        self.reversed = _reverse(graph, edge_index, edge_type) if self.hops.ptr.size(0) else None

    @property
    def counts(self) -> Tensor:
        """int32 `[N, R, max_hops]`: how many edges of each type reach each node at each hop.

        An index that keeps only pairs makes them anew each time.
        """
        if self.has_counts:
            return self.hops.counts
        return count_hops(self.graph.buffer, self.graph.view, self.hops, MAX_ENTRIES)

    @property
    def max_hops(self) -> int:
        return self.hops.counts.size(2)

    @property
    def num_nodes(self) -> int:
        return self.graph.num_targets

    @property
    def num_pairs(self) -> int:
        """The ordered pairs of nodes that are stored, each node with itself included."""
        return self.hops.node.size(1)

    @property
    def has_pairs(self) -> bool:
        return self.reversed is not None

    @property
    def has_counts(self) -> bool:
        return not self.has_pairs or self.hops.counts.size(0) != 0

    @property
    def device(self) -> torch.device:
        return self.graph.device

    def require_pairs(self, user: str) -> Graph:
        """Returns the reversed graph, which only an index with pairs has."""
        if self.reversed is None:
            raise ValueError(
                f"{user} needs node pairs, but the HopIndex was built with pairs=False"
            )
        return self.reversed

    def distances(self) -> tuple[Tensor, Tensor]:
        """`[2, num_pairs]` nodes `(from, to)`, and the length of the shortest path between them."""
        self.require_pairs("distances()")
        distance = self.hops.distance[0].long()
        return torch.stack([self.hops.node[0].long(), owners(distance)]), distance

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "HopIndex":
        """The same index on `device`, with nothing searched again."""
        return self._map(lambda part: part.to(device=device, non_blocking=non_blocking))

    def cpu(self) -> "HopIndex":
        return self.to("cpu")

    def cuda(
        self, device: torch.device | int | None = None, non_blocking: bool = False
    ) -> "HopIndex":
        return self.to("cuda" if device is None else device, non_blocking)

    def pin_memory(self) -> "HopIndex":
        return self._map(lambda part: part.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> "HopIndex":
        index = HopIndex.__new__(HopIndex)
        index.graph, index.longest = change(self.graph), self.longest
        index.hops = Hops(*map(change, self.hops))
        index.reversed = None if self.reversed is None else change(self.reversed)
        return index

    def _state(self) -> State:
        return {**self.__dict__, "hops": list(self.hops)}

    def _restore(self, state: State) -> None:
        self.graph, self.reversed = state["graph"], state["reversed"]
        self.hops, self.longest = Hops(*state["hops"]), state["longest"]

    def _contents(self) -> tuple[list[int], list[Tensor]]:
        """Each graph verifies its own buffer."""
        reverse = () if self.reversed is None else self.reversed.view
        return [self.longest, *self.graph.view, *reverse], list(self.hops)

    def _is_as_rebuilt(self) -> bool:
        graph = self.graph.cpu()
        limit = max(self.hops.counts.numel(), self.num_nodes * self.max_hops, self.num_pairs)
        found = Hops(*(part.cpu() for part in self.hops))
        options = self.max_hops, self.has_pairs, True, limit  # format 1 always has counts
        hops, longest = search_hops(graph.buffer, graph.view, *options)
        return self.longest in (longest, self.num_nodes) and are_equivalent(found, hops)

    def __repr__(self) -> str:
        return (
            f"HopIndex(num_nodes={self.num_nodes}, num_edges={self.graph.num_edges}, "
            f"max_hops={self.max_hops}, num_pairs={self.num_pairs}, device='{self.device}')"
        )


def narrowed(index: HopIndex, max_hops: int, pairs: bool) -> HopIndex | None:
    """What a search of fewer hops gives, with no search; None if it may keep other parts.

    `index` was built with `pairs=pairs, counts=not pairs`.
    """
    types = index.graph.view.num_types
    if not pairs and index.has_pairs != (types > FEW_TYPES):
        return None
    if not pairs and index.num_pairs >= index.num_nodes * types:
        return None
    index = copy.copy(index)
    with torch.inference_mode(False):
        index.hops = within(index.hops, max_hops)
    index.longest = longest_list(index.hops)
    return index

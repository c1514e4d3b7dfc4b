"""Which edges reach which nodes in how many hops: searched once, and shared by every layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .core.arguments import check_indices, check_positive
from .graph import Edges, Graph, HoldsGraph, as_graph
from .ops.hops import search_hops
from .reference.hops import Hops, are_equivalent, owners
from .stored import State, Stored

MAX_HOPS = 256  # distances are uint8
MAX_ENTRIES = 2**31 - 1  # offsets are int32
DEFAULT_ENTRIES = 2**28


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


class HopIndex(HoldsGraph, Stored):
    """An immutable record of the edges that reach each node within `max_hops`.

    An edge reaches its target at hop 1, and a node `d` edges downstream of it at hop `d + 1`. The
    index goes wherever `edge_index` goes. It is searched on the CPU; using it needs no host
    synchronisation.

    Args:
        edge_index, edge_type, num_nodes, num_relations: as for `Graph`, or a `Graph` and None.
        max_hops: from 1 to 256.
        pairs: False keeps `counts` alone, which is all that `khop_propagate_types` needs.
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
        max_entries: int = DEFAULT_ENTRIES,
        num_relations: int | None = None,
    ) -> None:
        check_limits(max_hops, max_entries)
        max_hops, max_entries = int(max_hops), int(max_entries)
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
        # Its rows are the distinct (target, type) pairs, whose edges travel together.
        self.reversed = _reverse(graph, edge_index, edge_type) if pairs else None
        self.hops, self.longest = search_hops(
            graph.buffer, graph.view, max_hops, bool(pairs), max_entries
        )

    @property
    def counts(self) -> Tensor:
        """int32 `[N, R, max_hops]`: how many edges of each type reach each node at each hop."""
        return self.hops.counts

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
        limit = max(self.counts.numel(), self.num_nodes * self.max_hops, self.num_pairs)
        found = Hops(*(part.cpu() for part in self.hops))
        hops, longest = search_hops(graph.buffer, graph.view, self.max_hops, self.has_pairs, limit)
        return self.longest in (longest, self.num_nodes) and are_equivalent(found, hops)

    def __repr__(self) -> str:
        return (
            f"HopIndex(num_nodes={self.num_nodes}, num_edges={self.graph.num_edges}, "
            f"max_hops={self.max_hops}, num_pairs={self.num_pairs}, device='{self.device}')"
        )

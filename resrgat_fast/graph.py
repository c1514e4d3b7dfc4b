"""A graph that is checked and sorted once, and serves every layer."""

from typing import Any

import torch
from torch import Tensor

from .core.arguments import check_count, check_device, check_indices, check_range
from .core.layout import MAX_ITEMS, MAX_TYPES, View
from .core.private import is_exporting
from .ops.prepare import is_as_rebuilt, prepare
from .reference.edges import SOURCES, TARGETS, TYPES, of_each_edge
from .stored import State, Stored


class Graph(Stored):
    """An immutable copy of some edges, in the orders that the kernels read.

    It goes wherever `edge_index` goes. Building it takes linear time on the CPU, and one host
    synchronisation on a GPU; using it takes none.

    Args:
        edge_index: `[2, E]` sources and targets, of any integer type.
        edge_type: `[E]` relations, or None.
        num_nodes: a count, or `(sources, targets)` for a bipartite graph.
        num_relations: a bound on `edge_type`. Needed only inside `torch.compile`.
    """

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None,
        num_nodes: int | tuple[int, int],
        *,
        num_relations: int | None = None,
    ) -> None:
        pair = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(pair) != 2:
            raise ValueError(f"num_nodes must be a count or (sources, targets), got {num_nodes}")
        sizes = check_count("num_nodes", pair[0]), check_count("num_nodes", pair[1])
        self._prepare(edge_index, edge_type, sizes, num_relations, rows=True, reuse=False)

    def _prepare(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None,
        num_nodes: tuple[int, int],
        num_relations: int | None,
        rows: bool,
        reuse: bool,
    ) -> None:
        edge_index = check_indices("edge_index", edge_index, (2, "E"))
        if edge_type is not None:
            edge_type = check_indices("edge_type", edge_type, edge_index.shape[1:])
            check_device("edge_type", edge_type, edge_index.device)
        sources, targets = num_nodes
        if not is_exporting() and edge_index.shape[1] + sources + targets > MAX_ITEMS:
            raise ValueError(
                f"num_nodes {max(num_nodes)} and the {edge_index.size(1)} edges of edge_index "
                f"exceed the limit of {MAX_ITEMS} sources, targets and edges together"
            )
        if num_relations is not None and not 0 < num_relations <= MAX_TYPES:
            raise ValueError(f"num_relations must be in [1, {MAX_TYPES}], got {num_relations}")
        limits = sources, targets, num_relations
        self.buffer, self.view = prepare(edge_index, edge_type, *limits, rows, reuse)

    @property
    def num_sources(self) -> int:
        return self.view.num_sources

    @property
    def num_targets(self) -> int:
        return self.view.num_targets

    @property
    def num_edges(self) -> int:
        return self.view.num_edges

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges, in the caller's order."""
        return torch.stack(
            [of_each_edge(end, self.buffer, self.view) for end in (SOURCES, TARGETS)]
        ).long()

    @property
    def edge_type(self) -> Tensor | None:
        """A copy of the edge types, in the caller's order."""
        return of_each_edge(TYPES, self.buffer, self.view).long() if self.view.typed else None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The same graph on `device`, with nothing sorted again."""
        return self._with(self.buffer.to(device=device, non_blocking=non_blocking))

    def cpu(self) -> "Graph":
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None, non_blocking: bool = False) -> "Graph":
        return self.to("cuda" if device is None else device, non_blocking)

    def pin_memory(self) -> "Graph":
        return self._with(self.buffer.pin_memory())

    def _with(self, buffer: Tensor) -> "Graph":
        graph = Graph.__new__(Graph)
        graph.buffer, graph.view = buffer, self.view
        return graph

    def _state(self) -> State:
        return {"buffer": self.buffer, "sizes": list(self.view[:8])}

    def _restore(self, state: State) -> None:
        self.buffer, self.view = state["buffer"], View(*state["sizes"])

    def _contents(self) -> tuple[list[int], list[Tensor]]:
        return list(self.view), [self.buffer]

    def _is_as_rebuilt(self) -> bool:
        return is_as_rebuilt(self.buffer.cpu(), self.view)

    def __repr__(self) -> str:
        return (
            f"Graph(num_sources={self.num_sources}, num_targets={self.num_targets}, "
            f"num_edges={self.num_edges}, typed={bool(self.view.typed)}, device='{self.device}')"
        )


class HoldsGraph:
    """Base of structures that go wherever their `graph` goes."""

    graph: Graph


Edges = Tensor | Graph | HoldsGraph


def _only_for(graph: Graph, sizes: Any) -> Graph:
    """A trace drops checks and keeps a graph as a constant. At other sizes, this `view` fails."""
    fits = (sizes[0] == graph.num_sources) & (sizes[1] == graph.num_targets)
    return graph._with(graph.buffer.view(*graph.buffer.shape[:-1], graph.buffer.size(-1) * fits))


def as_graph(
    edges: Edges,
    edge_type: Tensor | None,
    num_nodes: tuple[int, int],
    device: torch.device,
    num_relations: int | None = None,
    rows: bool = False,
) -> Graph:
    """Prepares raw edges, or checks that a prepared graph fits the call.

    With `num_relations` the edges must have types below it. Without, no `edge_type` may be passed.
    Rows are found only for typed edges, or with `rows`.
    """
    if isinstance(edges, HoldsGraph):
        edges = edges.graph
    if edge_type is not None:
        if num_relations is None or isinstance(edges, Graph):
            check_indices("edge_type", edge_type, None)  # it may be features
        if isinstance(edges, Graph):
            raise ValueError("edge_type was passed beside a prepared graph, which holds its own")
        if num_relations is None:
            raise ValueError("edge_type was passed, but the layer was built without num_relations")
    if isinstance(edges, Graph):
        graph = edges
        if graph.view.num_sources != num_nodes[0] or graph.view.num_targets != num_nodes[1]:
            raise ValueError(
                f"the Graph has {graph.num_sources} sources and {graph.num_targets} targets, but "
                f"the features (x) have {num_nodes[0]} and {num_nodes[1]} rows"
            )
        if type(num_nodes[0]) is Tensor and type(graph.view.num_sources) is int:
            graph = _only_for(graph, num_nodes)
    else:
        graph, rows = Graph.__new__(Graph), rows or edge_type is not None
        graph._prepare(edges, edge_type, num_nodes, num_relations, rows, reuse=True)
    check_device("edge_index", graph.buffer, device)
    if num_relations is not None:
        if not graph.view.typed:
            raise ValueError(f"edge_type is missing, but num_relations is {num_relations}")
        check_range("edge_type", "type", 0, graph.view.num_types - 1, num_relations)
    return graph

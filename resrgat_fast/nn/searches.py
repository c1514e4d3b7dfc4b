"""The searches of the last graph that `ADMPEConv` got, which its layers and later steps share.

What a layer gets depends on the graph and on its request alone, never on what was kept. So results
do not depend on history, and a checkpointed layer finds the same shapes when it runs again.
"""

import copy
import weakref
from typing import Any

import torch
from torch import nn

from ..backends import backend_of
from ..graph import Edges, Graph
from ..hop_index import DEFAULT_ENTRIES, MAX_ENTRIES, HopIndex, narrowed
from ..ops.hops import TooManyEntries, is_readable


def _why_too_large(graph: Graph, hops: int, pairs: bool) -> str:
    """In the terms of the layer's caller, who has no `max_entries` to raise."""
    nodes, types = graph.num_targets, max(graph.view.num_types, 1)
    problem = f"the reach needs {hops} hops, which join more than {DEFAULT_ENTRIES} pairs of nodes"
    ways = ["pass fewer nodes in x"]
    if not pairs:
        problem += f", and {types} edge types need as many as {nodes * types * hops} counts"
        if most_types := DEFAULT_ENTRIES // (nodes * hops):
            ways.append(f"merge the types in edge_type, to num_relations={most_types} or fewer")
    if hops > 1:
        ways.append(f"build the layer with max_hops below {hops}")
    ways.append(f"pass as edge_index a HopIndex(..., max_entries={MAX_ENTRIES})")
    return f"{problem}: {', or '.join(reversed(ways))}"


def _search(graph: Graph, max_hops: int, pairs: bool) -> HopIndex:
    options: Any = {"pairs": pairs, "counts": not pairs, "max_entries": DEFAULT_ENTRIES}
    try:
        return HopIndex(graph, None, graph.num_targets, max_hops, **options)
    except TooManyEntries:
        raise ValueError(_why_too_large(graph, max_hops, pairs)) from None


def _use(graph: Graph) -> tuple[Any, ...]:
    """All but the ids that another call must share."""
    stream = torch.cuda.current_stream(graph.device) if graph.buffer.is_cuda else None
    return graph.view, graph.device, stream, backend_of(graph.buffer)


class _Searches:
    """They go when the caller's `edges` go."""

    def __init__(self, edges: Edges, graph: Graph) -> None:
        self.edges = weakref.ref(edges, _forget)
        self.graph, self.use = copy.copy(graph), _use(graph)  # `graph` may be `edges`
        self.deepest: dict[bool, HopIndex] = {}  # by whether pairs were asked for
        self.of_layer: weakref.WeakKeyDictionary[nn.Module, tuple[bool, HopIndex]]
        self.of_layer = weakref.WeakKeyDictionary()

    def are_of(self, edges: Edges, graph: Graph) -> bool:
        """`graph` has the tensor's present ids, so an edit shows in it."""
        if self.edges() is not edges or self.use != _use(graph):
            return False
        return self.graph.buffer is graph.buffer or self.graph.buffer.equal(graph.buffer)

    def find(self, max_hops: int, pairs: bool) -> HopIndex:
        for kind, index in [*self.deepest.items(), *self.of_layer.values()]:
            if kind == pairs and index.max_hops == max_hops:
                return index
        deepest = self.deepest.get(pairs)
        if deepest is not None and deepest.max_hops > max_hops:
            return narrowed(deepest, max_hops, pairs) or _search(self.graph, max_hops, pairs)
        self.deepest[pairs] = index = _search(self.graph, max_hops, pairs)
        return index


_last: _Searches | None = None


def forget_searches() -> None:
    global _last
    _last = None


def _forget(edges: "weakref.ref[Edges]") -> None:
    if (last := _last) is not None and last.edges is edges:
        forget_searches()


def index_for(layer: nn.Module, edges: Edges, graph: Graph, max_hops: int, pairs: bool) -> HopIndex:
    """An index of `graph`, which was prepared from `edges`. Without `pairs` it serves types."""
    global _last
    if not is_readable(graph.buffer):
        return _search(graph, max_hops, pairs)
    if (searches := _last) is None or not searches.are_of(edges, graph):
        _last = searches = _Searches(edges, graph)
    index = searches.find(max_hops, pairs)
    searches.of_layer[layer] = pairs, index
    return index

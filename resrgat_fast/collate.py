"""Prepares each batch's graph in the DataLoader's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData

from .core.layout import MAX_TYPES
from .graph import Graph
from .hop_index import DEFAULT_ENTRIES, HopIndex, check_limits

Loader = TypeVar("Loader", bound=DataLoader)


def edge_types(store: Any) -> Tensor | None:
    """`edge_type`; or else `edge_attr` if it is one integer for each edge, as in PyG's ZINC."""
    if (types := store.get("edge_type")) is not None:
        return types
    attr = store.get("edge_attr")
    if not isinstance(attr, Tensor) or attr.ndim != 1 or attr.is_floating_point():
        return None
    return attr.long()


def _check_kind(graph: Any) -> None:
    if not isinstance(graph, (Data, HeteroData)):
        raise TypeError(f"Collate takes PyG Data or HeteroData, got {type(graph).__name__}")


@dataclass(frozen=True)
class Collate:
    """A `collate_fn` for `torch.utils.data.DataLoader`: a PyG `Batch` with `batch.graph`.

    `batch.graph` is a `Graph`, or with `max_hops` a `HopIndex` (which see for `pairs` and
    `max_entries`). `HeteroData` gets one for each relation, in `batch.graph_dict`.
    `batch.to(device)` moves them.

    Args:
        edge_type: the attribute that holds the types; of a matrix, its first column. True takes
            `edge_type`, or else an `edge_attr` of one integer for each edge. False takes none.
    """

    max_hops: int | None = None
    pairs: bool = True
    max_entries: int = field(default=DEFAULT_ENTRIES, kw_only=True)
    edge_type: str | bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.max_hops is not None:
            check_limits(self.max_hops, self.max_entries)

    def __call__(self, graphs: Sequence[Data | HeteroData]) -> Batch:
        for graph in graphs:
            _check_kind(graph)
        # PyG would offset or list a prepared graph, so it is built after collation.
        return self.prepare(Batch.from_data_list(graphs))

    def attach(self, loader: Loader) -> Loader:
        """Returns the loader, such as PyG's own, which now prepares the batches that it makes."""
        loader.collate_fn = _Attached(loader.collate_fn, self)
        return loader

    def prepare(self, batch: Any) -> Any:
        """Adds the graphs to a finished batch. It is a `transform` for PyG's sampling loaders."""
        _check_kind(batch)
        if isinstance(batch, Data):
            batch.graph = self._graph(batch, batch.num_nodes)
            return batch
        for (source, _, target), store in batch.edge_items():
            sizes = batch[source].num_nodes, batch[target].num_nodes
            store.graph = self._graph(store, sizes[0] if source == target else sizes)
        return batch

    def _graph(self, store: Any, nodes: Any) -> Graph | HopIndex:
        edges = store.get("edge_index"), self._types(store), nodes
        if self.max_hops is None or isinstance(nodes, tuple):  # no path leads on from a target
            return Graph(*edges)
        return HopIndex(*edges, self.max_hops, pairs=self.pairs, max_entries=self.max_entries)

    def _types(self, store: Any) -> Tensor | None:
        if not self.edge_type:
            return None
        if self.edge_type is True:
            types = edge_types(store)
            guessed = "edge_type" not in store and types is not None and types.numel()
            if guessed and not 0 <= types.min() <= types.max() < MAX_TYPES:  # type: ignore[union-attr]
                raise ValueError(
                    f"edge_attr has integers outside [0, {MAX_TYPES}), which cannot be edge types: "
                    "use Collate(edge_type=False)"
                )
            return types
        types = store.get(self.edge_type)
        if not isinstance(types, Tensor) or types.is_floating_point():
            found = types.dtype if isinstance(types, Tensor) else type(types).__name__
            raise ValueError(f"edge_type={self.edge_type!r} must name integers, got {found}")
        return types[:, 0] if types.ndim == 2 else types


@dataclass(frozen=True)
class _Attached:
    """A class, so that workers that are spawned can unpickle it."""

    join: Callable[[Any], Any]
    collate: Collate

    def __call__(self, items: Any) -> Any:
        batch = self.join(items)
        if not isinstance(batch, (Data, HeteroData)):
            raise TypeError(
                f"attach needs a loader that collates one graph, got {type(batch).__name__}; give "
                "a sampling loader transform=Collate().prepare"
            )
        return self.collate.prepare(batch)

"""Prepares each batch's graph in the DataLoader's workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_geometric.data import Batch, Data

from .graph import Graph
from .hop_index import DEFAULT_ENTRIES, HopIndex, check_limits


@dataclass(frozen=True)
class Collate:
    """A `collate_fn` for `torch.utils.data.DataLoader`: a PyG `Batch` with `batch.graph`.

    `batch.graph` is built from `edge_index` and any `edge_type`. It is a `Graph`, or with
    `max_hops` a `HopIndex` (which see for the other arguments). `batch.to(device)` moves it.
    """

    max_hops: int | None = None
    pairs: bool = True
    max_entries: int = field(default=DEFAULT_ENTRIES, kw_only=True)

    def __post_init__(self) -> None:
        if self.max_hops is not None:
            check_limits(self.max_hops, self.max_entries)

    def __call__(self, graphs: Sequence[Data]) -> Batch:
        for graph in graphs:
            if not isinstance(graph, Data):
                raise TypeError(f"Collate takes PyG Data objects, got {type(graph).__name__}")
        # PyG would offset or list a prepared graph, so it is built after collation.
        batch = Batch.from_data_list(graphs)
        edges = (batch.edge_index, getattr(batch, "edge_type", None), batch.num_nodes)
        if self.max_hops is None:
            batch.graph = Graph(*edges)
        else:
            batch.graph = HopIndex(
                *edges, self.max_hops, pairs=self.pairs, max_entries=self.max_entries
            )
        return batch

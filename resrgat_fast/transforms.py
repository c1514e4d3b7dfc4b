"""Transforms of PyG graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .core.arguments import check_positive
from .graph import Graph
from .hop_index import DEFAULT_ENTRIES, MAX_HOPS, HopIndex, check_limits


class AddDistanceEdges(BaseTransform):
    """Adds an edge `u -> v` wherever the shortest directed path has 2 to `max_hops` edges.

    This is section 4.5 of the ResRGAT paper. A new edge has the type
    `num_relations + distance - 2`, so a layer needs `num_relations + max_hops - 1` relations. New
    edges follow the old, by distance, source and target. Their other edge attributes are zeros.

    Args:
        num_relations: the types that the input has. Without `edge_type`, its edges get type 0.
        max_entries: as for `HopIndex`.
        edge_attrs: further attributes to pad. Any other is one of the edges only if it has their
            length and the word `edge` in its name, as `edge_attr` and `edge_weight` do.
    """

    edge_attrs: tuple[str, ...] = ()  # for a transform that release 0.1 pickled

    def __init__(
        self,
        max_hops: int,
        num_relations: int = 1,
        *,
        max_entries: int = DEFAULT_ENTRIES,
        edge_attrs: Sequence[str] = (),
    ) -> None:
        check_limits(max_hops, max_entries)
        check_positive(num_relations=num_relations)
        if max_hops == MAX_HOPS:
            raise ValueError(f"max_hops must be below {MAX_HOPS}, got {max_hops}")
        self.max_hops, self.num_relations, self.max_entries = max_hops, num_relations, max_entries
        self.edge_attrs = (edge_attrs,) if isinstance(edge_attrs, str) else tuple(edge_attrs)

    def _padded(self, data: Data) -> set[str]:
        """PyG goes by length alone, which a graph's targets may happen to share."""
        keys = {key for key in data.edge_attrs() if "edge" in key.split("_")}
        if "edge_label_index" in data:  # the links to predict are a list of their own
            keys -= {"edge_label_index", "edge_label"}
        return (keys | set(self.edge_attrs)) - {"edge_index", "edge_type"}

    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data):
            raise TypeError(f"AddDistanceEdges takes a PyG Data object, got {type(data).__name__}")
        nodes, edge_type = data.num_nodes, getattr(data, "edge_type", None)
        graph = Graph(data.edge_index, edge_type, nodes, num_relations=self.num_relations)
        edge_index, edge_type = graph.edge_index, graph.edge_type
        index = HopIndex(edge_index, None, nodes, self.max_hops + 1, max_entries=self.max_entries)
        pairs, distance = index.distances()
        pairs, distance = pairs[:, distance > 1], distance[distance > 1]
        order = ((distance * nodes + pairs[0]) * nodes + pairs[1]).argsort()

        for key in self._padded(data):
            value = data[key]
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"edge attribute {key} must be a tensor, got {type(value).__name__}"
                )
            shape, dim = list(value.shape), data.__cat_dim__(key, value)
            if not shape or shape[dim] != graph.num_edges:
                raise ValueError(f"{key} has shape {shape}, but there are {graph.num_edges} edges")
            shape[dim] = len(order)
            data[key] = torch.cat([value, value.new_zeros(shape)], dim)
        if edge_type is None:
            edge_type = torch.zeros_like(edge_index[0])
        data.edge_index = torch.cat([edge_index, pairs[:, order]], 1)
        data.edge_type = torch.cat([edge_type, distance[order] + (self.num_relations - 2)])
        return data

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_hops}, num_relations={self.num_relations})"

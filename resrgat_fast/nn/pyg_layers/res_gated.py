"""PyG's `ResGatedGraphConv`."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from ...core.arguments import check_features
from ...core.layout import PER_SOURCE
from ...core.private import child, parameter
from ...functional.segment_sum import segment_sum
from ...graph import Graph
from ...ops.aggregate import sum_messages
from ...reference.aggregate import GatedSum
from ...reference.segment_sum import EDGES_TO_TARGETS, SOURCES_TO_EDGES, TARGETS_TO_EDGES
from ..modules import as_built, read_linear
from ..product import fast_linear
from .base import DropIn, sides
from .paths import Reason

_MAPS = ("lin_key", "lin_query", "lin_value")  # of the target, the source and the source


class ResGatedGraphConv(DropIn, pyg.ResGatedGraphConv, stock=pyg.ResGatedGraphConv):
    """`torch_geometric.nn.ResGatedGraphConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (k: Tensor, q: Tensor, v: Tensor, edge_attr: OptTensor)

    few_edges = (500, 20_000)

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"in_channels": width, "out_channels": width, "edge_dim": edge_dim}

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        act = child(self, "act")
        if act is not torch.sigmoid and as_built(act, (nn.Sigmoid,)) is None:
            return "its act is not a plain sigmoid"
        return super().why_stock(x, edge_index)

    def forward(self, x: Any, edge_index: Any, edge_attr: Tensor | None = None) -> Tensor:
        if self.falls_back(x, edge_index, edge_attr):
            return self.run_stock(x, edge_index, edge_attr)
        (source, target), (graph, edge) = sides(x), self.read_graph(x, edge_index, edge_attr)
        if self.edge_dim is None:
            if edge is not None:
                raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
            key, query, value = map(self.linear, _MAPS, (target, source, source))
            out = _gated(key, query, value, None, None, graph)
        elif edge is None:
            raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
        else:
            check_features("edge_attr", edge, (graph.num_edges, self.edge_dim), source)
            out = self._with_features((target, source, source), edge, graph)
        if self.root_weight:
            out = out + self.linear("lin_skip", target)
        return out if (bias := parameter(self, "bias")) is None else out + bias

    def _with_features(self, nodes: tuple[Tensor, ...], edge: Tensor, graph: Graph) -> Tensor:
        """Each map has a part for nodes and one for edges. The gate's two edge parts add."""
        depth, maps = edge.shape[1], []
        for name, x in zip(_MAPS, nodes, strict=True):
            maps.append(read_linear(child(self, name), self.out_channels, x.shape[1] + depth, True))
            check_features("x", x, None, edge if maps[-1] is None else maps[-1][0])
        if any(weights is None for weights in maps):
            return self._edge_by_edge(nodes, edge, maps, graph)
        lines, of_edges = [], []
        for x, (weight, bias) in zip(nodes, maps, strict=True):  # type: ignore[misc]
            of_nodes, of_edge = weight.split_with_sizes((x.shape[1], depth), 1)
            lines.append(fast_linear(x, of_nodes, bias))
            of_edges.append(of_edge)
        edge_map = torch.cat([of_edges[0] + of_edges[1], of_edges[2]])
        return _gated(lines[0], lines[1], lines[2], edge, edge_map, graph)

    def _edge_by_edge(
        self, nodes: tuple[Tensor, ...], edge: Tensor, maps: list[Any], graph: Graph
    ) -> Tensor:
        """For a module that must be called: it gets the lines that PyG gives it."""
        ways, lines = (TARGETS_TO_EDGES, SOURCES_TO_EDGES, SOURCES_TO_EDGES), []
        for name, x, way, weights in zip(_MAPS, nodes, ways, maps, strict=True):
            joined = torch.cat([segment_sum(x, graph, way), edge], 1)
            lines.append(F.linear(joined, *weights) if weights else self.linear(name, joined))
        return segment_sum((lines[0] + lines[1]).sigmoid() * lines[2], graph, EDGES_TO_TARGETS)


def _gated(
    key: Tensor, query: Tensor, value: Tensor, edge: Any, edge_map: Any, graph: Graph
) -> Tensor:
    view = graph.view.reading(PER_SOURCE)
    return sum_messages(GatedSum(value, query, key, edge, edge_map, graph.buffer, view))

"""PyG's `GATv2Conv`."""

from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from ...core.private import child
from ...ops.segment_attention import gatv2_attention, narrow_gatv2_attention
from ...reference.segment_attention import Gatv2Attention, NarrowGatv2Attention
from .attention import GatDropIn
from .base import sides


class GATv2Conv(GatDropIn, pyg.GATv2Conv, stock=pyg.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.falls_back(x, edge_index, edge_attr, return_attention_weights):
            return self.run_stock(x, edge_index, edge_attr, return_attention_weights)
        graph, edge_attr = self.read_graph(x, edge_index, edge_attr)
        source, target = _, root = sides(x)
        linked = None if return_attention_weights else self.linked(graph, "lin_l", "lin_r")
        if linked is not None:
            graph, (source, target) = linked.graph, linked.gather(source, target)
        key = query = self.by_head("lin_l", source)
        if not (self.share_weights and linked is None and isinstance(x, Tensor)):
            query = self.by_head("lin_r", target)
        view, vector, edge_key, weight = self.view(graph), self.vector("att"), None, None
        if edge_attr is not None:
            if child(self, "lin_edge") is None:
                raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
            edge_key = self.edge_features(edge_attr, graph, view, vector)
            if (weight := self.edge_weight(edge_key)) is None:
                edge_key = self.edges_by_head(edge_key, graph, view)

        seed, dropout = self.draw(key)
        options = self.heads, float(self.negative_slope), dropout, bool(return_attention_weights)
        first: Any = query, key, edge_key, vector
        last: Any = graph.buffer, seed, view, *options
        inputs = (
            Gatv2Attention(*first, *last)
            if weight is None
            else NarrowGatv2Attention(*first, weight, *last)  # type: ignore[call-arg]
        )
        found = (gatv2_attention if weight is None else narrow_gatv2_attention)(inputs)
        return self.finish(found, inputs, graph, root, vector, linked)

"""PyG's `GATConv`."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.layout import View
from ...core.precision import accumulator, cast, without_autocast
from ...core.private import child
from ...graph import Graph
from ...ops.head_logits import head_logits
from ...ops.segment_attention import gat_attention
from ...reference.head_logits import HeadLogits
from ...reference.segment_attention import GatAttention
from ..modules import read_linear
from .attention import GatDropIn


class GATConv(GatDropIn, pyg.GATConv, stock=pyg.GATConv):
    """`torch_geometric.nn.GATConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.falls_back(x, edge_index, edge_attr):
            return self.run_stock(x, edge_index, edge_attr, size, return_attention_weights)
        paired, shared = isinstance(x, (tuple, list)), child(self, "lin") is not None
        source, target = x if paired else (x, x)
        value = self.by_head("lin" if shared else "lin_src", source)
        graph, edge_attr = self.read_graph(x, edge_index, edge_attr, size)
        view, vector, edge_key = self.view(graph), self.vector("att_src"), None
        if edge_attr is not None and child(self, "lin_edge") is not None:
            features = self.edge_features(edge_attr, graph, view, vector)
            edge_key = self._edge_logits(features, graph, view)
        if shared and not paired:
            key, query = head_logits(HeadLogits(value, vector, self.vector("att_dst"), self.heads))
        elif target is None:
            key = self._logits(value, "att_src")
            query = key.new_zeros(view.num_targets, self.heads)
        else:
            key = self._logits(value, "att_src")
            query = self._logits(self.by_head("lin" if shared else "lin_dst", target), "att_dst")

        seed, dropout = self.draw(key)
        options = self.heads, float(self.negative_slope), dropout, bool(return_attention_weights)
        inputs = GatAttention(query, key, value, edge_key, graph.buffer, seed, view, *options)
        return self.finish(gat_attention(inputs), inputs, graph, target, vector)

    def _logits(self, lines: Tensor, vector: str) -> Tensor:
        return head_logits(HeadLogits(lines, self.vector(vector), None, self.heads))[0]

    def _edge_logits(self, features: Tensor, graph: Graph, view: View) -> Tensor:
        """Both maps are linear, so `att_edge` goes into the weight, and no `[E, H C]` is formed."""
        heads, channels, width = self.heads, self.out_channels, features.shape[1]
        weights = read_linear(child(self, "lin_edge"), heads * channels, width, False)
        if weights is None:
            return self._logits(self.edges_by_head(features, graph, view), "att_edge")
        wide = accumulator(features.dtype)
        vectors = cast(self.vector("att_edge"), wide).transpose(0, 1)
        with without_autocast(features.device):
            weight = torch.bmm(vectors, cast(weights[0], wide).reshape(heads, channels, width))
            return F.linear(cast(features, wide), weight.squeeze(1))

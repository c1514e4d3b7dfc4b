"""PyG's `GATConv`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.arguments import check_features
from ...core.layout import View
from ...core.precision import accumulator, cast, without_autocast
from ...core.private import child
from ...graph import Graph
from ...ops.head_logits import head_logits
from ...ops.segment_attention import gat_attention
from ...reference.head_logits import HeadLogits
from ...reference.segment_attention import GatAttention
from ..modules import read_linear
from ..product import fast_linear
from .attention import GatDropIn
from .base import sides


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
        if self.falls_back(x, edge_index, edge_attr, return_attention_weights):
            return self.run_stock(x, edge_index, edge_attr, size, return_attention_weights)
        graph, edge_attr = self.read_graph(x, edge_index, edge_attr, size)
        shared, (source, target) = child(self, "lin") is not None, sides(x)
        maps, root = ("lin", "lin") if shared else ("lin_src", "lin_dst"), target
        linked = None if return_attention_weights else self.linked(graph, *maps)
        if linked is not None:
            graph, (source, target) = linked.graph, linked.gather(source, target)
        value = self.by_head(maps[0], source)
        view, vector, edge_key = self.view(graph), self.vector("att_src"), None
        if edge_attr is not None and child(self, "lin_edge") is not None:
            features = self.edge_features(edge_attr, graph, view, vector)
            edge_key = self._edge_logits(features, graph, view)
        if shared and linked is None and isinstance(x, Tensor):
            key, query = head_logits(HeadLogits(value, vector, self.vector("att_dst"), self.heads))
        elif target is None:
            key = self._logits(value, "att_src")
            query = key.new_zeros(view.num_targets, self.heads)
        else:
            key = self._logits(value, "att_src")
            check_features("x", target, None, vector)
            query = self._target_logits(maps[1], target)

        seed, dropout = self.draw(key)
        options = self.heads, float(self.negative_slope), dropout, bool(return_attention_weights)
        inputs = GatAttention(query, key, value, edge_key, graph.buffer, seed, view, *options)
        return self.finish(gat_attention(inputs), inputs, graph, root, vector, linked)

    def _logits(self, lines: Tensor, vector: str) -> Tensor:
        return head_logits(HeadLogits(lines, self.vector(vector), None, self.heads))[0]

    def _target_logits(self, name: str, target: Tensor) -> Tensor:
        logits = self._folded_logits(name, "att_dst", target)
        return self._logits(self.by_head(name, target), "att_dst") if logits is None else logits

    def _edge_logits(self, features: Tensor, graph: Graph, view: View) -> Tensor:
        if (logits := self._folded_logits("lin_edge", "att_edge", features)) is not None:
            return logits
        return self._logits(self.edges_by_head(features, graph, view), "att_edge")

    def _folded_logits(self, name: str, vector: str, lines: Tensor) -> Tensor | None:
        """Both maps are linear, so the vector goes into the weight, and no `[N, H C]` is formed.

        None if the module `name` must be called.
        """
        heads, channels, width = self.heads, self.out_channels, lines.shape[1]
        weights = read_linear(child(self, name), heads * channels, width, False)
        if weights is None:
            return None
        wide = accumulator(lines.dtype)
        vectors = cast(self.vector(vector), wide).transpose(0, 1)
        with without_autocast(lines.device):
            weight = torch.bmm(vectors, cast(weights[0], wide).reshape(heads, channels, width))
            return fast_linear(cast(lines, wide), weight.squeeze(1))

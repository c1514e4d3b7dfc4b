"""PyG's `TransformerConv`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from ...backends import backend_of
from ...core.arguments import check_features
from ...core.layout import PER_SOURCE
from ...core.precision import autocasting, working_dtype
from ...core.private import child
from ...functional.segment_attention import attend
from ...graph import Graph
from ...ops.transformer import transformer
from ...reference.segment_attention import dot_variant
from ...reference.transformer import Transformer
from .attention import AttentionDropIn
from .base import sides
from .edges import is_adjacency
from .paths import Reason


class TransformerConv(AttentionDropIn, pyg.TransformerConv, stock=pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    def why_stock(self, x: Any, edge_index: Any, edge_attr: Any = None, *_: Any) -> Reason:
        featured = edge_attr is not None or (is_adjacency(edge_index) and edge_index.ndim > 2)
        if featured and child(self, "lin_edge") is None:
            return "it has no edge_dim, so PyG adds edge_attr to the values as it is"
        return super().why_stock(x, edge_index, edge_attr)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.falls_back(x, edge_index, edge_attr):
            return self.run_stock(x, edge_index, edge_attr, return_attention_weights)
        weighs = isinstance(return_attention_weights, bool)
        graph, edge_attr = self.read_graph(x, edge_index, edge_attr)
        linked = None if weighs else self.linked(graph, "lin_query", "lin_key", "lin_value")
        if isinstance(x, Tensor) and linked is None and not weighs:
            out = self._as_one_node(x, graph, edge_attr)
            if out is not None:
                return out
        source, target = _, all_targets = sides(x)
        if linked is not None:
            graph, (source, target) = linked.graph, linked.gather(source, target)
        query, key = self.by_head("lin_query", target), self.by_head("lin_key", source)
        value = self.by_head("lin_value", source)
        table, (seed, dropout) = self._edge_table(edge_attr, graph), self.draw(query)
        view, scale = graph.view.reading(PER_SOURCE), self.out_channels**-0.5
        options = view, self.heads, scale, True, dropout, weighs
        inputs = dot_variant(query, key, value, *table, graph.buffer, seed, *options)
        out, *weights = attend(inputs, graph)
        out = self.join_heads(out)
        out = out if linked is None else linked.spread(out)
        if self.root_weight:
            root = self.linear("lin_skip", all_targets)
            if child(self, "lin_beta") is None:
                out = out + root
            else:
                gate = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
                out = gate * root + (1 - gate) * out
        if not weighs:
            return out
        return out, (edge_index if isinstance(edge_index, Tensor) else graph.edge_index, weights[0])

    def _as_one_node(self, x: Tensor, graph: Graph, edge_attr: Tensor | None) -> Tensor | None:
        """The usual call, with the four maps of `x` as one product; or None if it is not that."""
        backend, width = backend_of(x), self.heads * self.out_channels
        if backend != "triton" and (backend == "reference" or autocasting(x.device)):
            return None
        if not (self.root_weight and self.concat and child(self, "lin_beta") is None):
            return None
        weights, biases, shapes = [], [], ((width, x.shape[1]), (width,))
        for name in ("lin_query", "lin_key", "lin_value", "lin_skip"):
            own = self.own_weights(name)
            if own is None or own[1] is None or (own[0].shape, own[1].shape) != shapes:
                return None
            weights.append(own[0])
            biases.append(own[1])
        check_features("x", x, None, weights[0])
        table, (seed, dropout) = self._edge_table(edge_attr, graph), self.draw(x)
        tensors = x, torch.cat(weights), torch.cat(biases), *table, graph.buffer, seed
        options = graph.view.reading(PER_SOURCE), self.heads, dropout, working_dtype(x, backend)
        return transformer(Transformer(*tensors, *options), backend)[0]

    def _edge_table(self, edge_attr: Any, graph: Graph) -> tuple[Tensor | None, Tensor | None]:
        """Attention's `edge_key` and `edge_weight`."""
        if child(self, "lin_edge") is None:
            return None, None
        if edge_attr is None:
            raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
        check_features("edge_attr", edge_attr, (graph.num_edges, "C"))
        if (weight := self.edge_weight(edge_attr)) is not None:
            return edge_attr, weight
        return self.by_head("lin_edge", edge_attr, "edge_attr"), None

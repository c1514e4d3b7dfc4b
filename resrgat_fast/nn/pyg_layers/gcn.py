"""PyG's `GCNConv`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from ...core.arguments import check_features
from ...core.layout import PER_SOURCE
from ...core.precision import autocasting, cast
from ...core.private import GCN_CACHE, parameter
from ...graph import Graph
from ...ops.aggregate import weighted_sum
from ...reference.aggregate import SYMMETRIC, WeightedSum
from ..product import fast_linear
from .edges import is_adjacency
from .paths import Reason
from .summing import SummingDropIn, why_promoted


class GCNConv(SummingDropIn, pyg.GCNConv, stock=pyg.GCNConv):
    """`torch_geometric.nn.GCNConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    edge_data = ("edge_weight",)

    def stock_is_faster(self, x: Any, edge_index: Any) -> bool:
        if self.normalize and getattr(self, GCN_CACHE) is None and is_adjacency(edge_index):
            return False  # PyG sorts the matrix to normalise it
        return super().stock_is_faster(x, edge_index)

    def sums_learned(self, source: Any) -> bool:
        return super().sums_learned(source) or any(p.requires_grad for p in self.lin.parameters())

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        if not isinstance(x, Tensor):
            return "x is not a dense matrix"
        if (reason := super().why_stock(x, edge_index)) is not None or not others:
            return reason
        if (reason := why_promoted("edge_weight", others[0], x)) and (
            own := self.own_weights("lin")
        ):
            check_features("x", x, None, own[0])  # the fault may be that of x
        return reason

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        cache = getattr(self, GCN_CACHE) if self.normalize else None
        if cache is not None and isinstance(edge_index, (Tensor, Graph)):
            edge_index, edge_weight = cache
        if self.falls_back(x, edge_index, edge_weight):
            return self.run_stock(x, edge_index, edge_weight)
        graph, weight = self.read_graph(x, edge_index, edge_weight)
        if weight is not None:
            check_features("edge_weight", weight, None, x)
            weight = weight.squeeze(1) if weight.ndim == 2 and not self.normalize else weight
            check_features("edge_weight", weight, (graph.num_edges,))
        sparse, normalises = is_adjacency(edge_index), self.normalize and cache is None
        if normalises and self.cached:
            options = x.shape[0], self.improved, self.add_self_loops, self.flow, x.dtype
            cache = gcn_norm(edge_index if sparse else graph.edge_index, edge_weight, *options)
            setattr(self, GCN_CACHE, cache)
            (graph, weight), normalises = self.read_graph(x, *cache), False

        own, bias = self.own_weights("lin"), parameter(self, "bias")
        if own and own[1] is None and x.shape[1] <= own[0].shape[0] and not autocasting(x.device):
            check_features("x", x, ("N", own[0].shape[-1]), own[0])
            return fast_linear(self._sum(x, weight, graph, normalises, sparse), own[0], bias)
        values = self.linear("lin", x)
        if weight is not None or normalises:  # under autocast, PyG's factors widen the messages
            factors = x.dtype if weight is None else weight.dtype
            values = cast(values, torch.promote_types(values.dtype, factors))
        out = self._sum(values, weight, graph, normalises, sparse)
        return out if bias is None else out + bias

    def _sum(
        self, values: Tensor, weight: Tensor | None, graph: Graph, normalises: bool, sparse: bool
    ) -> Tensor:
        """A new loop replaces a node's own, but adds to it in a sparse matrix."""
        if not normalises:
            return self.sum_sources(values, weight, graph)
        loops = (graph.num_targets, 0, int(not sparse)) if self.add_self_loops else ()
        view = graph.view.reading(PER_SOURCE, *loops)
        fill = 2.0 if self.improved and weight is not None else 1.0  # as in PyG
        weight = None if weight is None else weight[:, None]
        return weighted_sum(WeightedSum(values, weight, graph.buffer, view, SYMMETRIC, fill))[0]

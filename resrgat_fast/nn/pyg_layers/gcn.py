"""PyG's `GCNConv`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from ...core.arguments import check_features
from ...core.layout import PER_SOURCE
from ...core.precision import accumulator, autocasting, cast
from ...core.private import GCN_CACHE, parameter
from ...functional.segment_attention import may_differentiate
from ...graph import Graph
from ...ops.aggregate import weighted_sum
from ...reference.aggregate import SYMMETRIC, WeightedSum
from ...reference.edges import SOURCES, TARGETS, of_each_edge
from ..product import fast_linear
from .edges import is_adjacency
from .paths import Reason
from .summing import SummingDropIn, why_promoted


class GCNConv(SummingDropIn, pyg.GCNConv, stock=pyg.GCNConv):
    """`torch_geometric.nn.GCNConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    edge_data = ("edge_weight",)

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"in_channels": width, "out_channels": width}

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

        def spread(values: Tensor) -> Tensor:
            if not normalises:
                return self.sum_sources(values, weight, graph)
            if weight is not None:
                return self._normalised(values, weight, graph, sparse)
            loops = (graph.view.num_targets, 0, 1) if self.add_self_loops else ()
            view = graph.view.reading(PER_SOURCE, *loops)
            return weighted_sum(WeightedSum(values, None, graph.buffer, view, SYMMETRIC))[0]

        own, bias = self.own_weights("lin"), parameter(self, "bias")
        if own and own[1] is None and x.shape[1] <= own[0].shape[0] and not autocasting(x.device):
            check_features("x", x, ("N", own[0].shape[-1]), own[0])
            return fast_linear(spread(x), own[0], bias)
        values = self.linear("lin", x)
        if weight is not None or normalises:  # under autocast, PyG's factors widen the messages
            factors = x.dtype if weight is None else weight.dtype
            values = cast(values, torch.promote_types(values.dtype, factors))
        return spread(values) if bias is None else spread(values) + bias

    def _normalised(self, values: Tensor, weight: Tensor, graph: Graph, sparse: bool) -> Tensor:
        """The sum under `gcn_norm`. In a sparse matrix, a new loop adds to any that is there."""
        replaces = self.add_self_loops and not sparse
        view = graph.view.reading(PER_SOURCE, 0, 0, int(replaces))
        weight = cast(weight, accumulator(weight.dtype)).unsqueeze(1)
        ones, fill = weight.new_ones(values.shape[0], 1), 2.0 if self.improved else 1.0
        loop = _loop_weights(weight, ones, fill, graph) if replaces else ones * fill

        def total(lines: Tensor) -> Tensor:
            out = weighted_sum(WeightedSum(lines, weight, graph.buffer, view))[0]
            return torch.addcmul(out, lines, loop) if self.add_self_loops else out

        scale = total(ones).pow(-0.5)
        scale = scale.masked_fill(scale == math.inf, 0)
        return cast(total(values * scale) * scale, values.dtype)


def _loop_weights(weight: Tensor, ones: Tensor, fill: float, graph: Graph) -> Tensor:
    """`[N, 1]`: that of each node's last loop, or `fill`. PyG gives each loop its gradient."""
    source, target = (of_each_edge(end, graph.buffer, graph.view) for end in (SOURCES, TARGETS))
    is_loop = source == target
    place = torch.arange(1, weight.shape[0] + 1, device=weight.device) * is_loop
    last = place.new_zeros(ones.shape[0]).scatter_reduce(0, target.long(), place, "amax")
    loop = F.pad(weight, (0, 0, 1, 0), value=fill).index_select(0, last)
    if not may_differentiate(weight):
        return loop
    view, of_loops = graph.view.reading(PER_SOURCE), weight.where(is_loop.unsqueeze(1), 0)
    every = weighted_sum(WeightedSum(ones, of_loops, graph.buffer, view))[0]
    return loop.detach() + (every - every.detach())

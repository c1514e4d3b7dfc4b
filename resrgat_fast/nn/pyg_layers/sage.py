"""PyG's `SAGEConv`."""

from typing import Any

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.arguments import check_features
from ...core.precision import cast
from ..modules import SUM_OR_MEAN
from ..product import fast_linear
from .base import sides
from .summing import SummingDropIn


class SAGEConv(SummingDropIn, pyg.SAGEConv, stock=pyg.SAGEConv):
    """`torch_geometric.nn.SAGEConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: OptPairTensor)

    aggregations = SUM_OR_MEAN
    few_edges, few_channels = (1000, 100_000), 2

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self.falls_back(x, edge_index):
            return self.run_stock(x, edge_index, size)
        source, target = sides(x)
        if self.project and hasattr(self, "lin"):
            source = self.linear("lin", source).relu()
        if (own := self.own_weights("lin_l")) is not None:
            check_features("x", source, ("N", own[0].shape[-1]), own[0])
        graph, weight = self.read_graph(x, edge_index, None, size)
        # A sampled block has many more sources than targets, so there the map always comes last.
        if own is not None and own[0].shape[0] < source.shape[1] and isinstance(x, Tensor):
            out = self.sum_sources(fast_linear(source, own[0]), weight, graph)
            out = out if own[1] is None else out + cast(own[1], out.dtype)
        else:
            out = self.linear("lin_l", self.sum_sources(source, weight, graph))
        if self.root_weight and target is not None:
            out = out + self.linear("lin_r", target)
        return F.normalize(out, dim=-1) if self.normalize else out

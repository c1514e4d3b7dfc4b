"""PyG's `GINConv`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from ..modules import SUM_OR_MEAN
from .base import sides
from .paths import Reason
from .summing import SummingDropIn


def example_mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))


def update(layer: Any, total: Tensor, target: Tensor | None) -> Tensor:
    """What both GIN layers do with the sum of their messages."""
    return layer.nn(total if target is None else torch.addcmul(total, target, 1 + layer.eps))


class GINConv(SummingDropIn, pyg.GINConv, stock=pyg.GINConv):
    """`torch_geometric.nn.GINConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: OptPairTensor)

    aggregations = SUM_OR_MEAN
    few_edges, few_channels = (1000, 100_000), 2

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"nn": example_mlp(width), "train_eps": True}

    def why_not_features(self, x: Any) -> Reason:
        if (reason := super().why_not_features(x)) is None and not sides(x)[0].is_floating_point():
            return "x holds integers"
        return reason

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self.falls_back(x, edge_index):
            return self.run_stock(x, edge_index, size)
        (source, target), (graph, weight) = sides(x), self.read_graph(x, edge_index, None, size)
        return update(self, self.sum_sources(source, weight, graph), target)

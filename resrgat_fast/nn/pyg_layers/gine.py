"""PyG's `GINEConv`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.arguments import check_features
from ...core.layout import PER_SOURCE
from ...core.precision import autocasting, cast
from ...core.private import child
from ...ops.aggregate import sum_messages
from ...reference.aggregate import RectifiedSum
from ..modules import read_linear
from .base import DropIn, sides
from .gin import example_mlp, update
from .paths import Reason
from .summing import is_narrow, why_promoted


class GINEConv(DropIn, pyg.GINEConv, stock=pyg.GINEConv):
    """`torch_geometric.nn.GINEConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: OptPairTensor, edge_attr: OptTensor)

    needs_edge_attr = True
    few_edges = (500, 50_000)

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"nn": example_mlp(width), "train_eps": True, "edge_dim": edge_dim}

    def stock_is_faster(self, x: Any, edge_index: Any) -> bool:
        return is_narrow(x, edge_index, 4) or super().stock_is_faster(x, edge_index)

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        if (reason := super().why_stock(x, edge_index)) is not None:
            return reason
        if not (source := sides(x)[0]).is_floating_point():
            return "x holds integers"
        if others and child(self, "lin") is None:
            return why_promoted("edge_attr", others[0], source)
        return None

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Tensor | None = None, size: Any = None
    ) -> Tensor:
        if self.falls_back(x, edge_index, edge_attr):
            return self.run_stock(x, edge_index, edge_attr, size)
        (source, target), (graph, edge) = sides(x), self.read_graph(x, edge_index, edge_attr, size)
        if edge is None:
            raise ValueError("edge_attr is missing, but GINEConv adds it to each message")
        check_features("edge_attr", edge, (graph.num_edges, "C"))
        lin, width, weights = child(self, "lin"), source.shape[1], None
        if lin is not None and (weights := read_linear(lin, width, edge.shape[1], True)) is None:
            edge = self.linear("lin", edge, "edge_attr")
        if weights is not None:
            check_features("edge_attr", edge, None, weights[0])
        elif lin is None and edge.shape[1] != width:
            raise ValueError(
                f"edge_attr has {edge.shape[1]} channels and x has {width}: "
                "build the layer with edge_dim"
            )
        elif edge.shape[1] == 1:  # PyG broadcasts it
            edge = edge.expand(-1, width)
        if lin is None and autocasting(source.device):
            source = cast(source, torch.promote_types(source.dtype, edge.dtype))
        check_features("x", source, None, edge)
        view, (edge_map, edge_bias) = graph.view.reading(PER_SOURCE), weights or (None, None)
        inputs = RectifiedSum(source, edge, edge_map, edge_bias, graph.buffer, view)
        return update(self, sum_messages(inputs), target)

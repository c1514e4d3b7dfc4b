"""PyG's `RGCNConv` and `FastRGCNConv`."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ...backends import backend_of
from ...core.arguments import check_device, check_indices
from ...core.precision import accumulator, working_dtype
from ...core.private import child, parameter
from ...functional.typed_product import check_ids, stacked
from ...graph import Graph
from ...ops.aggregate import weighted_sum
from ...ops.rgcn import rgcn
from ...reference.aggregate import WeightedSum
from ...reference.rgcn import Rgcn, mean_shares
from ...reference.typed_product import nodes_and_types
from ..modules import SUM_OR_MEAN
from .base import is_matrix, sides
from .paths import Reason
from .relational import RelationalDropIn, as_state, from_bases


def _is_ids(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 1 and not x.is_floating_point()


class _Rgcn(RelationalDropIn):
    edge_data = ("edge_type",)
    aggregations = SUM_OR_MEAN

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"in_channels": width, "out_channels": width, "num_relations": relations}

    def why_not_features(self, x: Any) -> Reason:
        source, target = sides(x)
        if is_matrix(source) and (target is source or is_matrix(target)):
            return None
        if (source is None or _is_ids(source)) and (x is None or _is_ids(target)):
            return None if self.num_blocks is None else "it has blocks, and x holds no features"
        return "x is neither dense matrices nor node ids"

    def convolve(
        self, x: Any, edge_index: Any, edge_type: Tensor | None, mean: bool, reads_ids: bool
    ) -> Tensor:
        (source, target), weight = sides(x), parameter(self, "weight")
        root, bias = parameter(self, "root"), parameter(self, "bias")
        if source is None or source.ndim == 1:
            sizes = [
                self.in_channels_l if ids is None else ids.shape[0] for ids in (source, target)
            ]
            graph = self.typed_graph(edge_index, edge_type, (sizes[0], sizes[1]), weight)
            if source is not None and not reads_ids:
                source = torch.arange(sizes[0], device=weight.device)
            out = self._look_up(source, weight, graph, mean)
            if root is not None:
                out = out + (root[: sizes[1]] if target is None else _lines(root, target))
            return out if bias is None else out + bias

        graph = self.typed_graph(edge_index, edge_type, (source.shape[0], target.shape[0]), source)
        paired, source = source is not x, as_state(source, weight)
        if self.num_bases is not None:
            weight = from_bases(parameter(self, "comp"), weight)
        if root is not None and not paired:
            return _rgcn(source, weight, root, bias, graph, mean)
        out = _rgcn(source, weight, None, None, graph, mean)
        if root is not None:
            out = out + as_state(target, root) @ root
        return out if bias is None else out + bias

    def _look_up(self, ids: Tensor | None, weight: Tensor, graph: Graph, mean: bool) -> Tensor:
        """Without features, `weight[r, i]` is the message of node `i` under relation `r`."""
        if self.num_bases is not None:
            # Each channel mixes a node's bases, which is a product by type in blocks of `[B, 1]`.
            x = weight.permute(1, 2, 0).flatten(1)
            mixes = parameter(self, "comp")[:, None, :, None].expand(-1, weight.shape[2], -1, -1)
            return _rgcn(x if ids is None else _lines(x, ids), mixes, None, None, graph, mean)
        node, kind = nodes_and_types(graph.buffer, graph.view)
        if ids is not None:
            node = _lines(torch.arange(weight.shape[1], device=weight.device)[:, None], ids)[
                node, 0
            ]
        messages = F.embedding(kind * weight.shape[1] + node, weight.flatten(0, 1))
        shares = mean_shares(graph.buffer, graph.view, accumulator(weight.dtype)) if mean else None
        return weighted_sum(WeightedSum(messages, shares, graph.buffer, graph.view))[0]


def _lines(table: Tensor, ids: Tensor) -> Tensor:
    ids = check_indices("x", ids, None)
    check_device("x", ids, table.device)
    check_ids("x", ids, "node id", table.shape[0])
    return F.embedding(ids.long(), table)


def _rgcn(
    x: Tensor, weight: Tensor, root: Tensor | None, bias: Tensor | None, graph: Graph, mean: bool
) -> Tensor:
    backend, (weight, blocks) = backend_of(x), stacked(weight)
    options = graph.view, blocks, mean, working_dtype(x, backend)
    return rgcn(Rgcn(x, weight, root, bias, graph.buffer, *options), backend)[0]


class RGCNConv(_Rgcn, pyg.RGCNConv, stock=pyg.RGCNConv):
    """`torch_geometric.nn.RGCNConv`. `edge_index` may also be a `Graph` with types."""

    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)

    def why_not_edges(self, x: Any, edge_index: Any) -> Reason:
        """PyG would take anything else for a `SparseTensor`, so `as_graph` gets to refuse it."""
        known = isinstance(edge_index, (Tensor, SparseTensor))
        return super().why_not_edges(x, edge_index) if known else None

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        if self.falls_back(x, edge_index, edge_type):
            return self.run_stock(x, edge_index, edge_type)
        mean = type(child(self, "aggr_module")) is pyg.MeanAggregation
        return self.convolve(x, edge_index, edge_type, mean, reads_ids=True)


class FastRGCNConv(_Rgcn, pyg.FastRGCNConv, stock=pyg.FastRGCNConv):
    """`torch_geometric.nn.FastRGCNConv`. `edge_index` may also be a `Graph` with types."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        if self.aggr not in ("add", "sum", "mean"):
            return f"its aggregation is {self.aggr}"
        return super().why_stock(x, edge_index, *others)

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        if self.falls_back(x, edge_index, edge_type):
            return self.run_stock(x, edge_index, edge_type)
        # PyG looks a message up by its source's place, whatever id `x` gives that source.
        return self.convolve(x, edge_index, edge_type, self.aggr == "mean", reads_ids=False)

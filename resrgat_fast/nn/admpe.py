"""Adaptive distance message passing from the edge view (Sun et al., ICLR 2023 Tiny Papers)."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.inits import reset

from ..checks import check_features, check_positive
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..hop_index import HopIndex, check_limits
from ..ops.khop import khop_propagate, khop_propagate_types
from ..ops.route import route
from ..precision import cast, state_dtype, without_autocast, working_dtype
from ..signatures import EDGES, SOURCES, TARGETS, TYPES, accumulator
from .observed import is_observed
from .pyg_layers import GATConv, GATv2Conv, TransformerConv
from .resrgat import Nodes, ResRGAT, ResRGATConv


class _Limit(torch.autograd.Function):
    """`clamp(1, highest)`, which beyond a bound passes only a gradient that leads back inside."""

    generate_vmap_rule = True

    @staticmethod
    def forward(reach: Tensor, highest: int) -> Tensor:
        return reach.clamp(1, highest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        reach, hops = ctx.saved_tensors
        return grad.masked_fill((reach - hops).sign() * grad < 0, 0), None


class ADMPEConv(MessagePassing):
    """Each edge passes its value to the nodes within `k_r` hops, and `k_r` is learned per type.

        far_i = sum over edges e of min(max(k_type(e) - hop(e, i) + 1, 0), 1) value_e
        s_i   = (sum over neighbours j of W_1 x_j) + W_2 far_i
        out_i = x_i + W_4 celu(W_3 [x_i; s_i] + b_3) + b_4

    Args:
        num_relations: the edge types. With 1, `edge_type` is optional.
        edge_dim: `value_e` is `edge_attr`, of this width. Without, it is a learned row per type.
        max_hops: the upper limit of `k_r`.
        init_hops: where `k_r` starts: one number, or one per type. None draws whole numbers.
        conv: return just `conv(x, edges) + W_2 far`. It gets `edge_type` and `edge_attr` by
            keyword if its `forward` names them.
        combine: `"product"` multiplies by `W_2 far` instead of adding it.
    """

    def __init__(
        self,
        channels: int,
        num_relations: int,
        edge_dim: int | None = None,
        *,
        max_hops: int = 10,
        init_hops: float | Sequence[float] | Tensor | None = None,
        conv: nn.Module | None = None,
        combine: str = "sum",
    ) -> None:
        super().__init__(aggr=None, node_dim=0)
        check_positive(channels=channels, num_relations=num_relations, edge_dim=edge_dim)
        check_limits(max_hops)
        if num_relations is None:
            raise ValueError("num_relations must be a positive integer, got None")
        if combine not in ("sum", "product"):
            raise ValueError(f"combine must be 'sum' or 'product', got {combine!r}")
        if conv is not None and not isinstance(conv, nn.Module):
            raise TypeError(f"conv must be a torch.nn.Module, got {type(conv).__name__}")
        self.channels, self.num_relations, self.edge_dim = channels, num_relations, edge_dim
        self.max_hops, self.combine = int(max_hops), combine
        self.init_hops = None if init_hops is None else self._check_init_hops(init_hops)

        self.reach = nn.Parameter(torch.empty(num_relations))
        self.type_values = None if edge_dim else nn.Parameter(torch.empty(num_relations, channels))
        self.lin_edge = nn.Linear(edge_dim or channels, channels, bias=False)
        self.conv: Any = conv
        self.conv_keywords: tuple[str, ...] = ()
        if conv is None:
            self.lin_neighbour = nn.Linear(channels, channels, bias=False)
            self.lin_hidden = nn.Linear(2 * channels, channels)
            self.lin_out = nn.Linear(channels, channels)
        else:
            self.conv_keywords = tuple(inspect.signature(conv.forward).parameters)
        self._reset_reach_and_values()  # a conv keeps the weights that it came with

    def _check_init_hops(self, init_hops: float | Sequence[float] | Tensor) -> list[float]:
        hops = torch.as_tensor(init_hops, dtype=torch.float64, device="cpu")
        if hops.shape not in ((), (self.num_relations,)):
            raise ValueError(
                f"init_hops must be one number or {self.num_relations}, got {hops.tolist()}"
            )
        if not ((hops >= 1) & (hops <= self.max_hops)).all():
            raise ValueError(
                f"init_hops must be between 1 and max_hops={self.max_hops}, got {hops.tolist()}"
            )
        return hops.expand(self.num_relations).tolist()

    @torch.no_grad()
    def _reset_reach_and_values(self) -> None:
        if self.init_hops is None:
            self.reach.random_(1, self.max_hops + 1)
        else:
            self.reach.copy_(self.reach.new_tensor(self.init_hops))
        if self.type_values is not None:
            self.type_values.uniform_(-(self.channels**-0.5), self.channels**-0.5)

    def reset_parameters(self) -> None:
        self._reset_reach_and_values()
        for module in self.children():
            reset(module)

    @property
    def hops(self) -> Tensor:
        """`k_r`, `[num_relations]`: the parameter `reach`, limited to `[1, max_hops]`."""
        return _Limit.apply(self.reach, self.max_hops)

    def hop_weight(self) -> Tensor:
        """`[num_relations, max_hops]`: the share of an edge's value that arrives at each hop."""
        hops = cast(self.hops, accumulator(self.reach.dtype))
        left = hops.unsqueeze(1) - torch.arange(self.max_hops, dtype=hops.dtype, device=hops.device)
        # At a whole k_r these give the mean of the two slopes. clamp would never learn.
        return left.maximum(left.new_zeros(())).minimum(left.new_ones(()))

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Returns `[targets, channels]`. Pass a `HopIndex`, or each call searches the graph anew.

        If `x` is a pair (sources, targets), no path leads on from a target, and each edge reaches
        its target alone, unless a `HopIndex` says that the two are the same nodes.
        """
        pair = x if isinstance(x, (tuple, list)) else (x, x)
        if len(pair) != 2:
            raise ValueError(f"x must be a tensor or (sources, targets), got {len(pair)} items")
        for nodes in pair:
            check_features("x", nodes, ("N", self.channels), self.lin_edge.weight)
        source, target = pair
        graph = self._graph(edge_index, edge_type, source, target)
        self._check_edge_attr(edge_attr, graph)
        observed = is_observed(self)
        index = self._index(edge_index, graph, source is target, observed)

        dtype = working_dtype(target)
        if self.combine == "product" and dtype == torch.float16:
            dtype = torch.float32  # the product of two sums soon overflows
        with without_autocast(target.device):
            near, far = self._sums(source, edge_attr, graph, index, dtype, observed)
            if self.conv is None:
                state = cast(target, state_dtype(target.dtype, dtype))
                joined = torch.cat([cast(state, dtype), self._combine(near, far)], 1)
                update = _linear(self.lin_out, F.celu(_linear(self.lin_hidden, joined)))
                return cast(state + update, target.dtype)
        local = self._call_conv(x, graph, edge_attr)
        check_features("the output of conv", local, (target.size(0), self.channels))
        return cast(self._combine(local, far), target.dtype)

    def _graph(
        self, edges: Edges, edge_type: Tensor | None, source: Tensor, target: Tensor
    ) -> Graph:
        edges = edges.graph if isinstance(edges, HoldsGraph) else edges
        typed = edge_type is not None or (isinstance(edges, Graph) and edges.view.typed)
        relations = self.num_relations if typed or self.num_relations > 1 else None
        sizes = (source.size(0), target.size(0))
        return as_graph(edges, edge_type, sizes, target.device, relations)

    def _check_edge_attr(self, edge_attr: Tensor | None, graph: Graph) -> None:
        if self.edge_dim is not None:
            if edge_attr is None:
                raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
            shape = (graph.num_edges, self.edge_dim)
            check_features("edge_attr", edge_attr, shape, self.lin_edge.weight)
        elif edge_attr is not None and "edge_attr" not in self.conv_keywords:
            raise ValueError("edge_attr was passed, but the layer was built without edge_dim")

    def _index(
        self, edges: Edges, graph: Graph, one_node_set: bool, observed: bool
    ) -> HopIndex | None:
        if isinstance(edges, HopIndex):
            if edges.max_hops < self.max_hops:
                raise ValueError(
                    f"the HopIndex has max_hops={edges.max_hops}, below the layer's {self.max_hops}"
                )
            if self.edge_dim is not None:
                edges.require_pairs("a layer with edge_dim")
            if edges.has_pairs or not observed:
                return edges
        elif not one_node_set:
            return None
        pairs = observed or self.edge_dim is not None
        return HopIndex(graph, None, graph.num_targets, self.max_hops, pairs=pairs)

    def _sums(
        self,
        source: Tensor,
        edge_attr: Any,
        graph: Graph,
        index: HopIndex | None,
        dtype: torch.dtype,
        observed: bool,
    ) -> tuple[Any, Tensor]:
        """The sum of `W_1 x_j`, which is None beside a conv, and `W_2 far`."""
        near = _linear(self.lin_neighbour, cast(source, dtype)) if self.conv is None else None
        by_type = self.type_values is not None
        values = cast(edge_attr if self.type_values is None else self.type_values, dtype)
        project_first = by_type or values.size(1) > self.channels
        if project_first:
            values = _linear(self.lin_edge, values)
        if by_type and (observed or index is None):
            values, by_type = route(values, graph, TYPES, EDGES), False

        if observed:
            sums = self.propagate(
                graph.edge_index,
                size=(graph.num_sources, graph.num_targets),
                near=(source.new_empty(source.size(0), 0) if near is None else near, None),
                value=values,
                edges=(graph, index),
            )
            near, far = sums.split([sums.size(1) - values.size(1), values.size(1)], 1)
        else:
            near = None if near is None else route(near, graph, SOURCES, TARGETS)
            far = self._spread(values, by_type, graph, index)
        return near, far if project_first else _linear(self.lin_edge, far)

    def _spread(
        self, values: Tensor, by_type: bool, graph: Graph, index: HopIndex | None
    ) -> Tensor:
        weight = self.hop_weight()
        wide = cast(values, weight.dtype)
        if index is None:
            out = route(wide * route(weight[:, :1], graph, TYPES, EDGES), graph, EDGES, TARGETS)
        else:
            if index.max_hops > self.max_hops:
                weight = F.pad(weight, (0, index.max_hops - self.max_hops))
            out = (khop_propagate_types if by_type else khop_propagate)(wide, weight, index)
        return cast(out, values.dtype)

    def message(self, near_j: Tensor, value: Tensor) -> Tensor:
        """For explainers and hooks: all that an edge carries, so that one mask covers it."""
        return torch.cat([cast(near_j, value.dtype), value], 1)

    def aggregate(self, inputs: Tensor, value: Tensor, edges: Any) -> Tensor:
        graph, index = edges
        near, far = inputs.split([inputs.size(1) - value.size(1), value.size(1)], 1)
        near = route(near, graph, EDGES, TARGETS)
        return torch.cat([near, self._spread(far, False, graph, index)], 1)

    def _combine(self, near: Tensor, far: Tensor) -> Tensor:
        return near + far if self.combine == "sum" else near * far

    def _call_conv(self, x: Nodes, graph: Graph, edge_attr: Tensor | None) -> Tensor:
        conv, options = self.conv, {}
        first = conv.layers[0] if isinstance(conv, ResRGAT) else conv
        if isinstance(first, ResRGATConv):
            if first.num_relations is None and first.relation_vectors is not None:
                # All its edges share one vector: it refuses types and features.
                return conv(x, graph.edge_index if graph.view.typed else graph)
            return conv(x, graph, edge_attr=edge_attr)
        if edge_attr is not None and "edge_attr" in self.conv_keywords:
            options["edge_attr"] = edge_attr
        if isinstance(conv, (GATConv, GATv2Conv, TransformerConv)):
            return conv(x, graph, **options)
        if graph.view.typed and "edge_type" in self.conv_keywords:
            options["edge_type"] = graph.edge_type  # type: ignore[assignment]
        return conv(x, graph.edge_index, **options)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, num_relations={self.num_relations}, "
            f"edge_dim={self.edge_dim}, max_hops={self.max_hops}, conv={self.conv})"
        )


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else cast(layer.bias, x.dtype)
    return F.linear(x, cast(layer.weight, x.dtype), bias)

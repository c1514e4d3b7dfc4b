"""Adaptive distance message passing from the edge view (Sun et al., ICLR 2023 Tiny Papers)."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.inits import reset

from ..backends import backend_of
from ..core.arguments import check_features, check_positive
from ..core.precision import cast, state_dtype, working_dtype
from ..core.private import child, parameter
from ..functional.khop import khop_propagate, khop_propagate_types
from ..functional.segment_sum import segment_sum
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..hop_index import DEFAULT_ENTRIES, MAX_ENTRIES, HopIndex, check_limits
from ..ops.hop_weight import hop_weight
from ..reference.hop_weight import HopWeight, Limit
from ..reference.segment_sum import EDGES_TO_TARGETS, SOURCES_TO_TARGETS, TYPES_TO_EDGES
from .modules import Weights, apply_linear, read_linear, watch_steps, why_propagate
from .nodes import Nodes, are_same_nodes
from .pyg_layers import DropIn
from .resrgat import ResRGAT, ResRGATConv

Dtypes = tuple[torch.dtype, torch.dtype]  # the caller's, and that of the products


def _refuse(name: str, tensor: Tensor | None, shape: list[int]) -> NoReturn:
    given = None if tensor is None else list(tensor.shape)
    raise ValueError(f"{name} must have shape {shape}, got {given}")


@torch.compiler.assume_constant_result  # so that compiling warns too, without a graph break
def _warn_of_unused_reach() -> None:
    warnings.warn(
        "ADMPEConv got sources and targets that are different nodes, as in a sampled block, so "
        "each edge reaches its target alone, and the reach has no effect and cannot be learned. "
        "Pass a subgraph on one set of nodes, or build the layer with max_hops=1.",
        stacklevel=2,
    )


def _why_too_large(graph: Graph, max_hops: int) -> str:
    """In the terms of the layer's caller, who has no `max_entries` to raise."""
    nodes, types = graph.num_targets, max(graph.view.num_types, 1)
    counts, most_hops = nodes * types * max_hops, DEFAULT_ENTRIES // (nodes * types)
    ways = ["pass fewer nodes in x"]
    if counts <= DEFAULT_ENTRIES:
        problem = f"max_hops={max_hops} joins more than {DEFAULT_ENTRIES} pairs of nodes"
        ways += ["build the layer with a lower max_hops"] * (max_hops > 1)
    else:
        problem = (
            f"{nodes} nodes, {types} edge types and max_hops={max_hops} need {counts} counts, "
            f"and the layer holds {DEFAULT_ENTRIES}"
        )
        if most_types := DEFAULT_ENTRIES // (nodes * max_hops):
            ways.append(f"merge the types in edge_type, to num_relations={most_types} or fewer")
        if most_hops:
            ways.append(f"build the layer with max_hops={most_hops} or less")
    if counts <= MAX_ENTRIES:
        ways.append(f"pass as edge_index a HopIndex(..., max_entries={MAX_ENTRIES})")
    return f"{problem}: {', or '.join(reversed(ways))}"


@watch_steps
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
        return Limit.apply(self.reach, self.max_hops)

    def hop_weight(self) -> Tensor:
        """`[num_relations, max_hops]`: the share of an edge's value that arrives at each hop."""
        reach = parameter(self, "reach")
        if reach is None or reach.shape != (self.num_relations,):
            _refuse("reach", reach, [self.num_relations])
        return hop_weight(HopWeight(reach, self.max_hops))[0]

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Returns `[targets, channels]`. Pass a `HopIndex`, or each call searches the graph anew.

        If `x` is a pair (sources, targets), no path leads on from a target, and each edge reaches
        its target alone, unless their values or a `HopIndex` say that they are the same nodes.
        """
        pair = x if isinstance(x, (tuple, list)) else (x, x)
        if len(pair) != 2:
            raise ValueError(f"x must be a tensor or (sources, targets), got {len(pair)} items")
        width = self.channels
        edge_weights = read_linear(child(self, "lin_edge"), width, self.edge_dim or width, False)
        like = None if edge_weights is None else edge_weights[0]
        source, target = pair
        for nodes in (source,) if source is target else pair:
            check_features("x", nodes, ("N", width), like)
        graph = self._graph(edge_index, edge_type, source, target)
        self._check_edge_attr(edge_attr, graph, like)
        observed = why_propagate(self) is not None
        index = self._index(edge_index, graph, source, target, observed)

        dtype = working_dtype(target, backend_of(target))
        if self.combine == "product" and dtype == torch.float16:
            dtype = torch.float32  # the product of two sums soon overflows
        dtypes, conv = (target.dtype, dtype), child(self, "conv")
        near = None if conv is not None else self._linear("lin_neighbour", source, False, dtypes)
        near, far = self._sums(near, edge_attr, edge_weights, graph, index, dtypes, observed)
        if conv is not None:
            local = self._call_conv(x, graph, edge_attr)
            check_features("the output of conv", local, (target.size(0), width))
            return cast(self._combine(local, far), target.dtype)
        joined = torch.cat([cast(target, dtype), self._combine(near, far)], 1)
        hidden = F.celu(self._linear("lin_hidden", joined, True, dtypes))
        update = self._linear("lin_out", hidden, True, dtypes)
        return cast(cast(target, state_dtype(*dtypes)) + update, target.dtype)

    def _linear(self, name: str, x: Tensor, bias: bool, dtypes: Dtypes) -> Tensor:
        module = child(self, name)
        weights = read_linear(module, self.channels, x.shape[1], bias)
        return apply_linear(module, weights, x, *dtypes)

    def _graph(
        self, edges: Edges, edge_type: Tensor | None, source: Tensor, target: Tensor
    ) -> Graph:
        edges = edges.graph if isinstance(edges, HoldsGraph) else edges
        typed = edge_type is not None or (isinstance(edges, Graph) and edges.view.typed)
        relations = self.num_relations if typed or self.num_relations > 1 else None
        sizes = (source.size(0), target.size(0))
        return as_graph(edges, edge_type, sizes, target.device, relations, rows=True)

    def _check_edge_attr(self, edge_attr: Tensor | None, graph: Graph, like: Tensor | None) -> None:
        if self.edge_dim is not None:
            if edge_attr is None:
                raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
            shape = (graph.num_edges, self.edge_dim)
            check_features("edge_attr", edge_attr, shape, like)
        elif edge_attr is not None and "edge_attr" not in self.conv_keywords:
            raise ValueError("edge_attr was passed, but the layer was built without edge_dim")

    def _index(
        self, edges: Edges, graph: Graph, source: Tensor, target: Tensor, observed: bool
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
        elif not are_same_nodes(source, target):
            if self.max_hops > 1:
                _warn_of_unused_reach()
            return None
        pairs = observed or self.edge_dim is not None
        options: Any = {"pairs": pairs, "max_entries": DEFAULT_ENTRIES}
        try:
            return HopIndex(graph, None, graph.num_targets, self.max_hops, **options)
        except ValueError as error:
            if "max_entries" not in str(error):
                raise
            raise ValueError(_why_too_large(graph, self.max_hops)) from None

    def _sums(
        self,
        near: Tensor | None,
        edge_attr: Any,
        weights: Weights | None,
        graph: Graph,
        index: HopIndex | None,
        dtypes: Dtypes,
        observed: bool,
    ) -> tuple[Any, Tensor]:
        """The sum of `near` over the neighbours, and `W_2 far`. `weights` are those of `W_2`."""
        table, lin_edge = parameter(self, "type_values"), child(self, "lin_edge")
        if table is None and self.edge_dim is None:
            _refuse("type_values", table, [self.num_relations, self.channels])
        values, by_type = cast(edge_attr if table is None else table, dtypes[1]), table is not None
        # A plain product may come before the sum, on whichever side is smaller.
        project_first = weights is not None and (by_type or values.shape[1] > self.channels)
        if project_first:
            values = apply_linear(lin_edge, weights, values, *dtypes)
        if by_type and (observed or index is None):
            values, by_type = segment_sum(values, graph, TYPES_TO_EDGES), False

        if observed:
            sums = self.propagate(
                graph.edge_index,
                size=(graph.num_sources, graph.num_targets),
                near=(values.new_empty(graph.num_sources, 0) if near is None else near, None),
                value=values,
                edges=(graph, index),
            )
            near, far = sums.split([sums.size(1) - values.size(1), values.size(1)], 1)
        else:
            near = None if near is None else segment_sum(near, graph, SOURCES_TO_TARGETS)
            far = self._spread(values, by_type, graph, index)
        return near, far if project_first else apply_linear(lin_edge, weights, far, *dtypes)

    def _spread(
        self, values: Tensor, by_type: bool, graph: Graph, index: HopIndex | None
    ) -> Tensor:
        weight = self.hop_weight()
        wide = cast(values, weight.dtype)
        if index is None:
            first_hop = segment_sum(weight[:, :1], graph, TYPES_TO_EDGES)
            out = segment_sum(wide * first_hop, graph, EDGES_TO_TARGETS)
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
        near = segment_sum(near, graph, EDGES_TO_TARGETS)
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
        if isinstance(conv, DropIn):
            return conv(x, graph, **options)
        if graph.view.typed and "edge_type" in self.conv_keywords:
            options["edge_type"] = graph.edge_type  # type: ignore[assignment]
        return conv(x, graph.edge_index, **options)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, num_relations={self.num_relations}, "
            f"edge_dim={self.edge_dim}, max_hops={self.max_hops}, conv={self.conv})"
        )

"""Adaptive distance message passing from the edge view (Sun et al., ICLR 2023 Tiny Papers)."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.inits import reset

from ..backends import backend_of
from ..core.arguments import check_features, check_positive
from ..core.precision import cast, state_dtype, without_autocast, working_dtype
from ..core.private import child, parameter
from ..functional.khop import khop_propagate, khop_propagate_types
from ..functional.segment_sum import segment_sum
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..hop_index import HopIndex, check_limits
from ..ops.hop_weight import hop_weight
from ..ops.hops import is_readable
from ..ops.node_update import node_update
from ..reference.hop_weight import HopWeight, Limit
from ..reference.node_update import NodeUpdate
from ..reference.segment_sum import EDGES_TO_TARGETS, SOURCES_TO_TARGETS, TYPES_TO_EDGES
from .modules import Weights, apply_linear, read_linear, watch_steps, why_propagate
from .nodes import Nodes, are_same_nodes
from .pyg_layers import DropIn
from .resrgat import ResRGAT, ResRGATConv
from .searches import index_for

Dtypes = tuple[torch.dtype, torch.dtype]  # the caller's, and that of the products
_LINEARS = ("lin_neighbour", "lin_hidden", "lin_out")
_MOST_PROJECTED_TYPES = 1024  # more may well outnumber the nodes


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


def _pays_to_fold(x: Tensor) -> bool:
    """A product of two weights must be cheaper than one on the nodes. A compiler asks no size."""
    return not is_readable(x) or x.size(0) >= 2 * x.size(1)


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
        """Returns `[targets, channels]`. Without a `HopIndex`, the last graph's search is reused.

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
        spread = partial(self._sums, edge_attr, graph, index, dtypes, observed)
        if conv is not None:
            _, far = spread(None, edge_weights)
            local = self._call_conv(x, graph, edge_attr)
            check_features("the output of conv", local, (target.size(0), width))
            return cast(self._combine(local, far), target.dtype)
        return cast(self._update(source, target, edge_weights, spread, dtypes, observed), dtypes[0])

    def _update(
        self,
        source: Tensor,
        target: Tensor,
        edge_weights: Weights | None,
        spread: Callable[..., tuple[Any, Tensor]],
        dtypes: Dtypes,
        observed: bool,
    ) -> Tensor:
        width, dtype = self.channels, dtypes[1]
        lin_near, lin_hidden, lin_out = (child(self, name) for name in _LINEARS)
        near_weights = read_linear(lin_near, width, width, False)
        hidden_weights = read_linear(lin_hidden, width, 2 * width, True)
        out_weights = read_linear(lin_out, width, width, True)
        if hidden_weights is None or out_weights is None or backend_of(target) != "cpu":
            near = apply_linear(lin_near, near_weights, source, *dtypes)
            joined = torch.cat([cast(target, dtype), self._combine(*spread(near, edge_weights))], 1)
            hidden = F.celu(apply_linear(lin_hidden, hidden_weights, joined, *dtypes))
            update = apply_linear(lin_out, out_weights, hidden, *dtypes)
            return cast(target, state_dtype(*dtypes)) + update

        weight, *rest = (cast(t, dtype) for t in (*hidden_weights, *out_weights))  # type: ignore[arg-type]
        on_x, on_near = weight.chunk(2, 1)
        far = on_far = None
        folds = self.combine == "sum" and not observed and _pays_to_fold(target)
        if folds and near_weights is not None and edge_weights is not None:
            # W_3 takes in W_1 and W_2, which saves a product on the nodes.
            with without_autocast(target.device):
                on_far = on_near @ cast(edge_weights[0], dtype)
                on_near = on_near @ cast(near_weights[0], dtype)
            if self._projects_first():
                (near, far), on_far = spread(cast(source, dtype), (on_far, None)), None
            else:
                near, far = spread(cast(source, dtype), None, projects=False)
        else:
            near = apply_linear(lin_near, near_weights, source, *dtypes)
            near = self._combine(*spread(near, edge_weights))
        inputs = NodeUpdate(cast(target, dtype), near, far, on_x, on_near, on_far, *rest)
        return node_update(inputs, "cpu")[0]

    def _projects_first(self) -> bool:
        """A plain product may come before the sum, on whichever side is smaller."""
        if self.edge_dim is None:
            return self.num_relations <= _MOST_PROJECTED_TYPES
        return self.edge_dim > self.channels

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
        return index_for(self, edges, graph, self._hops_needed(), pairs)

    def _hops_needed(self) -> int:
        """Beyond these, each weight and its slope are 0. A whole reach has a slope one hop on."""
        reach = parameter(self, "reach")
        if reach is None or not is_readable(reach) or not reach.numel():
            return self.max_hops
        if getattr(self.hop_weight, "__func__", None) is not _HOP_WEIGHT:
            return self.max_hops
        furthest = reach.detach().max().item()
        return int(max(furthest, 1)) + 1 if furthest < self.max_hops else self.max_hops  # or NaN

    def _sums(
        self,
        edge_attr: Any,
        graph: Graph,
        index: HopIndex | None,
        dtypes: Dtypes,
        observed: bool,
        near: Tensor | None,
        weights: Weights | None,
        projects: bool = True,
    ) -> tuple[Any, Tensor]:
        """The sum of `near` over the neighbours, and `W_2 far`. `weights` are those of `W_2`."""
        table, lin_edge = parameter(self, "type_values"), child(self, "lin_edge")
        if table is None and self.edge_dim is None:
            _refuse("type_values", table, [self.num_relations, self.channels])
        values, by_type = cast(edge_attr if table is None else table, dtypes[1]), table is not None
        project_first = weights is not None and self._projects_first()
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
        if projects and not project_first:
            far = apply_linear(lin_edge, weights, far, *dtypes)
        return near, far

    def _spread(
        self, values: Tensor, by_type: bool, graph: Graph, index: HopIndex | None
    ) -> Tensor:
        weight = self.hop_weight()
        wide = cast(values, weight.dtype)
        if index is None:
            first_hop = segment_sum(weight[:, :1], graph, TYPES_TO_EDGES)
            out = segment_sum(wide * first_hop, graph, EDGES_TO_TARGETS)
        else:
            if index.max_hops != self.max_hops:  # a negative width cuts hops off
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


_HOP_WEIGHT = ADMPEConv.hop_weight  # any other may give weight to any hop

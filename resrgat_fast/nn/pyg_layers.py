"""PyG's attention layers on our kernels: the same constructors, parameters and results.

PyG reads the `_type` comments in each class to generate its own path.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils.loop import compute_loop_attr

from ..backends import backend_for
from ..checks import check_features, check_probability
from ..graph import Graph, HoldsGraph, as_graph
from ..layout import PER_SOURCE, View
from ..ops.dropout import draw_seed, drop
from ..ops.project import project
from ..ops.route import route
from ..ops.segment_attention import attention
from ..precision import cast, without_autocast
from ..signatures import (
    ADDITIVE,
    ATTENTION_STREAM,
    DOT,
    EDGES,
    TARGETS,
    Attention,
    Project,
    accumulator,
)
from .observed import is_observed


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided


def _plain_edges(edges: Any) -> Any:
    """What PyG's own path takes. It would trust an `EdgeIndex`'s claim to be sorted."""
    edges = edges.graph if isinstance(edges, HoldsGraph) else edges
    if isinstance(edges, Graph):
        return edges.edge_index
    return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges


def _linear(name: str, lin: Any, x: Tensor, like: Tensor) -> Tensor:
    width = getattr(lin, "in_channels", -1)  # -1 while lazy
    check_features(name, x, ("N", width if width > 0 else "C"), like)
    return lin(x)


class _Fused(pyg.MessagePassing):
    """What the three layers share. It holds no state, so `accelerate` only changes a class."""

    _overrides_messages = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        steps = ("message", "edge_update", "aggregate", "update")
        owners = [getattr(cls, step).__module__ for step in steps]
        cls._overrides_messages = not all(name.startswith("torch_geometric.") for name in owners)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        super()._set_jittable_templates(raise_on_error)
        # Explainers fall back on this. A subclass would get its parent's generated method, which
        # ignores their mask.
        type(self)._orig_propagate = pyg.MessagePassing.propagate

    def _serves(self, source: Any, target: Any, edges: Any) -> bool:
        """Whether the kernels give this call's result. If not, PyG's own path runs."""
        return (
            type(self.aggr_module) is pyg.SumAggregation
            and self.flow == "source_to_target"
            and not is_observed(self)
            and not self._overrides_messages
            and (_is_dense(edges) or isinstance(edges, (Graph, HoldsGraph)))
            and _is_dense(source)
            and source.dim() == 2
            and (target is None or (_is_dense(target) and target.dim() == 2))
        )

    def _attend(
        self, graph: Graph, view: View, return_weights: bool, **fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The heads joined as `concat` says, and the weights as PyG's layer returns them."""
        dropout = check_probability("dropout", self.dropout) if self.training else 0.0
        seed = draw_seed(graph.device) if dropout else None
        outputs = attention(
            Attention(
                residual=None,
                seed=seed,
                graph=graph.buffer,
                view=view,
                heads=self.heads,
                edge_in_value=fields["score"] == DOT,
                dropout=dropout,
                message_dropout=0.0,
                return_weights=return_weights,
                **fields,
            )
        )
        out = outputs[0]
        if not self.concat:
            out = out.unflatten(1, (self.heads, self.out_channels)).mean(1)
        if not return_weights:
            return out, None
        if fields["score"] == DOT:
            return out, outputs[1]
        return out, drop(outputs[1], seed, dropout, ATTENTION_STREAM)


class TransformerConv(_Fused, pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = x if isinstance(x, (tuple, list)) else (x, x)
        raw_features = edge_attr is not None and self.lin_edge is None  # PyG adds them to values
        if raw_features or not self._serves(source, target, edge_index):
            edges = _plain_edges(edge_index)
            return pyg.TransformerConv.forward(self, x, edges, edge_attr, return_attention_weights)

        like = self.lin_query.weight
        query = _linear("x", self.lin_query, target, like)
        key = _linear("x", self.lin_key, source, like)
        graph = as_graph(edge_index, None, (source.size(0), target.size(0)), source.device)
        edge_key = None
        if self.lin_edge is not None:
            if edge_attr is None:
                raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
            check_features("edge_attr", edge_attr, (graph.num_edges, "C"))
            edge_key = _linear("edge_attr", self.lin_edge, edge_attr, like)
        out, weights = self._attend(
            graph,
            graph.view.reading(PER_SOURCE),
            isinstance(return_attention_weights, bool),
            query=query,
            key=key,
            value=self.lin_value(source),
            weight=None,
            edge_key=edge_key,
            score=DOT,
            scale=self.out_channels**-0.5,
        )
        if self.root_weight:
            root = self.lin_skip(target)
            if self.lin_beta is None:
                out = out + root
            else:
                gate = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
                out = gate * root + (1 - gate) * out
        if weights is None:
            return out
        return out, (edge_index if isinstance(edge_index, Tensor) else graph.edge_index, weights)


class _FusedGAT(_Fused):
    """Self loops, residual and bias, as both of PyG's GAT layers treat them."""

    def _view(self, graph: Graph) -> View:
        if not self.add_self_loops:
            return graph.view.reading(PER_SOURCE)
        loops: Any = torch.sym_min(graph.num_sources, graph.num_targets)
        return graph.view.reading(PER_SOURCE, loops, 0, True)

    def _edge_features(self, edge_attr: Tensor, graph: Graph, view: View, like: Tensor) -> Tensor:
        """The caller's features, then those that `fill_value` gives the new loops."""
        check_features("edge_attr", edge_attr, None, like)
        edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
        width = getattr(self.lin_edge, "in_channels", -1)
        check_features("edge_attr", edge_attr, (graph.num_edges, width if width > 0 else "C"))
        if not self.add_self_loops:
            return edge_attr
        edges, fill = graph.edge_index, self.fill_value
        kept = (edges[0] != edges[1]).unsqueeze(1)
        edge_attr = edge_attr.where(kept, 0)
        if isinstance(fill, str) and fill in ("mean", "add", "sum"):
            wide = accumulator(edge_attr.dtype)
            loops = route(cast(edge_attr, wide), graph, EDGES, TARGETS)
            if fill == "mean":
                loops = loops / route(kept.to(wide), graph, EDGES, TARGETS).clamp(min=1)
        else:  # dropped loops go to a spare node
            edges = edges.where(kept.T, graph.num_targets)
            loops = compute_loop_attr(edges, edge_attr, graph.num_targets + 1, False, fill)
        return torch.cat([edge_attr, cast(loops[: view.num_self], edge_attr.dtype)])

    def _finish(
        self, out: Tensor, weights: Tensor | None, target: Tensor | None, graph: Graph, view: View
    ) -> Any:
        if self.res is not None and target is not None:
            out = out + self.res(target)
        if self.bias is not None:
            out = out + self.bias
        if weights is None:
            return out
        edges = graph.edge_index
        if self.add_self_loops:
            kept = F.pad(edges[0] != edges[1], (0, view.num_self), value=True)
            loops = torch.arange(view.num_self, device=graph.device).expand(2, -1)
            edges, weights = torch.cat([edges, loops], 1)[:, kept], weights[kept]
        return out, (edges, weights)


class GATConv(_FusedGAT, pyg.GATConv):
    """`torch_geometric.nn.GATConv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = x if isinstance(x, (tuple, list)) else (x, x)
        if not self._serves(source, target, edge_index):
            edges = _plain_edges(edge_index)
            return pyg.GATConv.forward(self, x, edges, edge_attr, size, return_attention_weights)

        shared, like = self.lin is not None, self.att_src
        value = _linear("x", self.lin if shared else self.lin_src, source, like)
        sizes = self._sizes(source, target, edge_index, size)
        graph = as_graph(edge_index, None, sizes, source.device)
        view = self._view(graph)
        if shared and target is source:
            blocks = self._blocks(torch.cat([self.att_src, self.att_dst]))
            with without_autocast(value.device):
                inputs = Project(cast(value, blocks.dtype), blocks, None)
                key, query = project(inputs, backend_for(value.device))
        else:
            key = self._logits(value, self.att_src)
            if target is None:
                query = key.new_zeros(sizes[1], self.heads)
            else:
                hidden = _linear("x", self.lin if shared else self.lin_dst, target, like)
                query = self._logits(hidden, self.att_dst)
        edge_key = None
        if edge_attr is not None and self.lin_edge is not None:
            edge_key = self._edge_logits(self._edge_features(edge_attr, graph, view, like))
        # GAT's score is GATv2's, with heads of one channel and a vector of ones.
        out, weights = self._attend(
            graph,
            view,
            bool(return_attention_weights),
            query=query,
            key=key,
            value=value,
            weight=key.new_ones(self.heads, 1),
            edge_key=edge_key,
            score=ADDITIVE,
            scale=float(self.negative_slope),
        )
        dtype = torch.promote_types(value.dtype, like.dtype)
        weights = None if weights is None else cast(weights, dtype)
        return self._finish(cast(out, dtype), weights, target, graph, view)

    @staticmethod
    def _sizes(source: Tensor, target: Tensor | None, edges: Any, size: Any) -> tuple[int, int]:
        edges = edges.graph if isinstance(edges, HoldsGraph) else edges
        stated = (None, None) if size is None else size
        if target is not None:
            targets = target.size(0)
        elif stated[1] is not None:
            targets = stated[1]
        else:
            targets = edges.num_targets if isinstance(edges, Graph) else source.size(0)
        sizes = (source.size(0), targets)
        if any(given is not None and given != n for given, n in zip(stated, sizes, strict=True)):
            raise ValueError(f"size is {tuple(size)}, but x has {sizes[0]} and {sizes[1]} rows")
        return sizes

    def _blocks(self, vectors: Tensor) -> Tensor:
        """`[K H, H C]`: its product with a row is `<row^h, vector^h>`, for `[K, H, C]` vectors."""
        wide = accumulator(vectors.dtype)
        eye = torch.eye(self.heads, dtype=wide, device=vectors.device).unsqueeze(2)
        return (eye * cast(vectors, wide).unsqueeze(1)).flatten(2).flatten(0, 1)

    def _logits(self, hidden: Tensor, vector: Tensor) -> Tensor:
        blocks = self._blocks(vector)
        with without_autocast(hidden.device):
            return F.linear(cast(hidden, blocks.dtype), blocks)

    def _edge_logits(self, features: Tensor) -> Tensor:
        lin = self.lin_edge
        if type(lin) is not pyg.Linear or lin._forward_pre_hooks or lin._forward_hooks:
            return self._logits(lin(features), self.att_edge)  # lazy, wrapped or watched
        weight = self._logits(lin.weight.T, self.att_edge)
        with without_autocast(features.device):
            return cast(features, weight.dtype) @ weight


class GATv2Conv(_FusedGAT, pyg.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv`. `edge_index` may also be a `Graph`."""

    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = x if isinstance(x, (tuple, list)) else (x, x)
        if not self._serves(source, target, edge_index):
            edges = _plain_edges(edge_index)
            return pyg.GATv2Conv.forward(self, x, edges, edge_attr, return_attention_weights)

        key = query = _linear("x", self.lin_l, source, self.att)
        if not (self.share_weights and target is source):
            query = _linear("x", self.lin_r, target, self.att)
        graph = as_graph(edge_index, None, (source.size(0), target.size(0)), source.device)
        view, edge_key = self._view(graph), None
        if edge_attr is not None:
            if self.lin_edge is None:
                raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
            edge_key = self.lin_edge(self._edge_features(edge_attr, graph, view, self.att))
        out, weights = self._attend(
            graph,
            view,
            bool(return_attention_weights),
            query=query,
            key=key,
            value=None,
            weight=self.att.squeeze(0),
            edge_key=edge_key,
            score=ADDITIVE,
            scale=float(self.negative_slope),
        )
        return self._finish(out, weights, target, graph, view)

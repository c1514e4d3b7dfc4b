"""What the three attention layers share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.utils.loop import compute_loop_attr

from ...core.arguments import check_features, check_probability
from ...core.layout import PER_SOURCE, View, smaller
from ...core.precision import cast, state_dtype
from ...core.private import child, parameter
from ...functional.segment_attention import may_differentiate
from ...functional.segment_sum import segment_sum, weighted_sum
from ...graph import Graph
from ...ops.dropout import draw_seed, drop
from ...ops.loop_features import loop_features
from ...reference.dropout import ATTENTION_STREAM
from ...reference.loop_features import LoopFeatures
from ...reference.segment_sum import SOURCES_TO_EDGES
from ..modules import LINEARS, as_built
from .base import DropIn
from .edges import is_adjacency, is_in_order
from .linked import Linked, find_linked
from .paths import Reason


def _kept(edges: Tensor, view: View) -> Tensor:
    """Which of the caller's edges and the new loops PyG keeps: it drops the caller's loops."""
    return F.pad(edges[0] != edges[1], (0, view.num_self), value=True)


class AttentionDropIn(DropIn):
    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        sizes = {"in_channels": width, "out_channels": width // heads, "heads": heads}
        return {**sizes, "edge_dim": edge_dim}

    def by_head(self, name: str, x: Tensor, what: str = "x") -> Tensor:
        """`linear`, for a module that gives each head its channels."""
        out, width = self.linear(name, x, what), self.heads * self.out_channels
        if out.shape[-1] != width:
            check_features(f"the output of {name}", out, ("N", width))
        return out

    def edge_weight(self, features: Tensor) -> Tensor | None:
        """That of `lin_edge`, if the features are narrow, so that attention can apply it."""
        weights, width = self.own_weights("lin_edge"), self.heads * self.out_channels
        if weights is None or weights[1] is not None or not 0 < 2 * features.shape[1] <= width:
            return None
        check_features("edge_attr", features, None, weights[0])
        return weights[0] if weights[0].shape == (width, features.shape[1]) else None

    def linked(self, graph: Graph, *maps: str) -> Linked | None:
        """The nodes with an edge, where the linear modules `maps` had best see those alone."""
        found = find_linked(graph, self.heads * self.out_channels)
        return found if found is not None and all(map(self.own_weights, maps)) else None

    def draw(self, like: Tensor) -> tuple[Tensor | None, float]:
        """The seed and the rate of this call's dropout."""
        if not (self.training and self.dropout):
            return None, 0.0
        return draw_seed(like.device), check_probability("dropout", self.dropout)

    def join_heads(self, out: Tensor) -> Tensor:
        return out if self.concat else out.unflatten(1, (self.heads, self.out_channels)).mean(1)


class GatDropIn(AttentionDropIn):
    """Self loops, residual and bias, as both of PyG's GAT layers treat them."""

    def why_stock(
        self, x: Any, edge_index: Any, edge_attr: Any = None, weighs: Any = None, *_: Any
    ) -> Reason:
        if is_adjacency(edge_index):
            if weighs:
                return "it returns its weights as a sparse matrix"
            if edge_attr is not None and self.add_self_loops:
                return "PyG refuses edge_attr beside a sparse matrix that is to get self loops"
        return super().why_stock(x, edge_index)

    def why_not_edges(self, x: Any, edge_index: Any) -> Reason:
        reason = super().why_not_edges(x, edge_index)
        if reason is None and self.add_self_loops and is_adjacency(edge_index):
            return None if is_in_order(edge_index) else "PyG merges the matrix's repeated entries"
        return reason

    def linked(self, graph: Graph, *maps: str) -> Linked | None:
        return None if self.add_self_loops else super().linked(graph, *maps)

    def view(self, graph: Graph) -> View:
        view = graph.view
        if not self.add_self_loops:
            return view.reading(PER_SOURCE)
        sources, targets = view.num_sources, view.num_targets
        loops: Any = smaller(sources, targets) if sources is not targets else sources
        return view.reading(PER_SOURCE, loops, 0, 1)

    def vector(self, name: str) -> Tensor:
        """An attention vector, `[1, H, C]`. PyG would broadcast one that heads share."""
        vector, shape = parameter(self, name), (1, self.heads, self.out_channels)
        if isinstance(vector, Tensor) and vector.shape == shape:
            return vector
        check_features(name, vector, None)
        sizes = zip(reversed(vector.shape), reversed(shape), strict=False)
        if vector.ndim > 3 or any(size not in (1, full) for size, full in sizes):
            check_features(name, vector, shape)
        return vector.expand(shape)

    def edges_by_head(self, features: Tensor, graph: Graph, view: View) -> Tensor:
        """`lin_edge` of `edge_features`. An edited module gets just the lines that PyG gives it."""
        if not self.add_self_loops or as_built(child(self, "lin_edge"), LINEARS) is not None:
            return self.by_head("lin_edge", features, "edge_attr")
        kept = _kept(graph.edge_index, view)
        lines = self.by_head("lin_edge", features[kept], "edge_attr")
        return lines.new_zeros(kept.shape[0], lines.shape[1]).index_put((kept,), lines)

    def edge_features(self, edge_attr: Tensor, graph: Graph, view: View, like: Tensor) -> Tensor:
        """The caller's features, then those that `fill_value` gives the new loops."""
        check_features("edge_attr", edge_attr, None, like)
        edge_attr = edge_attr.unsqueeze(1) if edge_attr.ndim == 1 else edge_attr
        lin = child(self, "lin_edge")
        width = lin.in_channels if type(lin) is Linear and lin.in_channels > 0 else "C"
        check_features("edge_attr", edge_attr, (view.num_edges, width))
        if not self.add_self_loops:
            return edge_attr
        if isinstance(fill := self.fill_value, str) and fill in ("mean", "add", "sum"):
            return loop_features(LoopFeatures(edge_attr, graph.buffer, view, fill == "mean"))[0]
        edges = graph.edge_index
        loop = edges[0] == edges[1]
        edge_attr = edge_attr.masked_fill(loop.unsqueeze(1), 0)
        edges = edges.masked_fill(loop, view.num_targets)  # to a spare node
        loops = compute_loop_attr(edges, edge_attr, view.num_targets + 1, False, fill)
        return torch.cat([edge_attr, cast(loops[: view.num_self], edge_attr.dtype)])

    def finish(
        self,
        found: tuple[Tensor, ...],
        inputs: Any,
        graph: Graph,
        x_target: Any,
        vector: Tensor,
        linked: Linked | None,
    ) -> Any:
        """The layer's result, from its attention's inputs and results."""
        out, view = found[0], inputs.view
        values = inputs.key if inputs.value is None else inputs.value
        dtype = state_dtype(values.dtype, vector.dtype)  # as PyG's, under autocast
        if inputs.return_weights:
            edges = graph.edge_index
            weights = cast(drop(found[1], inputs.seed, inputs.dropout, ATTENTION_STREAM), dtype)
            returned = weights
            if self.add_self_loops:
                kept = _kept(edges, view)
                loops = torch.arange(view.num_self, device=graph.device).expand(2, -1)
                edges, returned = torch.cat([edges, loops], 1)[:, kept], weights[kept]
                weights = torch.zeros_like(weights).index_put((kept,), returned)
            if may_differentiate(returned):
                values = segment_sum(values, graph, SOURCES_TO_EDGES, view)
                out = weighted_sum(weights, values, graph, view)
        out = self.join_heads(cast(out, dtype))
        out = out if linked is None else linked.spread(out)
        if x_target is not None and child(self, "res") is not None:
            out = out + self.linear("res", x_target)
        if (bias := parameter(self, "bias")) is not None:
            out = out + bias
        return (out, (edges, returned)) if inputs.return_weights else out

"""PyG's `HGTConv`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.arguments import check_device, check_features, check_indices
from ...core.precision import cast, state_dtype
from ...core.private import child
from ...functional.typed_product import check_ids, product_on
from ...graph import Graph, as_graph
from ...ops.row_graph import row_graph
from ...ops.segment_attention import dot_attention
from ...ops.signature import PLAIN
from ...reference.segment_attention import DotAttention
from ...reference.typed_product import row_view
from ..modules import LINEARS, as_built
from ..product import fast_linear
from .base import DropIn, is_matrix
from .paths import Reason

Features = dict[str, Tensor]
Edges = dict[tuple[str, str, str], Any]


class HGTConv(DropIn, pyg.HGTConv, stock=pyg.HGTConv):
    """`torch_geometric.nn.HGTConv`."""

    # propagate_type: (k: Tensor, q: Tensor, v: Tensor, edge_attr: Tensor)

    edge_data = ("edge_type",)

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        metadata = ["node"], [("node", str(kind), "node") for kind in range(relations)]
        return {"in_channels": width, "out_channels": width, "metadata": metadata, "heads": heads}

    def why_not_features(self, x: Any) -> Reason:
        for name in ("k_rel", "v_rel"):
            own = as_built(child(self, name), (pyg.HeteroLinear,))
            if not own or "weight" not in own or own.get("bias", 0) is not None:
                return f"its {name} is edited, or has a hook"
        return None if all(map(is_matrix, x.values())) else "x is not a dense matrix"

    def why_not_edges(self, x: Any, edge_index: Any) -> Reason:
        kinds = [self.edge_types_map.get(key, -1) for key in edge_index]
        if not kinds or min(kinds) < 0:
            return "there is no edge type, or one that the metadata lacks"
        if kinds != sorted(kinds):
            return "the edge types are not in the metadata's order, so PyG mixes up their weights"
        for (source, _, target), edges in edge_index.items():
            if source not in x or target not in x or not isinstance(edges, Tensor):
                return "an edge type lacks features, or its edges are no tensor"
            if (reason := super().why_not_edges((x[source], x[target]), edges)) is not None:
                return reason
        return None

    def forward(self, x_dict: Features, edge_index_dict: Edges) -> Features:
        if self.falls_back(x_dict, edge_index_dict):
            return self.stock.forward(self, x_dict, edge_index_dict)
        projected = self._maps("kqv_lin", x_dict, 3)
        sizes = {kind: parts[0].shape[0] for kind, parts in projected.items()}
        joined = [
            torch.cat(p) if len(p) > 1 else p[0] for p in zip(*projected.values(), strict=True)
        ]
        dtype = state_dtype(joined[0].dtype, self.k_rel.weight.dtype)  # as PyG's, under autocast
        key, query, value = (cast(lines, dtype) for lines in joined)
        graph = self._graph(edge_index_dict, sizes, key)

        # `p_rel` scales a relation's logits, so it goes into the keys' weight.
        absent = key.new_zeros(1, self.heads)
        priors = [
            self.p_rel["__".join(kind)] if kind in edge_index_dict else absent
            for kind in self.edge_types
        ]
        key = product_on(graph, key, self._blocks("k_rel") * torch.cat(priors)[:, :, None, None])
        value = product_on(graph, value, self._blocks("v_rel"))
        buffer, view = row_graph(graph.buffer, graph.view), row_view(graph.view)
        options = view, self.heads, (self.out_channels // self.heads) ** -0.5, False, 0.0, False
        (out,) = dot_attention(DotAttention(query, key, value, None, buffer, None, *options))

        parts = zip(sizes, out.split([*sizes.values()]) if len(sizes) > 1 else [out], strict=True)
        received = {kind: F.gelu(lines) for kind, lines in parts if kind in self.dst_node_types}
        found = self._maps("out_lin", received, 1)
        return {kind: self._skip(kind, found[kind][0], x_dict[kind]) for kind in received}

    def _maps(self, name: str, x_dict: Features, count: int) -> dict[str, Sequence[Tensor]]:
        """The call of a `HeteroDictLinear`, with each result in `count` parts."""
        module = child(self, name)
        if as_built(module, (pyg.HeteroDictLinear,)) is None:
            return {kind: out.chunk(count, 1) for kind, out in module(x_dict).items()}
        found: dict[str, Sequence[Tensor]] = {}
        for kind, lin in module.lins.items():
            if (x := x_dict.get(kind)) is None:
                continue
            own = as_built(lin, LINEARS)
            if not own or type(own.get("weight")) not in PLAIN or "bias" not in own:
                found[kind] = lin(x).chunk(count, 1)
                continue
            weight, bias = own["weight"], own["bias"]
            check_features(f"x_dict[{kind!r}]", x, ("N", weight.shape[1]), weight)
            biases = [None] * count if bias is None else bias.chunk(count)
            found[kind] = [
                fast_linear(x, *p) for p in zip(weight.chunk(count), biases, strict=True)
            ]
        return found

    def _blocks(self, name: str) -> Tensor:
        """`[relations, heads, C, C]`."""
        return child(self, name).weight.unflatten(0, (self.heads, -1)).transpose(0, 1)

    def _skip(self, kind: str, out: Tensor, x: Tensor) -> Tensor:
        if out.shape[1] != x.shape[1]:
            return out
        share = self.skip[kind].sigmoid()
        dtype = state_dtype(x.dtype, share.dtype)
        return torch.lerp(cast(x, dtype), cast(out, dtype), cast(share, dtype))

    def _graph(self, edges: Edges, sizes: dict[str, int], like: Tensor) -> Graph:
        """One graph, whose nodes are those of all types, one type after another."""
        lists, device, count = {}, like.device, len(self.edge_types)
        for kind, given in edges.items():
            name = f"edge_index_dict[{kind}]"
            lists[kind] = check_indices(name, self.read_edges(given)[0], (2, "E"))
            check_device(name, lists[kind], device)
        index, ids = torch.cat([*lists.values()], 1), torch.arange(count, device=device)
        types = torch.cat(
            [ids[self.edge_types_map[k]].expand(e.shape[1]) for k, e in lists.items()]
        )
        if len(sizes) > 1:
            place = {kind: at for at, kind in enumerate(sizes)}
            ends = [[place.get(kind[end], 0) for kind in self.edge_types] for end in (0, 2)]
            of_end = torch.tensor(ends, device=device)[:, types]
            limits = torch.stack([ids.new_full((), size) for size in sizes.values()])
            valid = (index >= 0) & (index < limits[of_end])
            index = (index + (limits.cumsum(0) - limits)[of_end]).where(valid, -1)
        try:
            return as_graph(index, types, (like.shape[0], like.shape[0]), device, count)
        except ValueError:  # the same fault, in the caller's terms
            for kind, ids in lists.items():
                check_ids(f"edge_index_dict[{kind}]", ids[0], "source id", sizes[kind[0]])
                check_ids(f"edge_index_dict[{kind}]", ids[1], "target id", sizes[kind[2]])
            raise

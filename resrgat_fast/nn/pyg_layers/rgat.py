"""PyG's `RGATConv`."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils.sparse import set_sparse_value

from ...backends import backend_of, is_free_to_choose
from ...core.arguments import check_features
from ...core.layout import PER_EDGE
from ...core.precision import cast, without_autocast, working_dtype
from ...core.private import child, parameter
from ...functional.segment_softmax import segment_softmax
from ...functional.segment_sum import segment_sum
from ...functional.typed_product import product_on, stacked
from ...graph import Graph
from ...ops.aggregate import weighted_sum
from ...ops.dropout import drop
from ...ops.rgat import rgat
from ...ops.typed_product import typed_product
from ...reference.aggregate import WeightedSum
from ...reference.dropout import ATTENTION_STREAM
from ...reference.rgat import Rgat, fold_query
from ...reference.segment_sum import ROWS_TO_EDGES
from ...reference.typed_product import nodes_and_types
from ..modules import read_linear
from .attention import AttentionDropIn
from .base import is_matrix, sides
from .edges import count_nodes, is_adjacency
from .paths import FASTER, Reason
from .relational import RelationalDropIn, as_state, from_bases

_MODS = ("additive", "scaled", "f-additive", "f-scaled")
_FEW_WEIGHTS = 2**17, 2**24  # on a CPU, and on a GPU


class RGATConv(RelationalDropIn, AttentionDropIn, pyg.RGATConv, stock=pyg.RGATConv):
    """`torch_geometric.nn.RGATConv`. `edge_index` may also be a `Graph` with types."""

    # propagate_type: (x: Tensor, edge_type: OptTensor, edge_attr: OptTensor)

    edge_data = ("edge_type", "edge_attr")

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {**super().example(width, heads, edge_dim, relations), "num_relations": relations}

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        """The last of `others` may say that the caller wants the weights."""
        if self.attention_mode != "additive-self-attention":
            return "its attention is multiplicative"
        if self.mod in _MODS:
            return f"its mod is {self.mod}"
        if not is_matrix(sides(x)[1]):
            return "x is not a dense matrix"
        if is_adjacency(edge_index) and edge_index.ndim != 2:
            return "the sparse matrix holds a vector for each edge"
        in_steps = isinstance(x, (tuple, list)) or (
            len(others) > 0 and isinstance(others[-1], bool)
        )
        if in_steps and is_free_to_choose() and self._copies_few_weights(sides(x)[1], edge_index):
            return FASTER
        return super().why_stock(x, edge_index, *others)

    def _copies_few_weights(self, target: Tensor, edges: Any) -> bool:
        """Whether PyG's copy of a weight for each edge costs less than `_in_steps` does."""
        if type(edges) is not Tensor or is_adjacency(edges) or self._is_within():
            return False
        width = self.heads * self.out_channels
        copied = edges.numel() // 2 * self.in_channels * width // (self.num_blocks or 1)
        return copied < _FEW_WEIGHTS[edges.is_cuda] + target.shape[0] * width

    def _is_within(self) -> bool:
        return self.attention_mechanism == "within-relation"

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.falls_back(x, edge_index, edge_type, edge_attr, return_attention_weights):
            others = edge_type, edge_attr, size, return_attention_weights
            return self.run_stock(x, edge_index, *others)
        (source, target), weighs = sides(x), isinstance(return_attention_weights, bool)
        sizes = count_nodes(source, target, edge_index, size)
        graph = self.typed_graph(edge_index, edge_type, sizes, source)
        weight = parameter(self, "weight" if self.num_bases is None else "basis")
        paired, source, bias = source is not x, as_state(source, weight), parameter(self, "bias")
        if self.num_bases is not None:
            weight = from_bases(parameter(self, "att"), weight)
        (weight, blocks), dtype = stacked(cast(weight, source.dtype)), source.dtype
        q, k = cast(self._vectors("q"), dtype), cast(self._vectors("k"), dtype)
        of_edge = None if edge_attr is None else cast(self._edge_logits(edge_attr, graph), dtype)
        backend, (seed, dropout) = backend_of(source), self.draw(source)
        tensors = source, weight, q, k, of_edge, bias if self.concat else None, graph.buffer, seed
        options = blocks, self.heads, float(self.negative_slope), dropout
        inputs = Rgat(*tensors, graph.view, *options, working_dtype(source, backend))
        if weighs or paired or self._is_within():
            out, alpha = self._in_steps(inputs, as_state(target, weight), graph)
        else:
            (out,) = rgat(inputs, backend)
        if not self.concat:
            out = self.join_heads(out) if bias is None else self.join_heads(out) + bias
        if not weighs:
            return out
        if is_adjacency(edge_index):
            return out, (set_sparse_value(edge_index, alpha), alpha)
        return out, (edge_index if isinstance(edge_index, Tensor) else graph.edge_index, alpha)

    def _vectors(self, name: str) -> Tensor:
        vectors, shape = parameter(self, name), (self.heads * self.out_channels, self.heads)
        if vectors.shape != shape:
            check_features(name, vectors, shape)
        return vectors

    def _edge_logits(self, edge_attr: Tensor, graph: Graph) -> Tensor:
        if (lin := child(self, "lin_edge")) is None:
            raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
        check_features("edge_attr", edge_attr, None, e := self._vectors("e"))
        edge_attr = edge_attr.unsqueeze(1) if edge_attr.ndim == 1 else edge_attr
        check_features("edge_attr", edge_attr, (graph.num_edges, "C"))
        weights = read_linear(lin, self.heads * self.out_channels, edge_attr.shape[1], False)
        lines = self.by_head("lin_edge", edge_attr, "edge_attr") if weights is None else edge_attr
        with without_autocast(e.device):
            return cast(lines, e.dtype) @ (e if weights is None else weights[0].T @ e)

    def _in_steps(self, inputs: Rgat, target: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        """The op, with its weights as a tensor of their own."""
        (value,) = typed_product(inputs.values())
        with without_autocast(target.device):
            key, folded = value @ inputs.k, fold_query(inputs.weight, inputs.q, inputs.blocks)
        logits = product_on(graph, target, folded, PER_EDGE) + segment_sum(
            key, graph, ROWS_TO_EDGES
        )
        logits = logits if inputs.edge_logits is None else logits + inputs.edge_logits
        logits, relations = F.leaky_relu(logits, inputs.slope), self.num_relations
        if self._is_within():
            node, kind = nodes_and_types(graph.buffer, graph.view.reading(PER_EDGE))
            pairs = graph.num_targets * relations
            alpha = segment_softmax(logits, node * relations + kind, num_nodes=pairs)
        else:
            alpha = segment_softmax(logits, graph)
        kept = drop(alpha, inputs.seed, inputs.dropout, ATTENTION_STREAM)
        heads = zip(value.chunk(self.heads, 1), kept.chunk(self.heads, 1), strict=True)
        sums = [weighted_sum(WeightedSum(*head, graph.buffer, graph.view))[0] for head in heads]
        out = torch.cat(sums, 1)
        return out if inputs.bias is None else out + inputs.bias, alpha

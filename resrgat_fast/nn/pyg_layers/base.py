"""What every drop-in shares: the registry, and the choice between the kernels and PyG's code."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import SumAggregation

from ...backends import is_free_to_choose
from ...core.arguments import check_features
from ...core.private import Explainable, child
from ...graph import Graph, HoldsGraph, as_graph
from ...ops.signature import PLAIN
from ..modules import LINEARS, Kinds, as_built, watch_steps, why_propagate
from ..product import fast_linear
from .edges import as_pyg_edges, count_nodes, entries, is_adjacency, why_not_adjacency
from .paths import FASTER, Reason, Removable, note

# PyG's class, and ours. `accelerate`, `check`, the tests and the benchmarks all read it.
DROP_INS: dict[type, type["DropIn"]] = {}


def is_matrix(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout is torch.strided and tensor.ndim == 2


def sides(x: Any) -> tuple[Any, Any]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


class DropIn(Explainable):
    """Subclass it with `stock=`, before that class of PyG's. It holds no state of its own, so
    `accelerate` only changes an object's class.

    PyG reads the `_type` comments in a subclass to generate its own path.
    """

    stock: ClassVar[Any]
    edge_data: ClassVar[tuple[str, ...]] = ("edge_attr",)  # keywords of `forward`; or "edge_type"
    aggregations: ClassVar[Kinds] = (SumAggregation,)  # those that the layer's kernels compute
    # What the values of a sparse matrix are to PyG's layer. With None, it runs that call itself.
    matrix_values: ClassVar[Literal["edge_weight", "edge_attr", "edge_type", None]] = "edge_attr"
    few_edges: ClassVar[tuple[int, int]] = (0, 0)  # PyG is faster below: on a CPU, and on a GPU

    def __init_subclass__(cls, stock: type | None = None) -> None:
        super().__init_subclass__()
        if stock is not None:
            cls.stock, DROP_INS[stock] = stock, watch_steps(cls)

    def __repr__(self) -> str:
        return f"{super().__repr__()} [resrgat_fast]"

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        """The constructor's arguments for a layer from `width` to `width` channels."""
        raise NotImplementedError

    def falls_back(self, x: Any, edge_index: Any, *others: Any) -> bool:
        """Whether this call goes to `run_stock`. It records the answer, so `forward` asks once."""
        reason: Reason = FASTER
        if not (is_free_to_choose() and self.stock_is_faster(x, edge_index)):
            reason = self.why_stock(x, edge_index, *others)
        note(self, reason)
        return reason is not None

    def stock_is_faster(self, x: Any, edge_index: Any) -> bool:
        """Asked only in eager calls on the default backend, before any argument is checked."""
        if type(edge_index) is not Tensor or edge_index.layout is not torch.strided:
            return False
        few = self.few_edges[0] if edge_index.is_cpu else self.few_edges[1] * edge_index.is_cuda
        return edge_index.numel() < 2 * few

    def why_stock(self, x: Any, edge_index: Any, *others: Any) -> Reason:
        """Why the kernels cannot run this call, or None. A layer adds its own reasons."""
        if self.flow != "source_to_target":
            return Removable(f"its flow is {self.flow}", "flip the edges and use the default flow")
        if self.node_dim != 0 and self.node_dim != -2:
            return f"its node_dim is {self.node_dim}"
        if child(self, "aggr_module") is None:
            return "it has no aggregation"
        if (reason := self.why_not_features(x)) is None:
            reason = self.why_not_edges(x, edge_index)
        return why_propagate(self, self.aggregations) if reason is None else reason

    def why_not_features(self, x: Any) -> Reason:
        source, target = sides(x)
        if is_matrix(source) and (target is None or target is source or is_matrix(target)):
            return None
        return "x is not a dense matrix"

    def why_not_edges(self, x: Any, edge_index: Any) -> Reason:
        if not isinstance(edge_index, Tensor):
            if isinstance(edge_index, (Graph, HoldsGraph)):
                return None
            remedy = "pass them as an edge_index tensor"
            return Removable(f"the edges are a {type(edge_index).__name__}", remedy)
        if edge_index.layout is torch.strided:
            if isinstance(edge_index, EdgeIndex) and _lacks_targets(x):
                return "only the EdgeIndex says how many targets there are"
            return None
        source, target = sides(x)
        if self.matrix_values is None or source is None:
            return "the edges are a sparse matrix"
        if self.matrix_values == "edge_weight":
            if not self.fuse:
                return "its aggregation is a module, so PyG does not multiply by the sparse matrix"
            if edge_index.dtype != source.dtype or edge_index.ndim != 2:
                return "the sparse matrix does not hold one weight of the dtype of x for each edge"
        return why_not_adjacency(edge_index, source, target)

    def run_stock(self, x: Any, edges: Any, *others: Any) -> Any:
        """PyG's `forward`. A layer with types takes `edge_type` first among `others`."""
        if type(edges) is not Tensor:
            graph = edges.graph if isinstance(edges, HoldsGraph) else edges
            if isinstance(graph, Graph) and "edge_type" in self.edge_data and others[0] is None:
                others = graph.edge_type, *others[1:]
            edges = as_pyg_edges(graph, _lacks_targets(x))
        return self.stock.forward(self, x, edges, *others)

    def read_edges(self, edge_index: Any, data: Tensor | None = None) -> tuple[Any, Tensor | None]:
        """Edges that `as_graph` takes, and the argument that `matrix_values` names.

        The values of a sparse matrix stand in for that argument by PyG's rules: weights always,
        and types or vectors of features where the caller gave none.
        """
        if not is_adjacency(edge_index):
            return edge_index, data
        edge_index, values = entries(edge_index)
        if self.matrix_values == "edge_weight":
            return edge_index, values
        unused = data is not None or (self.matrix_values == "edge_attr" and values.ndim == 1)
        return edge_index, data if unused else values

    def read_graph(
        self, x: Any, edge_index: Any, data: Tensor | None = None, size: Any = None
    ) -> tuple[Graph, Tensor | None]:
        """`read_edges`, and then the graph of a layer without types."""
        source, target = sides(x)
        sizes = count_nodes(source, target, edge_index, size)
        edge_index, data = self.read_edges(edge_index, data)
        return as_graph(edge_index, None, sizes, source.device), data

    def own_weights(self, name: str) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias of a linear submodule that is as it was built."""
        own = as_built(child(self, name), LINEARS)
        if own and type(own.get("weight")) in PLAIN and "bias" in own:
            return own["weight"], own["bias"]
        return None

    def linear(self, name: str, x: Tensor, what: str = "x") -> Tensor:
        """The call of the submodule `name` on `x`, which errors call `what`."""
        if (weights := self.own_weights(name)) is None:
            check_features(what, x, ("N", "C"))
            return child(self, name)(x)
        check_features(what, x, None, weights[0])
        if x.shape[-1] != weights[0].shape[-1]:
            check_features(what, x, ("N", weights[0].shape[-1]))
        return fast_linear(x, *weights)


def _lacks_targets(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and x[1] is None

"""What every drop-in shares: the registry, and the choice between the kernels and PyG's code."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from ...core.arguments import check_features
from ...core.private import Explainable, child
from ...graph import Graph, HoldsGraph
from ...ops.signature import PLAIN
from ..modules import LINEARS, as_built, watch_steps, why_propagate

# PyG's class, and ours. `accelerate`, `check`, the tests and the benchmarks all read it.
DROP_INS: dict[type, type["DropIn"]] = {}


def _is_matrix(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout is torch.strided and tensor.ndim == 2


class DropIn(Explainable):
    """Subclass it with `stock=`, before that class of PyG's. It holds no state of its own, so
    `accelerate` only changes an object's class.

    PyG reads the `_type` comments in a subclass to generate its own path.
    """

    stock: ClassVar[Any]
    edge_data: ClassVar[tuple[str, ...]] = ("edge_attr",)  # keywords of `forward`; or "edge_type"

    def __init_subclass__(cls, stock: type | None = None) -> None:
        super().__init_subclass__()
        if stock is not None:
            cls.stock, DROP_INS[stock] = stock, watch_steps(cls)

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        """The constructor's arguments for a layer from `width` to `width` channels."""
        raise NotImplementedError

    def why_stock(self, x: Any, edge_index: Any, edge_attr: Tensor | None = None) -> str | None:
        """Why PyG's own code would run this call, or None if the kernels would."""
        if self.flow != "source_to_target":
            return f"its flow is {self.flow}"
        source, target = x if isinstance(x, (tuple, list)) else (x, None)
        if not _is_matrix(source) or not (target is None or _is_matrix(target)):
            return "x is not a dense matrix"
        dense = isinstance(edge_index, Tensor) and edge_index.layout is torch.strided
        if not dense and not isinstance(edge_index, (Graph, HoldsGraph)):
            return "the edges are a sparse matrix"
        if child(self, "aggr_module") is None:
            return "it has no aggregation"
        return why_propagate(self)

    def run_stock(self, x: Any, edges: Any, *others: Any) -> Any:
        edges = edges.graph if isinstance(edges, HoldsGraph) else edges
        if isinstance(edges, Graph):
            edges = edges.edge_index
        elif isinstance(edges, EdgeIndex):  # PyG would trust its claim to be sorted
            edges = edges.as_tensor()
        return self.stock.forward(self, x, edges, *others)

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
        return torch.nn.functional.linear(x, *weights)

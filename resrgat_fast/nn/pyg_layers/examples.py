"""Any drop-in, built and called in one way. `check`, the tests and the benchmarks use it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric.nn import HGTConv

from .base import DropIn

NODE = "node"  # the one node type of a layer that takes dictionaries


class Example(NamedTuple):
    """A layer from `width` to `width` channels. With `edge_dim`, it reads features or weights."""

    kind: type[DropIn]
    width: int
    heads: int
    edge_dim: int | None
    relations: int

    def ours(self) -> Any:
        return self.kind(**self.kind.example(*self[1:]))

    def stock(self) -> Any:
        return self.kind.stock(**self.kind.example(*self[1:]))

    @property
    def typed(self) -> bool:
        return "edge_type" in self.kind.edge_data

    @property
    def takes_dictionaries(self) -> bool:
        return self.kind.stock is HGTConv

    @property
    def attr_width(self) -> int | None:
        """That of the `edge_attr` that `arguments` needs, or None."""
        if self.edge_dim is None:
            return self.width if getattr(self.kind, "needs_edge_attr", False) else None
        return self.edge_dim if reads_edge_attr(self.kind) else None

    def arguments(
        self, x: Any, edges: Any, edge_type: Tensor | None, edge_attr: Tensor | None
    ) -> tuple[Any, ...]:
        """Those of `forward`, ours or PyG's. Weights are made from `edge_attr`."""
        if self.takes_dictionaries:
            return self.dictionaries(x, [edges[:, edge_type == r] for r in range(self.relations)])
        data = {"edge_type": edge_type, "edge_attr": edge_attr, "edge_weight": None}
        if "edge_weight" in self.kind.edge_data and edge_attr is not None:
            data["edge_weight"] = edge_attr[:, 0].sigmoid() + 0.5
        return x, edges, *[data[name] for name in self.kind.edge_data]

    def dictionaries(self, x: Tensor, edges_by_type: list[Tensor]) -> tuple[Any, ...]:
        return {NODE: x}, {(NODE, str(r), NODE): edges for r, edges in enumerate(edges_by_type)}


def reads_edge_attr(kind: type[DropIn]) -> bool:
    """Whether an `edge_dim` changes its example."""
    return "edge_attr" in kind.edge_data or "edge_weight" in kind.edge_data


def features_of(out: Any) -> Tensor:
    """The node features that a call returned."""
    return out[NODE] if isinstance(out, dict) else out

"""What the layers with a weight for each relation share."""

from typing import Any

from torch import Tensor

from ...core.arguments import check_features
from ...core.precision import cast, state_dtype, without_autocast
from ...graph import Graph, as_graph
from .base import DropIn


class RelationalDropIn(DropIn):
    matrix_values = "edge_type"

    def typed_graph(
        self, edge_index: Any, edge_type: Tensor | None, sizes: tuple[int, int], like: Tensor
    ) -> Graph:
        edges, edge_type = self.read_edges(edge_index, edge_type)
        return as_graph(edges, edge_type, sizes, like.device, self.num_relations)


def from_bases(shares: Tensor, bases: Tensor) -> Tensor:
    """`[R, C, D]`, from `[R, B]` and `[B, C, D]`."""
    with without_autocast(bases.device):
        return (shares @ bases.flatten(1)).unflatten(1, bases.shape[1:])


def as_state(x: Tensor, weight: Tensor) -> Tensor:
    """Checks features against a weight, dense or in blocks. Under autocast they take its dtype."""
    depth = weight.shape[-2] * (weight.shape[1] if weight.ndim == 4 else 1)
    check_features("x", x, None, weight)
    if x.shape[1] != depth:
        check_features("x", x, ("N", depth))
    return cast(x, state_dtype(x.dtype, weight.dtype))

"""What the layers share that sum, or average, a line for each source."""

from typing import Any, ClassVar

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from ...core.layout import PER_SOURCE
from ...core.precision import autocasting
from ...core.private import child, num_entries
from ...graph import Graph
from ...ops.aggregate import weighted_sum
from ...reference.aggregate import MEAN, SUM, WeightedSum
from .base import DropIn, is_matrix, sides
from .edges import is_adjacency
from .paths import Reason, Removable

FEW_ENTRIES = 8000  # of a sparse matrix


class SummingDropIn(DropIn):
    edge_data: ClassVar[tuple[str, ...]] = ()
    matrix_values = "edge_weight"
    few_channels: ClassVar[int] = 0  # for `is_narrow`

    @classmethod
    def example(
        cls, width: int, heads: int, edge_dim: int | None, relations: int
    ) -> dict[str, Any]:
        return {"in_channels": width, "out_channels": width}

    def stock_is_faster(self, x: Any, edge_index: Any) -> bool:
        """PyG's product with a sparse matrix needs no sort. Only its backward on a CPU is slow."""
        if not is_adjacency(edge_index):
            narrow = is_narrow(x, edge_index, self.few_channels)
            return narrow or super().stock_is_faster(x, edge_index)
        if not (edge_index.is_cpu and torch.is_grad_enabled()):
            return True
        is_differentiated = edge_index.requires_grad or self.sums_learned(sides(x)[0])
        return not is_differentiated or num_entries(edge_index) < FEW_ENTRIES

    def sums_learned(self, source: Any) -> bool:
        """Whether the lines that PyG sums need a gradient."""
        return getattr(source, "requires_grad", False)

    def sum_sources(self, values: Tensor, weight: Tensor | None, graph: Graph) -> Tensor:
        norm = MEAN if type(child(self, "aggr_module")) is pyg.MeanAggregation else SUM
        view, weight = graph.view.reading(PER_SOURCE), None if weight is None else weight[:, None]
        return weighted_sum(WeightedSum(values, weight, graph.buffer, view, norm))[0]


def is_narrow(x: Any, edge_index: Any, channels: int) -> bool:
    """Whether raw edges carry so few channels that sorting them costs more than PyG's sum."""
    source = sides(x)[0]
    return type(edge_index) is Tensor and is_matrix(source) and source.shape[1] <= channels


def why_promoted(name: str, tensor: object, x: Tensor) -> Reason:
    """PyG lets a tensor that meets no weight have any dtype, and promotes the result."""
    if not isinstance(tensor, Tensor) or tensor.dtype is x.dtype:
        return None
    if autocasting(x.device) and tensor.is_floating_point() and tensor.dtype.itemsize <= 4:
        return None
    return Removable(f"{name} is {tensor.dtype}, but x is {x.dtype}", "give both one dtype")

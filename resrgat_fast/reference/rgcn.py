"""PyG's `RGCNConv`: a product by type, then a sum by target.

    out_v = sum over edges e into v of share_e x_source(e) weight[type(e)] + x_v root + bias

The share is 1, or for a mean, one over the number of edges of that type into `v`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape, View
from .edges import ROWS, TARGETS, TYPES, of_each_edge, sum_by
from .typed_product import TypedProduct, typed_product


class Rgcn(NamedTuple):
    x: Tensor
    weight: Tensor  # as for `TypedProduct`
    root: Tensor | None  # only where the sources are the targets
    bias: Tensor | None  # only with `root`
    graph: Ids
    view: View
    blocks: int
    mean: bool
    dtype: torch.dtype

    def product(self) -> TypedProduct:
        return TypedProduct(self.x, self.weight, self.graph, self.view, self.blocks, self.dtype)

    def shapes(self) -> tuple[Shape, ...]:
        (sources, depth), weight = self.product().shapes()
        nodes, width = sources if self.root is None else self.view.num_targets, weight[2]
        assert self.root is None or nodes == sources
        return (nodes, depth), weight, (depth, width * self.blocks), (width * self.blocks,)


def mean_shares(graph: Tensor, view: View, dtype: torch.dtype) -> Tensor:
    """`[E, 1]`: one over the number of edges that have each edge's target and type."""
    pair = of_each_edge(TARGETS, graph, view).long() * view.num_types
    pair = pair + of_each_edge(TYPES, graph, view)
    counts = sum_by(torch.ones_like(pair), pair, view.num_targets * view.num_types)
    return counts.index_select(0, pair).to(dtype).reciprocal().unsqueeze(1)


def rgcn(inputs: Rgcn) -> tuple[Tensor, ...]:
    x, graph, view = inputs.x, inputs.graph, inputs.view
    messages = typed_product(inputs.product())[0].index_select(0, of_each_edge(ROWS, graph, view))
    if inputs.mean:
        messages = messages * mean_shares(graph, view, x.dtype)
    out = sum_by(messages, of_each_edge(TARGETS, graph, view), view.num_targets)
    if inputs.root is not None:
        out = out + x @ inputs.root
    return (out if inputs.bias is None else out + inputs.bias,)

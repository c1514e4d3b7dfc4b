"""A product by type: each line of a graph multiplies a node's features by the weight of its type.

    out[l] = x[node(l)] weight[type(l)]

Under `PER_ROW` a line is a row, and reads its source. Under `PER_EDGE` it is an edge, and reads its
target. The weight is block-diagonal: `weight[t]` stacks `blocks` matrices, each of which maps its
share of the channels. With one block it is dense.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_ROW, Ids, Shape, View
from ..core.private import is_recorded, needs_standard_ops
from .edges import TARGETS, TYPES, message_lines, of_each_edge


class TypedProduct(NamedTuple):
    x: Tensor
    weight: Tensor  # [types, inputs, outputs / blocks]
    graph: Ids
    view: View  # typed, with no self edges
    blocks: int
    dtype: torch.dtype  # of the factors; the result has that of `x`

    def shapes(self) -> tuple[Shape, ...]:
        view, weight = self.view, self.weight
        depth = self.x.shape[-1] // self.blocks * self.blocks
        nodes = view.num_sources if view.lines == PER_ROW else view.num_targets
        return (nodes, depth), (max(weight.shape[0], view.num_types), depth, weight.shape[-1])


def nodes_and_types(graph: Tensor, view: View) -> tuple[Tensor, Tensor]:
    """Of each line, as int64."""
    if view.lines == PER_ROW:
        node, kind = message_lines(graph, view, 1)
    else:
        node, kind = of_each_edge(TARGETS, graph, view), of_each_edge(TYPES, graph, view)
    return node.long(), kind.long()


def typed_product(inputs: TypedProduct) -> tuple[Tensor, ...]:
    graph, blocks = inputs.graph, inputs.blocks
    node, kind = nodes_and_types(graph, inputs.view)
    x, weight = (t.unflatten(1, (blocks, t.size(1) // blocks)) for t in inputs[:2])
    if needs_standard_ops() or is_recorded() or type(graph) is not Tensor or graph.is_meta:
        # No shape may follow from the ids, so every node meets every type.
        every = torch.einsum("nbc,tbcd->ntbd", x, weight).flatten(2).flatten(0, 1)
        return (every.index_select(0, node * weight.size(0) + kind),)
    order, counts = kind.argsort(stable=True), kind.bincount(minlength=weight.size(0))
    groups = x.index_select(0, node[order]).transpose(0, 1).split(counts.tolist(), 1)
    out = torch.cat([group @ matrix for group, matrix in zip(groups, weight, strict=True)], 1)
    return (out.transpose(0, 1).flatten(1).index_select(0, order.argsort()),)

"""A product by type: each line of a graph multiplies a node's features by the weight of its type.

    out[l] = x[node(l)] weight[type(l)]

Under `PER_ROW` a line is a row, and reads its source. Under `PER_EDGE` it is an edge, and reads its
target. The weight is block-diagonal: `weight[t]` stacks `blocks` matrices, each of which maps its
share of the channels. With one block it is dense.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_ROW, PER_SOURCE, Ids, Shape, View
from ..core.private import is_compiling, needs_standard_ops
from .edges import ROWS, TARGETS, TYPES, message_lines, of_each_edge, sum_by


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


def row_view(view: View) -> View:
    """That of the graph whose sources are the rows of this one."""
    sizes = view.num_rows, view.num_targets, view.num_edges, 0, 0, 0
    return View(*sizes, view.max_in_degree, view.max_out_degree, PER_SOURCE)


def row_graph(graph: Tensor, view: View) -> Tensor:
    """That graph's edges, unsorted."""
    return torch.stack([of_each_edge(end, graph, view).long() for end in (ROWS, TARGETS, TARGETS)])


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
    if needs_standard_ops() or is_compiling():  # with no sort, every node meets every type
        every = torch.einsum("nbc,tbcd->ntbd", x, weight).flatten(2).flatten(0, 1)
        return (every.index_select(0, node * weight.size(0) + kind),)
    place, type_of_tile, height = _tiles(kind, weight.size(0))
    tiles = sum_by(x.index_select(0, node), place, len(type_of_tile) * height)
    tiles = tiles.unflatten(0, (len(type_of_tile), height))
    out = torch.einsum("tlbc,tbcd->tlbd", tiles, weight.index_select(0, type_of_tile))
    return (out.flatten(2).flatten(0, 1).index_select(0, place),)


def _tiles(kind: Tensor, types: int) -> tuple[Tensor, Tensor, int]:
    """Deals lines into tiles of one type, so that a weight is copied for a tile and not for a line.

    Returns each line's place, each tile's type, and the lines in a tile. No size depends on an id.
    """
    lines, ones = len(kind), torch.ones_like(kind)
    height = min(max(lines // (4 * types), 1), 128)
    counts, (in_order, order) = sum_by(ones, kind, types), kind.sort(stable=True)
    spare = -counts % height
    place = ones.cumsum(0) - 1 + (spare.cumsum(0) - spare).index_select(0, in_order)
    type_of_tile = kind.new_zeros((lines + types * (height - 1)) // height)
    type_of_tile = type_of_tile.scatter(0, place // height, in_order)
    return ones.scatter(0, order, place), type_of_tile, height

"""k-hop propagation: each edge's value goes, weighted by type and hop, to the nodes downstream."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape, View
from ..core.private import is_compiling
from .edges import message_lines, sum_by
from .hops import owners


class KHop(NamedTuple):
    """`graph` holds the reversed edges, so its rows are the distinct (target, type) pairs."""

    values: Tensor  # the sum over each row's edges; float32 or float64
    weight: Tensor  # by type and hop, of the same dtype
    ptr: Ids  # these three as in `Hops`
    node: Ids
    distance: Ids
    graph: Ids
    view: View
    max_hops: int
    longest: int  # an upper bound on the length of a list

    def shapes(self) -> tuple[Shape, ...]:
        types = max(self.weight.shape[0], self.view.num_types)
        return (self.view.num_rows, self.values.shape[-1]), (types, self.max_hops)


class KHopTypes(NamedTuple):
    values: Tensor  # by type; float32 or float64
    weight: Tensor  # by type and hop, of the same dtype
    counts: Ids  # as in `Hops`

    def shapes(self) -> tuple[Shape, ...]:
        _, types, max_hops = self.counts.shape
        types = max(self.weight.shape[0], types)
        return (types, self.values.shape[-1]), (types, max_hops)


def khop_propagate(inputs: KHop) -> tuple[Tensor, ...]:
    """`out[i] = sum of weight[type(row), distance(j, i)] * values[row]`, over the rows of all j."""
    values, weight, _, node, distance, graph, view, _, _ = inputs
    nodes, max_hops = view.num_sources, weight.size(1)
    origin, row_type = message_lines(graph, view, weight.size(0))
    weighted = weight.index_select(0, row_type).unsqueeze(2) * values.unsqueeze(1)
    sent = sum_by(weighted, origin, nodes).flatten(0, 1)  # by origin and distance
    line, receiver = node[0].long() * max_hops + distance[0].long(), owners(distance[0])
    if is_compiling() or torch.jit.is_tracing():
        return (sum_by(sent.index_select(0, line), receiver, nodes),)
    size = max(len(sent), 1)  # in pieces, so that no tensor has a line for every pair
    pieces = zip(line.split(size), receiver.split(size), strict=True)
    return (sum(sum_by(sent.index_select(0, i), to, nodes) for i, to in pieces),)  # type: ignore[return-value]


def khop_propagate_types(inputs: KHopTypes) -> tuple[Tensor, ...]:
    """`out[i] = sum of counts[i, r, k] * weight[r, k] * values[r]`, over the counts above 0."""
    counts = inputs.counts.to(inputs.values.dtype)
    types = torch.arange(counts.size(1), device=counts.device)
    values, weight = inputs.values.index_select(0, types), inputs.weight.index_select(0, types)
    share = (counts * weight).where(counts > 0, 0.0).sum(2)
    # In the product, a value that is not finite would also spoil the nodes that it never reaches.
    finite = values.isfinite()
    spoiled = counts.sum(2) @ (~finite).to(values.dtype) > 0
    return ((share @ values.where(finite, 0.0)).masked_fill(spoiled, torch.nan),)

"""A sum by target of weighted, rectified or gated messages. Edge `e` runs from `j` to `i`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import PER_SOURCE, Ids, Shape, View
from .edges import ROWS, SOURCES, TARGETS, of_each_edge, sum_by

# What a weighted message is divided by: 1; the number of edges into `i`; or, as in a GCN,
# `sqrt(degree[i] * degree[j])`, where a degree sums their weights. For 0, the message is 0.
SUM, MEAN, SYMMETRIC = range(3)


class WeightedSum(NamedTuple):
    """`weight[e] * values[line(e)]`, with a line for each source or each row.

    Only `SYMMETRIC` takes a view with self edges. They weigh `self_weight`; but where the view
    drops a node's loops, its self edge takes the weight of the last.
    """

    values: Tensor
    weight: Tensor | None  # [E, 1]
    graph: Ids
    view: View
    norm: int = SUM
    self_weight: float = 1.0

    def shapes(self) -> tuple[Shape, ...]:
        view = self.view
        lines = view.num_sources if view.lines == PER_SOURCE else view.num_rows
        return (lines, self.values.shape[-1]), (view.num_edges, 1)


class RectifiedSum(NamedTuple):
    """`relu(values[j] + edge_map @ edge[e] + edge_bias)`. Without a map, `edge` is as wide."""

    values: Tensor
    edge: Tensor
    edge_map: Tensor | None
    edge_bias: Tensor | None
    graph: Ids
    view: View

    def shapes(self) -> tuple[Shape, ...]:
        width = self.values.shape[-1]
        return (self.view.num_sources, width), *_edge_shapes(self, width), (width,)


class GatedSum(NamedTuple):
    """`sigmoid(target_gate[i] + source_gate[j] + a) * (values[j] + b)`.

    `a` and `b` are the halves of `edge_map @ edge[e]`, or of `edge[e]` itself, or 0.
    """

    values: Tensor
    source_gate: Tensor
    target_gate: Tensor
    edge: Tensor | None
    edge_map: Tensor | None
    graph: Ids
    view: View

    def shapes(self) -> tuple[Shape, ...]:
        view, width = self.view, self.values.shape[-1]
        sources, targets = (view.num_sources, width), (view.num_targets, width)
        return sources, sources, targets, *_edge_shapes(self, 2 * width)


def _edge_shapes(inputs: RectifiedSum | GatedSum, width: int) -> tuple[Shape, Shape]:
    depth = width if inputs.edge_map is None else inputs.edge_map.shape[-1]
    return (inputs.view.num_edges, depth), (width, depth)


def weighted_sum(inputs: WeightedSum) -> tuple[Tensor, ...]:
    values, weight, graph, view, norm, _ = inputs
    line = of_each_edge(SOURCES if view.lines == PER_SOURCE else ROWS, graph, view)
    target, targets = of_each_edge(TARGETS, graph, view), view.num_targets
    ones = values.new_ones(view.num_edges, 1)
    weight = ones if weight is None else weight
    if norm == SYMMETRIC:
        return (_symmetric_sum(inputs, weight, line, target),)
    out = sum_by(values.index_select(0, line) * weight, target, targets)
    return (out / sum_by(ones, target, targets).clamp(min=1) if norm == MEAN else out,)


def _symmetric_sum(inputs: WeightedSum, weight: Tensor, source: Tensor, target: Tensor) -> Tensor:
    values, nodes = inputs.values, inputs.values.shape[0]
    if inputs.view.num_self:
        own = values.new_full((nodes, 1), inputs.self_weight)
        if inputs.view.drop_loops:
            is_loop = source == target
            own = _last_loops(weight, is_loop, target, own)
            weight = weight.masked_fill(is_loop.unsqueeze(1), 0)
        selves = torch.arange(nodes, device=values.device)
        source, target = torch.cat([source, selves]), torch.cat([target, selves])
        weight = torch.cat([weight, own])
    degree = sum_by(weight, target, nodes)
    scale = degree.masked_fill(degree == 0, 1).rsqrt().masked_fill(degree == 0, 0)
    return sum_by((values * scale).index_select(0, source) * weight, target, nodes) * scale


def _last_loops(weight: Tensor, is_loop: Tensor, target: Tensor, own: Tensor) -> Tensor:
    """The weight of each node's last loop, or `own`. As in PyG, each loop gets that gradient."""
    nodes = own.shape[0]
    loops = (torch.arange(weight.shape[0], device=weight.device) + nodes) * is_loop
    last = torch.arange(nodes, device=own.device).scatter_reduce(0, target.long(), loops, "amax")
    every = sum_by(weight.where(is_loop.unsqueeze(1), 0), target, nodes)
    return torch.cat([own, weight.detach()]).index_select(0, last) + (every - every.detach())


def rectified_sum(inputs: RectifiedSum) -> tuple[Tensor, ...]:
    values, edge, edge_map, edge_bias, graph, view = inputs
    edge = edge if edge_map is None else F.linear(edge, edge_map)
    values = values if edge_bias is None else values + edge_bias
    messages = (values.index_select(0, of_each_edge(SOURCES, graph, view)) + edge).relu()
    return (sum_by(messages, of_each_edge(TARGETS, graph, view), view.num_targets),)


def gated_sum(inputs: GatedSum) -> tuple[Tensor, ...]:
    values, source_gate, target_gate, edge, edge_map, graph, view = inputs
    source, target = of_each_edge(SOURCES, graph, view), of_each_edge(TARGETS, graph, view)
    logits = target_gate.index_select(0, target) + source_gate.index_select(0, source)
    values = values.index_select(0, source)
    if edge is not None:
        in_logits, in_values = (edge if edge_map is None else F.linear(edge, edge_map)).chunk(2, 1)
        logits, values = logits + in_logits, values + in_values
    return (sum_by(logits.sigmoid() * values, target, view.num_targets),)

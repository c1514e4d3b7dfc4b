"""A sum by target of weighted, rectified or gated messages. Edge `e` runs from `j` to `i`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import PER_SOURCE, Ids, Shape, View
from .edges import SOURCES, TARGETS, edge_list, of_each_edge, sum_by

# What a weighted message is divided by: 1, `degree[i]`, or `sqrt(degree[i] * degree[j])`. A degree
# counts the edges into a node. Where it is 0, the message is 0.
SUM, MEAN, SYMMETRIC = range(3)


class WeightedSum(NamedTuple):
    """`weight[e] * values[line(e)]`, with a line for each source or each row.

    Only a view `PER_SOURCE` may drop loops or have self edges, whose weight is 1.
    """

    values: Tensor
    weight: Tensor | None  # [E, 1]
    graph: Ids
    view: View
    norm: int = SUM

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
    values, weight, graph, view, norm = inputs
    source, target, line = edge_list(graph, view)
    counts = torch.ones_like(target, dtype=torch.bool)
    if view.drop_loops:
        is_self = torch.arange(target.shape[0], device=target.device) >= view.num_edges
        counts = (source != target) | is_self
    factor = counts.to(values.dtype)
    if norm != SUM:
        degree = sum_by(factor, target, view.num_targets)
        scale = degree.clamp(min=1).pow(-1.0 if norm == MEAN else -0.5) * (degree > 0)
        factor = scale.index_select(0, target)
        factor = factor if norm == MEAN else factor * scale.index_select(0, source)
    if weight is not None:
        weight = torch.cat([weight.squeeze(1), weight.new_ones(view.num_self)])
        factor = factor * weight.where(counts, 0)
    messages = values.index_select(0, line).where(counts.unsqueeze(1), 0) * factor.unsqueeze(1)
    return (sum_by(messages, target, view.num_targets),)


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

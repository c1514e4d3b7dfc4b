"""The features of the self loops that PyG's GAT layers put in place of the caller's."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape, View
from .edges import SOURCES, TARGETS, of_each_edge, sum_by


class LoopFeatures(NamedTuple):
    features: Tensor
    graph: Ids
    view: View
    mean: bool

    def shapes(self) -> tuple[Shape, ...]:
        return ((self.view.num_edges, self.features.shape[-1]),)


def is_loop(graph: Tensor, view: View) -> Tensor:
    """`[E, 1]`."""
    return (of_each_edge(SOURCES, graph, view) == of_each_edge(TARGETS, graph, view)).unsqueeze(1)


def loop_features(inputs: LoopFeatures) -> tuple[Tensor, ...]:
    """Each edge's features, but 0 on loops; then their sum or mean at each self edge's target."""
    features, graph, view, mean = inputs
    loop, target = is_loop(graph, view), of_each_edge(TARGETS, graph, view)
    features = features.masked_fill(loop, 0)
    loops = sum_by(features, target, view.num_targets)
    if mean:
        loops = loops / sum_by((~loop).to(loops.dtype), target, view.num_targets).clamp(min=1)
    return (torch.cat([features, loops[: view.num_self]]),)

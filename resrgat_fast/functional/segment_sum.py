"""Moves lines along a prepared graph's edges."""

from torch import Tensor

from ..core.layout import View
from ..core.precision import accumulator, cast
from ..graph import Graph
from ..ops import segment_sum as op
from ..reference.segment_sum import EDGES_TO_TARGETS, SegmentSum


def segment_sum(src: Tensor, graph: Graph, way: int, view: View | None = None) -> Tensor:
    """`out[destination(e)] += src[origin(e)]` for each edge, and for any self edges of `view`.

    `way` names the two ends.
    """
    return op.segment_sum(SegmentSum(src, graph.buffer, view or graph.view, way))[0]


def weigh(weights: Tensor, values: Tensor) -> Tensor:
    """`[E, H]` weights times the heads of `[E, H V]` values."""
    heads = weights.size(1)
    return (weights.unsqueeze(2) * values.unflatten(1, (heads, values.size(1) // heads))).flatten(1)


def weighted_sum(weights: Tensor, values: Tensor, graph: Graph, view: View) -> Tensor:
    """Attention's last step alone, so that the result depends on weights that a caller gets."""
    wide = accumulator(values.dtype)
    terms = weigh(cast(weights, wide), cast(values, wide))
    return cast(segment_sum(terms, graph, EDGES_TO_TARGETS, view), values.dtype)

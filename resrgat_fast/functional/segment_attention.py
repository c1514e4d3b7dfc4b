"""Dot-product attention over a graph's edges."""

import torch
from torch import Tensor

from ..core.arguments import check_features, check_probability
from ..core.layout import PER_SOURCE
from ..core.precision import accumulator, cast, linear
from ..core.tape import fixed
from ..graph import Edges, Graph, as_graph
from ..ops.dropout import draw_seed, drop
from ..ops.segment_attention import dot_attention, narrow_dot_attention
from ..reference.dropout import ATTENTION_STREAM
from ..reference.segment_attention import Attention, DotAttention
from ..reference.segment_sum import SOURCES_TO_EDGES
from .segment_sum import segment_sum, weighted_sum


def may_differentiate(weights: Tensor | None = None) -> bool:
    """Whether returned weights may get a gradient. One trace must serve both grad modes."""
    wanted = torch.is_grad_enabled() if weights is None else weights.requires_grad
    return wanted or torch.jit.is_tracing()


def attend(inputs: Attention, graph: Graph) -> tuple[Tensor, ...]:
    """Either dot attention, with any weights that it returns upstream of its output."""
    found = dot_attention(inputs) if inputs.edge_weight is None else narrow_dot_attention(inputs)
    if not (inputs.return_weights and may_differentiate(found[1])):
        return found
    values = segment_sum(inputs.value, graph, SOURCES_TO_EDGES)
    if inputs.edge_in_value and inputs.edge_key is not None:
        table, weight = inputs.edge_key, inputs.edge_weight
        values = values + (table if weight is None else linear(cast(table, values.dtype), weight))
    kept = drop(found[1], inputs.seed, inputs.dropout, ATTENTION_STREAM)
    return weighted_sum(kept, values, graph, inputs.view), found[1]


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Edges,
    *,
    edge_key: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout: float = 0.0,
    return_attention_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Scaled dot-product attention of each target over its incoming edges. Deterministic.

    Args:
        query: `[targets, H, C]`.
        key, value: `[sources, H, C]` and `[sources, H, V]`.
        edge_index: `[2, E]`, or a `Graph`.
        edge_key: `[E, H, C]`, added to each edge's key.
        scale: `1 / sqrt(C)` by default. A tensor of one element gets a gradient.
        dropout: applied to the weights, whenever it is above 0.

    Returns:
        `[targets, H, V]`, zero where there is no edge; and if asked, the `[E, H]` weights before
        dropout, in the caller's edge order.
    """
    check_features("query", query, ("targets", "H", "C"))
    targets, heads, width = query.shape
    check_features("key", key, ("sources", heads, width), query)
    check_features("value", value, (key.size(0), heads, "V"), query)
    if not heads or not width or not value.size(2):
        shapes = f"{list(query.shape)} and {list(value.shape)}"
        raise ValueError(f"query and value need heads and channels, got shapes {shapes}")
    graph = as_graph(edge_index, None, (key.size(0), targets), query.device)
    if edge_key is not None:
        check_features("edge_key", edge_key, (graph.num_edges, heads, width), query)
    dropout = check_probability("dropout", dropout)
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must be one number, got shape {list(scale.shape)}")
        wide = cast(query, accumulator(query.dtype))
        query, scale = cast(wide * scale.reshape(()), query.dtype), 1.0
    out, *weights = attend(
        DotAttention(
            query=query.flatten(1),
            key=key.flatten(1),
            value=value.flatten(1),
            edge_key=None if edge_key is None else edge_key.flatten(1),
            seed=draw_seed(query.device) if dropout else None,
            graph=graph.buffer,
            view=graph.view.reading(PER_SOURCE),
            heads=heads,
            scale=fixed(width) ** -0.5 if scale is None else float(scale),
            edge_in_value=False,
            dropout=dropout,
            return_weights=bool(return_attention_weights),
        ),
        graph,
    )
    out = out.unflatten(1, (heads, value.size(2)))
    return (out, weights[0]) if return_attention_weights else out

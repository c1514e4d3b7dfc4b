"""Sparse attention: scores, softmax and the weighted sum in one pass over the edges."""

from types import ModuleType

from torch import Tensor

from ..checks import check_features, check_probability
from ..graph import Edges, as_graph
from ..layout import PER_SOURCE
from ..reference.edges import edge_list
from ..reference.segment_attention import segment_attention as reference
from ..signatures import DOT, Attention
from .dropout import draw_seed
from .primitive import Outputs, Primitive


def _fake(inputs: Attention) -> Outputs:
    view, value = inputs.view, inputs.key if inputs.value is None else inputs.value
    out = value.new_empty(view.num_targets, value.size(1))
    if not inputs.return_weights:
        return (out,)
    return out, out.new_empty(view.num_edges + view.num_self, inputs.heads)


def _forward(by: ModuleType, inputs: Attention) -> Outputs:
    """Asked for weights, a kernel also returns `scores`, `peak` and `inverse_sum`.

    `scores` is by edge id, with -inf on dropped loops. The others are `[targets, H]`, and both 0
    for a segment with no finite score. All three have the accumulator's dtype.
    """
    out, *softmax = by.segment_attention_forward(inputs)
    if not inputs.return_weights:
        return (out,)
    scores, peak, inverse_sum = softmax
    target = edge_list(inputs.graph, inputs.view.reading(PER_SOURCE, inputs.view.num_self)).target
    weights = scores.sub_(peak.index_select(0, target)).exp_()
    return out, weights.mul_(inverse_sum.index_select(0, target)).to(out.dtype)


attention = Primitive(Attention, reference, _fake, forward=_forward)


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Edges,
    *,
    edge_key: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_attention_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Scaled dot-product attention of each target over its incoming edges. Deterministic.

    Args:
        query: `[targets, H, C]`.
        key, value: `[sources, H, C]` and `[sources, H, V]`.
        edge_index: `[2, E]`, or a `Graph`.
        edge_key: `[E, H, C]`, added to each edge's key.
        scale: `1 / sqrt(C)` by default.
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
    out, *weights = attention(
        Attention(
            query=query.flatten(1),
            key=key.flatten(1),
            value=value.flatten(1),
            weight=None,
            edge_key=None if edge_key is None else edge_key.flatten(1),
            residual=None,
            seed=draw_seed(query.device) if dropout else None,
            graph=graph.buffer,
            view=graph.view.reading(PER_SOURCE),
            score=DOT,
            heads=heads,
            scale=width**-0.5 if scale is None else float(scale),
            edge_in_value=False,
            dropout=dropout,
            message_dropout=0.0,
            return_weights=return_attention_weights,
        ),
    )
    out = out.unflatten(1, (heads, value.size(2)))
    return (out, weights[0]) if return_attention_weights else out

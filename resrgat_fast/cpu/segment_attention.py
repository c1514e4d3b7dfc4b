from torch import Tensor

from ..core.layout import PER_EDGE, Gradients
from ..reference.segment_attention import FIELDS, PROJECTED, Attention
from .launch import launch

# With a key and a line of a narrow table for each edge, their gradients may replace them.
WORKS_IN_PLACE = True


def _contiguous(inputs: Attention) -> Attention:
    """`edge_weight` may be a transposed view."""
    weight = inputs.edge_weight
    return inputs if weight is None else inputs._replace(edge_weight=weight.contiguous())


def forward(
    inputs: Attention,
    out: Tensor,
    scores: Tensor | None,
    peak: Tensor | None,
    inverse_sum: Tensor | None,
) -> None:
    softmax = {"scores": scores, "peak": peak, "inverse_sum": inverse_sum}
    launch("segment_attention_forward", _contiguous(inputs), {}, FIELDS, out=out, **softmax)


def backward(inputs: Attention, grad: Tensor, grad_weights: Tensor | None, into: Gradients) -> None:
    """Under `PROJECTED`, the pass over targets leaves the pass over sources whichever is smaller:
    each edge's gradient, or each target's wide lines, from which it follows.
    """
    view, heads, by_edge, wide = inputs.view, inputs.heads, None, None
    edges, width, d_key = view.num_edges + view.num_self, inputs.key.shape[1], into.get("key")
    if inputs.score == PROJECTED and (d_key is not None or into.get("residual") is not None):
        each_target = heads if inputs.value_weight is None else 2 * heads
        if view.lines == PER_EDGE and inputs.residual is None:
            by_edge, into = d_key, {**into, "key": None}
        elif edges < view.num_targets * each_target:
            by_edge = grad.new_empty(edges, width)
        else:
            wide = grad.new_empty(view.num_targets, each_target * width)
    if (d_edge_weight := into.get("edge_weight")) is not None:
        into = {**into, "edge_weight": (filled := d_edge_weight.contiguous())}
    terms = grad.new_empty(edges, (heads + 3) // 4 * 8)
    scratch = {"terms": terms, "by_edge": by_edge, "wide": wide}
    grads = {"grad": grad, "grad_weights": grad_weights}
    launch("segment_attention_backward", _contiguous(inputs), into, FIELDS, **grads, **scratch)
    if d_edge_weight is not None:
        d_edge_weight.copy_(filled)

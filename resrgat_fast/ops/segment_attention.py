"""Sparse attention: scores, softmax and the weighted sum in one pass over the edges.

Backward recomputes the scores, so `sum(alpha * d_alpha)` never comes from a rounded output.
"""

import torch

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import accumulator, cast
from ..core.replay import repeated
from ..reference.edges import TARGETS, of_each_edge
from ..reference.segment_attention import (
    Attention,
    DotAttention,
    GatAttention,
    Gatv2Attention,
    MaskedMessageAttention,
    MessageAttention,
    NarrowDotAttention,
    NarrowGatv2Attention,
)
from ..reference.segment_attention import segment_attention as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: Attention) -> Tensors:
    """For the weights, a kernel reports each edge's score, and each target's peak and `1 / sum`."""
    view, value = inputs.view, inputs.key if inputs.value is None else inputs.value
    out = value.new_empty(view.num_targets, value.shape[1])
    if not inputs.return_weights:
        by.segment_attention.forward(inputs, out, None, None, None)
        return (out,)
    shape = view.num_edges + view.num_self, inputs.heads
    scores = out.new_full(shape, -torch.inf, dtype=accumulator(out.dtype))  # as dropped loops stay
    peak, inverse_sum = (scores.new_empty(view.num_targets, inputs.heads) for _ in range(2))
    by.segment_attention.forward(inputs, out, scores, peak, inverse_sum)
    selves = repeated(torch.arange, view.num_self, dtype=torch.int32, device=out.device)
    target = torch.cat([of_each_edge(TARGETS, inputs.graph, view), selves])
    scores.sub_(peak.index_select(0, target)).exp_().mul_(inverse_sum.index_select(0, target))
    return out, cast(scores, out.dtype)


def backward(by: Launchers, inputs: Attention, _: Tensors, grads: Tensors, into: Gradients) -> None:
    grad_weights = grads[1] if inputs.return_weights else None
    by.segment_attention.backward(inputs, grads[0], grad_weights, into)


def _variant(name: str, inputs: type[Attention]) -> Op[Attention]:
    return Op(name, inputs, reference, forward, backward, strided=("query", "key", "value"))


dot_attention = _variant("dot_attention", DotAttention)
narrow_dot_attention = _variant("narrow_dot_attention", NarrowDotAttention)
gat_attention = _variant("gat_attention", GatAttention)
gatv2_attention = _variant("gatv2_attention", Gatv2Attention)
narrow_gatv2_attention = _variant("narrow_gatv2_attention", NarrowGatv2Attention)
message_attention = _variant("message_attention", MessageAttention)
masked_message_attention = _variant("masked_message_attention", MaskedMessageAttention)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.segment_attention import FIELDS, PROJECTED, Attention
from .launch import launch


def forward(
    inputs: Attention,
    out: Tensor,
    scores: Tensor | None,
    peak: Tensor | None,
    inverse_sum: Tensor | None,
) -> None:
    softmax = {"scores": scores, "peak": peak, "inverse_sum": inverse_sum}
    launch("segment_attention_forward", inputs, {}, FIELDS, out=out, **softmax)


def backward(inputs: Attention, grad: Tensor, grad_weights: Tensor | None, into: Gradients) -> None:
    view, heads, projected = inputs.view, inputs.heads, None
    to_messages = into.get("key") is not None or into.get("residual") is not None
    if inputs.score == PROJECTED and to_messages:
        projected = grad.new_empty(view.num_targets, heads * inputs.key.shape[1])
    terms = grad.new_empty(view.num_edges + view.num_self, (heads + 3) // 4 * 8)
    others = {"grad": grad, "grad_weights": grad_weights, "terms": terms, "projected": projected}
    launch("segment_attention_backward", inputs, into, FIELDS, **others)

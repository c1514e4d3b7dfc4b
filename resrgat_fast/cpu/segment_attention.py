import torch
from torch import Tensor

from ..signatures import PROJECTED, Attention, Gradients
from .launch import launch, launch_backward
from .memory import empty

_DIFFERENTIABLE = Attention._fields[: Attention._fields.index("seed")]


def segment_attention_forward(inputs: Attention) -> tuple[Tensor, ...]:
    view, dtype = inputs.view, inputs.query.dtype
    value = inputs.key if inputs.value is None else inputs.value
    out = empty((view.num_targets, value.size(1)), dtype)
    softmax: dict[str, Tensor | None] = dict.fromkeys(("scores", "peak", "inverse_sum"))
    if inputs.return_weights:
        softmax = {
            "scores": out.new_full((view.num_edges + view.num_self, inputs.heads), -torch.inf),
            "peak": out.new_empty(view.num_targets, inputs.heads),
            "inverse_sum": out.new_empty(view.num_targets, inputs.heads),
        }
    launch("segment_attention_forward", dtype, inputs, out=out, **softmax)
    return out, *(tensor for tensor in softmax.values() if tensor is not None)


def segment_attention_backward(
    inputs: Attention, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    view, dtype, heads = inputs.view, inputs.query.dtype, inputs.heads
    projected = None
    if inputs.score == PROJECTED and needs & {"key", "residual"}:
        projected = empty((view.num_targets, heads * inputs.key.size(1)), dtype)
    return launch_backward(
        "segment_attention_backward",
        inputs,
        _DIFFERENTIABLE,
        needs,
        grad=grads[0],
        grad_weights=grads[1] if inputs.return_weights else None,
        terms=empty((view.num_edges + view.num_self, (heads + 3) // 4 * 8), dtype),
        projected=projected,
    )

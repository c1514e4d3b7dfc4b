"""GAT's logits. Written in PyTorch they are a dozen launches, or an `[N, H, C]` product."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import accumulator
from ..reference.head_logits import HeadLogits
from ..reference.head_logits import head_logits as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: HeadLogits) -> Tensors:
    x = inputs.x
    first = x.new_empty(x.shape[0], inputs.heads, dtype=accumulator(x.dtype))
    second = None if inputs.second is None else first.new_empty(first.shape)
    by.head_logits.forward(inputs, first, second)
    return first, second


def backward(
    by: Launchers, inputs: HeadLogits, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.head_logits.backward(inputs, grads[0], grads[1], into)


head_logits = Op("head_logits", HeadLogits, reference, forward, backward, rounds=False)

from torch import Tensor

from ..core.layout import Gradients
from ..reference.head_logits import HeadLogits
from .launch import launch


def forward(inputs: HeadLogits, first: Tensor, second: Tensor | None) -> None:
    launch("head_logits_forward", inputs, first_logits=first, second_logits=second)


def backward(inputs: HeadLogits, first: Tensor, second: Tensor | None, into: Gradients) -> None:
    launch("head_logits_backward", inputs, into, first_logits=first, second_logits=second)

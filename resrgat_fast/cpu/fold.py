from ..core.layout import Gradients
from ..reference.fold import Fold, Folded
from .launch import launch


def forward(inputs: Fold, out: Folded) -> None:
    launch("fold_forward", inputs, {}, Fold._fields[:-1], **out._asdict())


def backward(inputs: Fold, grads: Folded, into: Gradients) -> None:
    launch("fold_backward", inputs, into, Fold._fields[:-1], **grads._asdict())

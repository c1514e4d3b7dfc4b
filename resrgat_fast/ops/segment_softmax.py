"""Softmax within segments. Backward recomputes it."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.segment_softmax import SegmentSoftmax
from ..reference.segment_softmax import segment_softmax as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: SegmentSoftmax) -> Tensors:
    out = inputs.src.new_empty(inputs.src.shape)
    by.segment_softmax.forward(inputs, out)
    return (out,)


def backward(
    by: Launchers, inputs: SegmentSoftmax, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.segment_softmax.backward(inputs, grads[0], into)


segment_softmax = Op("segment_softmax", SegmentSoftmax, reference, forward, backward)

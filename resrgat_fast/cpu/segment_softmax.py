from torch import Tensor

from ..core.layout import Gradients
from ..reference.segment_softmax import SegmentSoftmax
from .launch import launch


def forward(inputs: SegmentSoftmax, out: Tensor) -> None:
    launch("segment_softmax_forward", inputs, out=out)


def backward(inputs: SegmentSoftmax, grad: Tensor, into: Gradients) -> None:
    launch("segment_softmax_backward", inputs, into, grad=grad)

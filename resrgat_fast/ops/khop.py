"""k-hop propagation, over a hop index's lists or from its counts."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference import khop as reference
from ..reference.khop import KHop, KHopTypes
from .op import Op, Tensors


def forward(by: Launchers, inputs: KHop) -> Tensors:
    out = inputs.values.new_empty(inputs.view.num_sources, inputs.values.shape[1])
    by.khop.forward(inputs, out)
    return (out,)


def backward(by: Launchers, inputs: KHop, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.khop.backward(inputs, grads[0], into)


def types_forward(by: Launchers, inputs: KHopTypes) -> Tensors:
    out = inputs.values.new_empty(inputs.counts.shape[0], inputs.values.shape[1])
    by.khop.types_forward(inputs, out)
    return (out,)


def types_backward(
    by: Launchers, inputs: KHopTypes, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.khop.types_backward(inputs, grads[0], into)


khop_propagate = Op("khop_propagate", KHop, reference.khop_propagate, forward, backward)
khop_propagate_types = Op(
    "khop_propagate_types", KHopTypes, reference.khop_propagate_types, types_forward, types_backward
)

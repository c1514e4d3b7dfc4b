"""PyG's `RGCNConv` as one autograd node, which saves no message."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.rgcn import Rgcn
from ..reference.rgcn import rgcn as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: Rgcn) -> Tensors:
    out = inputs.x.new_empty(inputs.view.num_targets, inputs.weight.shape[2] * inputs.blocks)
    by.rgcn.forward(inputs, out)
    return (out,)


def backward(by: Launchers, inputs: Rgcn, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.rgcn.backward(inputs, grads[0], into)


rgcn = Op("rgcn", Rgcn, reference, forward, backward)

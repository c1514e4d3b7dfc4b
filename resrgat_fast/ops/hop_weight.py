"""ADMPE's weights by type and hop. Written in PyTorch they are twenty tiny launches."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import accumulator
from ..reference.hop_weight import HopWeight
from ..reference.hop_weight import hop_weight as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: HopWeight) -> Tensors:
    reach = inputs.reach
    out = reach.new_empty(reach.shape[0], inputs.max_hops, dtype=accumulator(reach.dtype))
    by.hop_weight.forward(inputs, out)
    return (out,)


def backward(by: Launchers, inputs: HopWeight, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.hop_weight.backward(inputs, grads[0], into)


hop_weight = Op("hop_weight", HopWeight, reference, forward, backward, rounds=False)

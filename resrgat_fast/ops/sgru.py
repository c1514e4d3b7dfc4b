"""The symmetrically gated recurrent unit as one autograd node.

Softmax ignores a shift, so `g_u` is taken off the other two logits: four gate products, not five.
"""

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference import sgru as reference
from ..reference.sgru import GatedMix, GatedNorm, Sgru
from .op import Op, Tensors


def _results(inputs: Sgru, *counts: int) -> Tensors:
    """The output, and tensors of the products' dtype that are so many times as wide."""
    like, (lines, width) = inputs.input, inputs.input.shape
    kept = [like.new_empty(lines, count * width, dtype=inputs.dtype) for count in counts]
    return like.new_empty(lines, width), *kept


def cpu_forward(by: Launchers, inputs: Sgru) -> Tensors:
    """It keeps the gates and the update."""
    out, gates, update = _results(inputs, 4, 1)
    by.sgru.forward(inputs, (gates, update), out)
    return out, gates, update


def forward(by: Launchers, inputs: Sgru) -> Tensors:
    """It also keeps both factors of each product, which would cost a GPU three more launches."""
    out, *lines = _results(inputs, 2, 4, 2, 1)
    kept = out.new_empty(5 * out.shape[1], 2 * out.shape[1], dtype=inputs.dtype), *lines
    by.sgru.forward(inputs, kept, out)
    return out, *kept


def backward(by: Launchers, inputs: Sgru, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    by.sgru.backward(inputs, kept, grads[0], into)


sgru = Op("sgru", Sgru, reference.sgru, forward, backward, keeps=5)
cpu_sgru = Op("cpu_sgru", Sgru, reference.sgru, cpu_forward, backward, keeps=2)

# Its two pointwise steps alone, for a unit whose modules must be called.


def norm_forward(by: Launchers, inputs: GatedNorm) -> Tensors:
    out = inputs.input.new_empty(inputs.input.shape[0], inputs.weight.shape[0])
    by.sgru.norm_forward(inputs, out)
    return (out,)


def norm_backward(
    by: Launchers, inputs: GatedNorm, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.sgru.norm_backward(inputs, grads[0], into)


def mix_forward(by: Launchers, inputs: GatedMix) -> Tensors:
    out = inputs.input.new_empty(inputs.input.shape)
    by.sgru.mix_forward(inputs, out)
    return (out,)


def mix_backward(
    by: Launchers, inputs: GatedMix, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.sgru.mix_backward(inputs, grads[0], into)


gated_norm = Op("gated_norm", GatedNorm, reference.gated_norm, norm_forward, norm_backward)
gated_mix = Op("gated_mix", GatedMix, reference.gated_mix, mix_forward, mix_backward)

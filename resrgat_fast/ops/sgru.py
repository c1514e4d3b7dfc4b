"""The gating of the symmetrically gated recurrent unit."""

from ..reference import sgru as reference
from ..signatures import GatedMix, GatedNorm
from .primitive import Primitive

gated_norm = Primitive(
    GatedNorm,
    reference.gated_norm,
    lambda inputs: (inputs.input.new_empty(inputs.input.size(0), 2 * inputs.input.size(1)),),
)
gated_mix = Primitive(
    GatedMix, reference.gated_mix, lambda inputs: (inputs.input.new_empty(inputs.input.shape),)
)

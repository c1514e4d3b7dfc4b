"""The features of GAT's self loops. It keeps what each target's sum was multiplied by."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import accumulator
from ..reference.loop_features import LoopFeatures
from ..reference.loop_features import loop_features as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: LoopFeatures) -> Tensors:
    features, view = inputs.features, inputs.view
    out = features.new_empty(view.num_edges + view.num_self, features.shape[1])
    factors = features.new_empty(view.num_targets, 1, dtype=accumulator(features.dtype))
    by.loop_features.forward(inputs, out, factors)
    return out, factors


def backward(
    by: Launchers, inputs: LoopFeatures, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.loop_features.backward(inputs, kept[0], grads[0], into)


loop_features = Op("loop_features", LoopFeatures, reference, forward, backward, keeps=1)

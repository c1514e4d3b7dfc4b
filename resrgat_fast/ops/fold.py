"""Weight folding as one op: written in PyTorch it is dozens of tiny launches."""

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import accumulator
from ..reference.fold import Fold, Folded
from ..reference.fold import fold as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: Fold) -> Folded:
    weight, key, dtype = inputs.weight_a, inputs.weight_key, inputs.dtype
    width, lines = weight.shape[0], inputs.vectors.shape[0] + int(inputs.self_vector is not None)
    bias = weight.new_empty(width, dtype=accumulator(dtype))
    maps = 1 if inputs.weight_query is None else 2
    node_weight = bias.new_empty(maps * width, width, dtype=dtype)
    out = Folded(
        node_weight,
        None if key is None else node_weight.new_empty(width, width),
        bias,
        bias.new_empty(lines, width),
        None if inputs.norm_weight is None else bias.new_empty(lines, 2),
        None if key is None or key.shape[1] == width else bias.new_empty(lines, width),
    )
    by.fold.forward(inputs, out)
    return out


def backward(by: Launchers, inputs: Fold, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.fold.backward(inputs, Folded(*grads), into)


fold = Op("fold", Fold, reference, forward, backward, rounds=False)

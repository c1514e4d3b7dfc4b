"""Weight folding as one op: written in PyTorch it is dozens of tiny launches."""

import torch

from ..precision import cast
from ..reference.fold import fold as reference
from ..reference.fold import moments, with_self_vector
from ..signatures import Fold, Folded, accumulator
from .primitive import Outputs, Primitive


def _fake(inputs: Fold) -> Outputs:
    weight = inputs.weight_a
    dtypes = [weight.dtype] * 2 + [accumulator(weight.dtype)] * 4
    shapes = zip(inputs.output_shapes(), dtypes, strict=True)
    return tuple(weight.new_empty(shape, dtype=dtype) for shape, dtype in shapes)


_fold = Primitive(Fold, reference, _fake, rounds=False)


def fold(inputs: Fold, per_edge: bool, backend: str) -> Folded:
    if not per_edge or backend != "triton":
        return Folded(*_fold(inputs, backend))
    # The Triton kernel suits a short table; a vector per edge is work for cuBLAS. The tables of
    # the unit vectors are the folded weights that it needs.
    wide = accumulator(inputs.weight_a.dtype)
    vectors = with_self_vector(cast(inputs.vectors, wide), inputs.self_vector)
    units = torch.eye(vectors.size(1), dtype=inputs.weight_a.dtype, device=vectors.device)
    *weights, hidden, _, key = _fold(Fold(*inputs[:6], units, None), backend)  # type: ignore[call-arg]
    edge_key = vectors @ key if key.size(0) else key
    return Folded(weights[0], weights[1], weights[2], vectors @ hidden, moments(vectors), edge_key)

"""Weight folding as one op: written in PyTorch it is dozens of tiny launches."""

from ..reference.fold import fold as reference
from ..signatures import Fold, Folded, accumulator
from .primitive import Outputs, Primitive


def _fake(inputs: Fold) -> Outputs:
    weight = inputs.weight_a
    width, wide = weight.size(0), accumulator(weight.dtype)
    lines = inputs.vectors.size(0) + (inputs.self_vector is not None)
    key_lines = lines if inputs.weight_key.size(1) > width else 0
    return Folded(
        node_weight=weight.new_empty(2 * width, width),
        key_weight=weight.new_empty(width, width),
        bias=weight.new_empty(width, dtype=wide),
        edge_hidden=weight.new_empty(lines, width, dtype=wide),
        edge_moments=weight.new_empty(lines, 2, dtype=wide),
        edge_key=weight.new_empty(key_lines, width, dtype=wide),
    )


_fold = Primitive(Fold, reference, _fake, rounds=False)


def fold(inputs: Fold, per_edge: bool, backend: str) -> Folded:
    """The Triton kernel suits a table of relations. With a vector per edge, cuBLAS is better."""
    return Folded(*_fold(inputs, "reference" if per_edge and backend == "triton" else backend))

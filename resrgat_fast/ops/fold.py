"""Weight folding as one op: written in PyTorch it is dozens of tiny launches."""

from ..reference.fold import fold as reference
from ..signatures import Fold, Folded, accumulator
from .primitive import Outputs, Primitive


def _fake(inputs: Fold) -> Outputs:
    weight = inputs.weight_a
    dtypes = [weight.dtype] * 2 + [accumulator(weight.dtype)] * 4
    shapes = zip(inputs.output_shapes(), dtypes, strict=True)
    return tuple(weight.new_empty(shape, dtype=dtype) for shape, dtype in shapes)


_fold = Primitive(Fold, reference, _fake, rounds=False)


def fold(inputs: Fold, per_edge: bool, backend: str) -> Folded:
    """The Triton kernel suits a table of relations. With a vector per edge, cuBLAS is better."""
    return Folded(*_fold(inputs, "reference" if per_edge and backend == "triton" else backend))

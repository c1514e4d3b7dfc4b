"""Several linear maps of one input. cuBLAS is the kernel."""

from collections.abc import Iterable

from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import cast, linear_into, product_into, sum_into
from ..reference.project import Parts, Project


def _products(out: Parts, *stacked: Tensor | None) -> Iterable[tuple]:
    """One if the parts lie side by side. Else one for each, with its share of `stacked`."""
    if out.whole is not None:
        return ((out.whole, *stacked),)
    count = len(out.parts)
    shares = [(None,) * count if tensor is None else tensor.chunk(count) for tensor in stacked]
    return zip(out.parts, *shares, strict=True)


def forward(inputs: Project, out: Parts) -> None:
    for part, weight, bias in _products(out, inputs.weight, inputs.bias):
        linear_into(part, inputs.x, weight, bias)


def backward(inputs: Project, grads: Parts, into: Gradients, adds_to_x: bool) -> None:
    d_x, stacked = into.get("x"), (inputs.weight, into.get("weight"), into.get("bias"))
    for grad, weight, d_weight, d_bias in _products(grads, *stacked):
        if d_x is not None:
            product_into(d_x, grad, cast(weight, grad.dtype), adds_to_x)
        if d_weight is not None:
            product_into(d_weight, grad.T, cast(inputs.x, grad.dtype))
        if d_bias is not None:
            sum_into(d_bias, grad)
        adds_to_x = True

"""The dtypes that calls work in."""

import contextlib

import torch
from torch import Tensor

NORM_EPS = 1e-5

_NO_CONTEXT = contextlib.nullcontext()


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def working_dtype(x: Tensor, backend: str) -> torch.dtype:
    """The dtype of a layer's products: only the Triton kernels keep halves."""
    if backend != "triton":
        return accumulator(x.dtype)
    kind = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(kind) and x.dtype is not torch.float64:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def state_dtype(given: torch.dtype, working: torch.dtype) -> torch.dtype:
    """The dtype of node states and messages, which autocast must not round.

    A residual sum with a large mean would lose the small update that a layer adds to it.
    """
    return given if given is working else torch.promote_types(given, working)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # cheaper than a no-op `to`


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocasting(device) else _NO_CONTEXT


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the dtype of `x`, provided that autocast is off."""
    bias = None if bias is None else cast(bias, x.dtype)
    return torch.nn.functional.linear(x, cast(weight, x.dtype), bias)


# The next three fill `out`, whatever its dtype. Autocast leaves a call with `out=` alone.


def product_into(out: Tensor, a: Tensor, b: Tensor, adds: bool = False) -> None:
    """`out = a @ b`, or with `adds`, `out += a @ b`."""
    if out.dtype is not a.dtype:
        narrow = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(narrow) if adds else out.copy_(narrow)
    elif adds:
        torch.addmm(out, a, b, out=out)
    else:
        torch.mm(a, b, out=out)


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`out = x @ weight.T + bias`, multiplied in the dtype of `out`."""
    x, weight = cast(x, out.dtype), cast(weight, out.dtype)
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(cast(bias, out.dtype), x, weight.T, out=out)


def sum_into(out: Tensor, lines: Tensor) -> None:
    """`out` is the sum of the lines, which are not rounded first."""
    if out.dtype is lines.dtype:
        torch.sum(lines, 0, out=out)
    else:
        out.copy_(lines.sum(0, dtype=accumulator(lines.dtype)))

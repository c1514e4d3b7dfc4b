"""The dtypes that calls work in."""

import contextlib

import torch
from torch import Tensor

from .backends import backend_for
from .checks import autocasting
from .signatures import accumulator

_NO_CONTEXT = contextlib.nullcontext()


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a layer's products: only the Triton kernels keep halves."""
    if backend_for(x.device) != "triton":
        return accumulator(x.dtype)
    if x.dtype != torch.float64 and autocasting(x.device):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def state_dtype(given: torch.dtype, working: torch.dtype) -> torch.dtype:
    """The dtype of node states and messages, which autocast must not round.

    A residual sum with a large mean would lose the small update that a layer adds to it.
    """
    return torch.promote_types(given, working)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # cheaper than a no-op `to`


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocasting(device) else _NO_CONTEXT

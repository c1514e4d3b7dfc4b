"""Allocation of the kernels' outputs. Large tensors ask for huge pages, as NumPy's arrays do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .extension import native

_HUGE_BYTES = 4 << 20
_CPU = torch.device("cpu")


def _advised(tensor: Tensor) -> Tensor:
    if (size := tensor.nbytes) >= _HUGE_BYTES:
        native.advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _advised(torch.empty(size=shape, dtype=dtype, device=_CPU))


def empty_like(tensor: Tensor) -> Tensor:
    return _advised(torch.empty_like(tensor, memory_format=torch.contiguous_format))

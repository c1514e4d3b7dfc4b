"""Allocation of the kernels' outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .extension import native

_HUGE_BYTES = 4 << 20


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`. Large tensors ask for huge pages, as NumPy's do."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if (size := tensor.nbytes) >= _HUGE_BYTES:
        native.advise_huge_pages(tensor.data_ptr(), size)
    return tensor

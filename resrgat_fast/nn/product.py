"""A linear map on whichever is faster: the C++ product, or PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import backend_of
from ..core.precision import autocasting
from ..cpu.extension import native
from ..ops.op import is_symbolic
from ..ops.project import project
from ..reference.project import Project

# The C++ product is known to beat the BLAS only with these vectors. Each of its threads sums a copy
# of the weight's gradient, so the weight must stay in cache and the lines must outweigh it.
_IS_FAST = native is not None and native.__name__.endswith("avx512")
_MOST_WEIGHTS, _FEWEST_LINES = 2**18, 256


def _suits_cpp(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (_IS_FAST and x.is_cpu) or is_symbolic(x, True) or backend_of(x) != "cpu":
        return False
    if x.ndim != 2 or weight.ndim != 2 or not 0 < weight.numel() <= _MOST_WEIGHTS:
        return False
    if x.shape[0] < max(_FEWEST_LINES, *weight.shape) * torch.get_num_threads() // 2:
        return False
    fits = bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1])
    return fits and x.dtype is weight.dtype is torch.float32 and not autocasting(x.device)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if _suits_cpp(x, weight, bias):
        return project(Project(x, weight, bias, 1), "cpu")[0]
    return F.linear(x, weight, bias)

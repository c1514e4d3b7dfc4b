"""Softmax within segments."""

import torch
from torch import Tensor

from ..signatures import Softmax
from .edges import sum_by


def softmax_by(src: Tensor, index: Tensor, size: int) -> Tensor:
    """Softmax over the lines of `src` that share an index. A segment of `-inf` gives zeros."""
    peak = src.new_full((size, src.size(1)), -torch.inf)
    peak = peak.scatter_reduce(0, index.unsqueeze(1).expand_as(src), src.detach(), "amax")
    weight = (src - peak.masked_fill(peak == -torch.inf, 0).index_select(0, index)).exp()
    total = sum_by(weight, index, size)
    return weight / total.masked_fill(total == 0, 1).index_select(0, index)


def segment_softmax(inputs: Softmax) -> tuple[Tensor, ...]:
    src, ptr, members, _ = inputs
    position = torch.arange(src.size(0), device=src.device)
    index = torch.searchsorted(ptr.long(), position, right=True) - 1
    if members is not None:
        index = torch.empty_like(index).scatter(0, members.long(), index)
    return (softmax_by(src, index, ptr.size(0) - 1),)

"""Softmax within segments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape
from .edges import sum_by


class SegmentSoftmax(NamedTuple):
    src: Tensor
    ptr: Ids  # these three as in `Groups`; the segments cover src
    members: Ids | None
    longest: int

    def shapes(self) -> tuple[Shape, ...]:
        lines = self.src if self.members is None else self.members
        return ((lines.shape[0], self.src.shape[-1]),)


def softmax_by(src: Tensor, index: Tensor, size: int) -> Tensor:
    """Softmax over the lines of `src` that share an index. A segment of `-inf` gives zeros."""
    peak = src.new_full((size, src.size(1)), -torch.inf)
    peak = peak.scatter_reduce(0, index.unsqueeze(1).expand_as(src), src.detach(), "amax")
    weight = (src - peak.masked_fill(peak == -torch.inf, 0).index_select(0, index)).exp()
    total = sum_by(weight, index, size)
    return weight / total.masked_fill(total == 0, 1).index_select(0, index)


def segment_softmax(inputs: SegmentSoftmax) -> tuple[Tensor, ...]:
    src, ptr, members, _ = inputs
    position = torch.arange(src.size(0), device=src.device)
    index = torch.searchsorted(ptr.long(), position, right=True) - 1
    if members is not None:
        index = torch.empty_like(index).scatter(0, members.long(), index)
    return (softmax_by(src, index, ptr.size(0) - 1),)

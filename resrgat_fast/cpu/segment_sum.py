from torch import Tensor

from ..layout import Groups
from .launch import launch
from .memory import empty


def segment_sum(src: Tensor, groups: Groups) -> Tensor:
    out = empty((len(groups.ptr) - 1, src.size(1)), src.dtype)
    launch("segment_sum", out.dtype, groups, src=src, out=out)
    return out

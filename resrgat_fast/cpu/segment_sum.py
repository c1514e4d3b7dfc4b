from torch import Tensor

from ..core.layout import Groups
from .launch import launch


def forward(src: Tensor, groups: Groups, out: Tensor) -> None:
    """Lines of `out` beyond the segments become 0."""
    launch("segment_sum_forward", groups, src=src, out=out)

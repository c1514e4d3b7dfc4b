"""The Triton backend: the launchers that `signatures` describes."""

from .segment_sum import segment_sum

__all__ = ["segment_sum"]

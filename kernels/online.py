"""The online softmax: a running peak, and sums that are rescaled whenever it rises."""

import triton
import triton.language as tl


@triton.jit
def base_of(peak: tl.tensor) -> tl.tensor:
    """What is taken off the scores: 0 while none is finite, so that all weights are 0."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def inverse_of(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def raise_peak(peak: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new peak, the factor for the sums so far, and the weight of `score`."""
    raised = tl.maximum(peak, score)
    base = base_of(raised)
    return raised, tl.exp(peak - base), tl.exp(score - base)

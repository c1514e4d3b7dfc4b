"""How much of an edge's value arrives at each hop, given the learned reach of its type."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import Shape


class HopWeight(NamedTuple):
    reach: Tensor
    max_hops: int

    def shapes(self) -> tuple[Shape, ...]:
        return ((self.reach.shape[0],),)


class Limit(torch.autograd.Function):
    """`clamp(1, highest)`, which beyond a bound passes only a gradient that leads back inside."""

    generate_vmap_rule = True

    @staticmethod
    def forward(reach: Tensor, highest: int) -> Tensor:
        return reach.clamp(1, highest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        reach, hops = ctx.saved_tensors
        return grad.masked_fill((reach - hops).sign() * grad < 0, 0), None


def hop_weight(inputs: HopWeight) -> tuple[Tensor, ...]:
    """`min(max(k_r - hop + 1, 0), 1)`, `[R, max_hops]`, where `k_r` is the limited reach."""
    # A trace that holds a Python function cannot be saved.
    hops = Limit.forward(*inputs) if torch.jit.is_tracing() else Limit.apply(*inputs)
    left = hops.unsqueeze(1) - torch.arange(inputs.max_hops, dtype=hops.dtype, device=hops.device)
    # At a whole k_r these give the mean of the two slopes. clamp would never learn.
    return (left.maximum(left.new_zeros(())).minimum(left.new_ones(())),)

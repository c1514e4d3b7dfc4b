"""ADMPE's weights by type and hop."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..reference.hop_weight import HopWeight
from .launch import Launch, plan
from .tiles import block, cdiv, load, program_lines, store, tile_lines


@triton.jit
def _clamp(x: tl.tensor, lowest: tl.constexpr, highest: tl.constexpr) -> tl.tensor:
    """NaN stays."""
    return tl.where(x < lowest, lowest, tl.where(x > highest, highest, x))


@triton.jit
def _hop_weight(op: tl.tuple) -> None:
    """`weight[r, k] = clamp(clamp(reach[r], 1, K) - k, 0, 1)`.

    With `op.grad`, the slope is 1 between the bends and 1/2 on them. Beyond `[1, K]`, only a
    gradient that leads back inside is passed on.
    """
    kind, hop = program_lines(op.lines)[:, None], tl.arange(0, op.hops)[None, :]
    live = kind < op.types
    reach = load(op.reach, kind, 0, live)
    hops = _clamp(reach, 1, op.max_hops)
    left = hops - hop
    store(op.out, kind, hop, live, _clamp(left, 0, 1))
    if op.grad is not None:
        grad = tl.where((left < 0) | (left > 1), 0.0, load(op.grad, kind, hop, live))
        total = tl.sum(tl.where((left == 0) | (left == 1), grad / 2, grad), 1, keep_dims=True)
        leads_away = ((reach > hops) & (total < 0)) | ((reach < hops) & (total > 0))
        store(op.d_reach, kind, 0, live, tl.where(leads_away, 0.0, total))


@plan
def _plan(max_hops: int, dtype: torch.dtype) -> tuple[Launch, int]:
    lines = tile_lines(block(max_hops), dtype)
    matrices = {"reach": 1, "out": max_hops, "grad": max_hops, "d_reach": 1}
    constants = {"max_hops": max_hops, "hops": block(max_hops), "lines": lines}
    return Launch(_hop_weight, matrices, (), ["types"], constants), lines


def _launch(inputs: HopWeight, *others: Tensor | None) -> None:
    (launch, lines), types = _plan(inputs.max_hops, inputs.reach.dtype), inputs.reach.shape[0]
    launch(cdiv(types, lines), 1, (inputs.reach, *others), (), (types,))


def forward(inputs: HopWeight, out: Tensor) -> None:
    _launch(inputs, out, None, None)


def backward(inputs: HopWeight, grad: Tensor, into: Gradients) -> None:
    _launch(inputs, None, grad, into["reach"])

"""Dropout whose mask is a hash of (seed, stream, line, column), the same on every backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Ids, Shape

# One seed serves several dropouts, each with a stream of its own.
INPUT_STREAM, MESSAGE_STREAM, ATTENTION_STREAM, GATE_STREAM, UPDATE_STREAM = range(5)

_LOW_32 = 0xFFFFFFFF


class Dropout(NamedTuple):
    src: Tensor
    seed: Ids  # int64 [1], below 2^62
    dropout: float
    stream: int

    def shapes(self) -> tuple[Shape, ...]:
        return ((self.src.shape[0], self.src.shape[-1]),)


def threshold(dropout: float) -> int:
    """An element is kept if the top 24 bits of its hash are at least this."""
    return round(dropout * 2**24)


def gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _mix(bits: Tensor) -> Tensor:
    """A bijection of 32-bit integers, here held in int64."""
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _LOW_32
    return bits ^ (bits >> 15)


def drop(src: Tensor, seed: Tensor | None, dropout: float, stream: int) -> Tensor:
    if not dropout:
        return src
    assert seed is not None
    line = torch.arange(src.size(0), device=src.device).unsqueeze(1)
    column = torch.arange(src.size(1), device=src.device)
    line_key = _mix(_mix(line ^ seed) + (seed >> 32) + stream * 0x3C6EF372)
    keep = (_mix(line_key + column * 0x61C88647) >> 8) >= threshold(dropout)
    return src * (keep.to(src.dtype) * gain(dropout))


def dropout(inputs: Dropout) -> tuple[Tensor, ...]:
    return (drop(*inputs),)

"""Dropout, with the hash of `reference/dropout.py`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..reference.dropout import gain, threshold
from ..signatures import Dropout
from .tiles import Matrix, block, cdiv, constant, load, matrix, program_lines, store, tile_lines


class Mask(NamedTuple):
    seed: Any
    salt: tl.constexpr
    threshold: tl.constexpr
    gain: tl.constexpr  # a float argument would be rounded to float32


def mask_of(seed: Tensor | None, dropout: float, stream: int) -> Mask | None:
    if not dropout:
        return None
    salt = stream * 0x3C6EF372 % 2**32
    return Mask(seed, constant(salt), constant(threshold(dropout)), constant(gain(dropout)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def drop(src: tl.tensor, mask: Mask, line: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Without a mask it returns `src`. NaN stays NaN, even where dropped."""
    if mask is not None:
        seed = tl.load(mask.seed)
        key = _mix((line ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32)
        key = _mix(key + tl.full((), mask.salt, tl.uint32))
        keep = (_mix(key + column.to(tl.uint32) * 0x61C88647) >> 8) >= mask.threshold
        src = src * (keep.to(src.dtype) * mask.gain)
    return src


@triton.jit(do_not_specialize=["lines"])
def _dropout(
    src: Matrix,
    out: Matrix,
    mask: Mask,
    lines: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    line = program_lines(LINES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = line < lines
    store(out, line, column, live, drop(load(src, line, column, live), mask, line, column))


def dropout_forward(inputs: Dropout) -> tuple[Tensor, ...]:
    src = inputs.src
    out, (lines, width) = src.new_empty(src.shape), src.shape
    if out.numel():
        columns = block(width, 128)
        tile = tile_lines(columns, src.dtype)
        mask = mask_of(inputs.seed, inputs.dropout, inputs.stream)
        _dropout[cdiv(lines, tile), cdiv(width, columns)](
            matrix(src), matrix(out), mask, lines, tile, columns
        )
    return (out,)

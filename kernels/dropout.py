"""Dropout, with the hash of `reference/dropout.py`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.dropout import Dropout, gain, threshold
from .launch import Launch, plan
from .tiles import block, cdiv, load, program_columns, program_lines, store, tile_lines


class Mask(NamedTuple):
    """Constants: a float argument would be rounded to float32."""

    salt: int
    threshold: int
    gain: float


def mask_of(dropout: float, stream: int) -> Mask | None:
    return Mask(stream * 0x3C6EF372 % 2**32, threshold(dropout), gain(dropout)) if dropout else None


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def drop(
    src: tl.tensor, seed: tl.tensor, mask: Mask, line: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Without a mask it returns `src`. NaN stays NaN, even where dropped."""
    if mask is not None:
        bits = tl.load(seed)
        key = _mix((line ^ bits).to(tl.uint32)) + (bits >> 32).to(tl.uint32)
        key = _mix(key + tl.full((), mask.salt, tl.uint32))
        keep = (_mix(key + column.to(tl.uint32) * 0x61C88647) >> 8) >= mask.threshold
        src = src * (keep.to(src.dtype) * mask.gain)
    return src


@triton.jit
def _dropout(op: tl.tuple) -> None:
    """`out = src * mask / (1 - p)`."""
    line, column = program_lines(op.lines)[:, None], program_columns(op.columns)[None, :]
    live = line < op.size
    kept = drop(load(op.src, line, column, live), op.seed, op.mask, line, column)
    store(op.out, line, column, live, kept)


@plan
def _plan(width: int, dtype: torch.dtype, dropout: float, stream: int) -> tuple[Launch, int, int]:
    columns = block(width, 128)
    lines = tile_lines(columns, dtype)
    constants = {"mask": mask_of(dropout, stream), "lines": lines, "columns": columns}
    launch = Launch(_dropout, {"src": width, "out": width}, ["seed"], ["size"], constants)
    return launch, lines, cdiv(width, columns)


def forward(inputs: Dropout, out: Tensor | None) -> None:
    src, seed, dropout, stream = inputs
    size, width = src.shape
    launch, lines, tiles = _plan(width, src.dtype, dropout, stream)
    launch(cdiv(size, lines), tiles, (src, out), (seed,), (size,))

"""How every kernel reads and writes matrices, and how large its tiles are."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..core.private import matmul_precision
from ..core.replay import looked_up
from .launch import Matrix

TILE = 2048  # float32 elements in a tile: 16 for each thread of four warps
MOST_LINES = 64  # in a tile


def cdiv(size: int, block: int) -> int:
    return (size + (block - 1)) // block


def block(size: int, most: int = 2**20, least: int = 1) -> int:
    """The power of two that covers `size`, within limits."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def tile_size(dtype: torch.dtype) -> int:
    return TILE // 2 if dtype == torch.float64 else TILE


def tile_lines(elements: int, dtype: torch.dtype) -> int:
    """How many lines of `elements`, a power of two, make a tile."""
    return max(1, min(MOST_LINES, tile_size(dtype) // elements))


def warp_lines(elements: int) -> int:
    """The same for a program of one warp, which needs no barrier: four elements to a thread."""
    return max(1, min(32, 128 // elements))


def warps(elements: int, dtype: torch.dtype) -> int:
    """More than four only where a single line overflows the tile."""
    return block(4 * elements // tile_size(dtype), 16, 4)


def options(num_warps: int = 4) -> dict[str, Any]:
    """Launch options. Told no limit on registers, ptxas spills a few to fit one more program."""
    if torch.version.hip:
        return {"num_warps": num_warps}
    return {"num_warps": num_warps, "maxnreg": min(255, 2048 // num_warps)}


def allows_tf32() -> bool:
    return looked_up(matmul_precision, "cuda", "matmul") == "tf32"


def dot_precision(dtype: torch.dtype, tf32: bool) -> str:
    return "tf32" if tf32 and dtype != torch.float64 else "ieee"


@triton.jit
def program_lines(LINES: tl.constexpr) -> tl.tensor:
    """This program's share of the grid's first axis, in 64 bits."""
    return tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)


@triton.jit
def program_columns(COLUMNS: tl.constexpr) -> tl.tensor:
    """Its share of the second axis."""
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def zeros(shape: tl.constexpr, like: Matrix) -> tl.tensor:
    """In the dtype that `load` gives."""
    if like.data.dtype.element_ty == tl.float64:
        out = tl.full(shape, 0, tl.float64)
    else:
        out = tl.full(shape, 0, tl.float32)
    return out


@triton.jit
def load(src: Matrix, line: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`src[line, column]` in the accumulator's dtype; 0 where masked or beyond the width."""
    address = src.data + src.first + tl.cast(line, tl.int64) * src.stride + column
    out = tl.load(address, (column < src.width) & mask, 0.0)
    if src.data.dtype.element_ty != tl.float64:
        out = out.to(tl.float32)
    return out


@triton.jit
def store(
    out: Matrix, line: tl.tensor, column: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    """Where `out` is None nothing is stored, and the compiler drops the work on `value`."""
    if out is not None:
        address = out.data + out.first + tl.cast(line, tl.int64) * out.stride + column
        tl.store(address, value.to(out.data.dtype.element_ty), (column < out.width) & mask)


@triton.jit
def lookup(ids: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ids + at, mask, 0).to(tl.int64)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def moments(
    src: Matrix, line: tl.tensor, mask: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and variance of `[lines, 1]` lines, in two passes: a large mean costs nothing."""
    total = zeros((line.shape[0], COLUMNS), src)
    for first in range(0, src.width, COLUMNS):
        total += load(src, line, first + tl.arange(0, COLUMNS)[None, :], mask)
    mean = tl.sum(total, 1, keep_dims=True) / src.width
    total = zeros((line.shape[0], COLUMNS), src)
    for first in range(0, src.width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        centred = tl.where(column < src.width, load(src, line, column, mask) - mean, 0.0)
        total += centred * centred
    return mean, tl.sum(total, 1, keep_dims=True) / src.width

"""How every kernel reads and writes matrices, and how large its tiles are.

A width or stride is a compile-time constant, which is what lets loads be 16 bytes wide at widths
such as 300. A size that changes with the batch is a `do_not_specialize` argument, and never part
of a tuple: Triton specialises on every integer in one. No tuple may have a field named `values` or
`type`: once compiled, those are attributes of the tuple itself.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # float32 elements in a tile: 16 for each thread of four warps
MOST_LINES = 64  # in a tile

# Equal constants are one object, which a launch compares faster.
constant = functools.lru_cache(maxsize=1024, typed=True)(tl.constexpr)

# A tuple that holds both tuples and other things, such as None, must end with a constant: Triton
# 3.6 forgets the constants of any inner tuple after the last one. This one means nothing.
END = constant(0)


class Matrix(NamedTuple):
    data: Any
    width: tl.constexpr
    stride: tl.constexpr
    step: tl.constexpr  # between columns: 1, or 0 where they are expanded


def matrix(tensor: Tensor | None) -> Matrix | None:
    """A vector is one line. Copies only if the columns are apart."""
    if tensor is None:
        return None
    if tensor.dim() == 1:
        tensor = tensor.unsqueeze(0)
    (lines, width), (stride, step) = tensor.shape, tensor.stride()
    if width > 1 and step > 1:
        tensor, stride, step = tensor.contiguous(), width, 1
    if lines < 2:  # any stride is valid, and each would be compiled
        stride = width
    return Matrix(tensor, constant(width), constant(stride), constant(step if width > 1 else 1))


def matrices(inputs: Any, count: int | None = None) -> dict[str, Any]:
    """The first `count` fields of a named tuple, by name."""
    return {name: matrix(getattr(inputs, name)) for name in inputs._fields[:count]}


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def block(size: int, most: int = 2**20, least: int = 1) -> int:
    """The power of two that covers `size`, within limits."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def tile_size(dtype: torch.dtype) -> int:
    return TILE // 2 if dtype == torch.float64 else TILE


def tile_lines(elements: int, dtype: torch.dtype) -> int:
    """How many lines of `elements`, a power of two, make a tile."""
    return max(1, min(MOST_LINES, tile_size(dtype) // elements))


def warps(elements: int, dtype: torch.dtype) -> int:
    """More than four only where a single line overflows the tile."""
    return block(4 * elements // tile_size(dtype), 16, 4)


def options(num_warps: int = 4) -> dict[str, int]:
    """Launch options. Told no limit on registers, ptxas spills a few to fit one more program."""
    if torch.version.hip:
        return {"num_warps": num_warps}
    return {"num_warps": num_warps, "maxnreg": min(255, 2048 // num_warps)}


def dot_precision(dtype: torch.dtype) -> str:
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and dtype != torch.float64 else "ieee"


@triton.jit
def program_lines(LINES: tl.constexpr) -> tl.tensor:
    """This program's share of the grid's first axis, in 64 bits."""
    return tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)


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
    address = src.data + tl.cast(line, tl.int64) * src.stride + column * src.step
    out = tl.load(address, (column < src.width) & mask, 0.0)
    if src.data.dtype.element_ty != tl.float64:
        out = out.to(tl.float32)
    return out


@triton.jit
def store(
    out: Matrix, line: tl.tensor, column: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    address = out.data + tl.cast(line, tl.int64) * out.stride + column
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

"""Tiles in which each line is one head's work on one segment.

A tile is `[lines, block]` and, but for the widest heads, one warp: a thread holds four channels,
and the warp needs no barrier. At width 128 with 4 heads it has one segment, so no lane waits for
a longer one. What is wider than the block is a tuple of such *chunks*.

A head's *slice* of a line starts anywhere, as with 75 channels. It is read through a window that
starts on a whole vector, so that loads stay 16 bytes wide.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launch import Matrix
from .tiles import block, cdiv, load, store

_LANES = 32
_MOST_CHUNKS = 8  # of the keys or the values: a thread then needs under 200 registers
_STEP, _CHUNK = 50, 28  # about the instructions of a step, and those that each chunk adds


class Tiling(NamedTuple):
    heads: int
    block: int
    vector: int  # the channels that a thread loads at once

    @property
    def lines(self) -> int:
        return max(1, _LANES * self.vector // self.block)

    @property
    def warps(self) -> int:
        return max(1, self.block // (_LANES * self.vector))

    def chunks(self, sliced: int, *whole: int) -> int:
        """For a head's slice of a line of width `sliced`, and for whole lines. 0 is no line."""
        spans = _window(sliced // self.heads, self.vector), *whole
        return sum(cdiv(span, self.block) for span in spans)


@triton.constexpr_function
def _window(channels: int, vector: int) -> int:
    return channels and channels + vector - math.gcd(channels, vector)


def tiling(heads: int, dtype: torch.dtype, *lines: tuple[int, ...], apart: bool = False) -> Tiling:
    """The one with the fewest instructions for an edge. Each of `lines` is as for `chunks`.

    With `apart`, each chunk will have a line of the tile to itself.
    """
    vector = math.gcd(2 if dtype == torch.float64 else 4, *[sliced for sliced, *_ in lines])
    spans = [_window(sliced // heads, vector) or max(whole, default=1) for sliced, *whole in lines]
    # A narrower block would leave the warp to several segments, or read parts of cache lines.
    filled = max(_LANES * vector // block(heads), 8 * vector)
    least = block(max(spans), filled, max(vector, 2))

    def cost(tiles: Tiling) -> tuple[int, int]:
        chunks = max(tiles.chunks(*widths) for widths in lines)
        if apart:
            return tiles.warps, tiles.block * chunks * (_STEP + _CHUNK) + _STEP * chunks
        return max(chunks, _MOST_CHUNKS), tiles.block * (_STEP + _CHUNK * chunks)

    sizes = [least << doubled for doubled in range(10) if least << doubled <= 16 * _LANES * vector]
    return min((Tiling(heads, size, vector) for size in sizes), key=cost)


class Tile(NamedTuple):
    """The functions below also read `op.heads` and `op.vector`."""

    head: tl.tensor  # [lines, 1]
    channel: tl.tensor  # [1, block]


@triton.jit
def tile_of(op: tl.tuple, head: tl.tensor, BLOCK: tl.constexpr) -> Tile:
    """Halves too get `op.vector` channels to a thread, so that all tiles have one layout."""
    channel = tl.arange(0, BLOCK)
    if op.vector < BLOCK:
        channel = tl.max_contiguous(tl.multiple_of(channel, op.vector), op.vector)
    return Tile(head, channel[None, :])


@triton.jit
def column_of(tile: Tile, chunk: tl.tensor) -> tl.tensor:
    return chunk * tile.channel.shape[1] + tile.channel


@triton.jit
def window(op: tl.tuple, tile: Tile, WIDTH: tl.constexpr, chunk: tl.tensor) -> tl.tuple:
    """A chunk's columns, those of them to load, and those that are the head's own."""
    channels: tl.constexpr = WIDTH // op.heads
    first, channel = tile.head * channels, column_of(tile, chunk)
    if channels % op.vector == 0 or tile.channel.shape[1] == 1:
        column, loaded = first + channel, channel < channels
        own = loaded
    else:
        column = first // op.vector * op.vector + channel
        loaded = column < (first + channels + (op.vector - 1)) // op.vector * op.vector
        own = (column >= first) & (column < first + channels)
    return column, loaded, own


@triton.jit
def load_slice(op: tl.tuple, src: Matrix, line: tl.tensor, tile: Tile, live: tl.tensor) -> tl.tuple:
    """No chunks if `src` is None. A neighbouring head's channels read as 0."""
    chunks: tl.tuple = ()
    if src is not None:
        size: tl.constexpr = tile.channel.shape[1]
        span: tl.constexpr = _window(src.width // op.heads, min(op.vector, size))
        for chunk in tl.static_range((span + size - 1) // size):
            column, loaded, own = window(op, tile, src.width, chunk)
            found = load(src, line, column, live & loaded)
            if span > src.width // op.heads:
                found = tl.where(own, found, 0.0)
            chunks += (found,)
    return chunks


@triton.jit
def store_window(
    op: tl.tuple,
    out: Matrix,
    line: tl.tensor,
    tile: Tile,
    chunk: tl.tensor,
    live: tl.tensor,
    value: tl.tensor,
) -> None:
    """Only the vectors that a head shares with its neighbours are stored one channel at a time."""
    if out is not None:
        channels: tl.constexpr = out.width // op.heads
        column, _, own = window(op, tile, out.width, chunk)
        if channels % op.vector != 0 and tile.channel.shape[1] > 1:
            first = (tile.head * channels + (op.vector - 1)) // op.vector * op.vector
            end = (tile.head + 1) * channels // op.vector * op.vector
            whole = (column >= first) & (column < end)
            store(out, line, column, live & whole, value)
            own &= ~whole
        store(out, line, column, live & own, value)


@triton.jit
def store_slice(
    op: tl.tuple, out: Matrix, line: tl.tensor, tile: Tile, live: tl.tensor, chunks: tl.tuple
) -> None:
    for chunk in tl.static_range(len(chunks)):
        store_window(op, out, line, tile, chunk, live, chunks[chunk])


@triton.jit
def load_whole(src: Matrix, line: tl.tensor, tile: Tile, live: tl.tensor) -> tl.tuple:
    chunks: tl.tuple = ()
    if src is not None:
        for first in tl.static_range(0, src.width, tile.channel.shape[1]):
            chunks += (load(src, line, first + tile.channel, live),)
    return chunks


@triton.jit
def store_whole(
    out: Matrix, line: tl.tensor, tile: Tile, live: tl.tensor, chunks: tl.tuple
) -> None:
    for chunk in tl.static_range(len(chunks)):
        store(out, line, column_of(tile, chunk), live, chunks[chunk])


@triton.jit
def added(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    """Of equal lengths: Triton 3.6 would mistake `(a, b), ()` for a call with `(a,), (b,)`."""
    tl.static_assert(len(first) == len(second))
    chunks: tl.tuple = ()
    for chunk in tl.static_range(len(first)):
        chunks += (first[chunk] + second[chunk],)
    return chunks


@triton.jit
def scaled(chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    out: tl.tuple = ()
    for chunk in tl.static_range(len(chunks)):
        out += (chunks[chunk] * factor,)
    return out


@triton.jit
def inner(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    """The inner product of each line."""
    terms = first[0] * second[0]
    for chunk in tl.static_range(1, len(first)):
        terms += first[chunk] * second[chunk]
    return tl.sum(terms, 1, keep_dims=True)

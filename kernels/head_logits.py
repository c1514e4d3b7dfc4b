"""GAT's logits. Tiles are `[lines, heads, channels]`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..reference.head_logits import HeadLogits
from .launch import Launch, plan
from .message_sums import MessageSums, share_sums
from .tiles import (
    block,
    cdiv,
    load,
    program_columns,
    program_lines,
    store,
    tile_lines,
    tile_size,
    warps,
    zeros,
)

_LINES_PER_SHARE = 32  # at least, for each program's share of the vectors' gradients


@triton.jit
def _channels(op: tl.tuple, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile's channels lie in a line, and which of them exist."""
    channel = tl.arange(0, op.channel_block)[None, None, :]
    return head * op.channels + channel, (head < op.heads) & (channel < op.channels)


@triton.jit
def _head_logits(op: tl.tuple) -> None:
    """`logit^h = <x^h, vector^h>`, for each of the two vectors."""
    line, head = (
        program_lines(op.lines)[:, None, None],
        program_columns(op.head_block)[None, :, None],
    )
    at, mask = _channels(op, head)
    x = load(op.x, line, at, (line < op.size) & mask)
    logits = tl.sum(x * load(op.first, 0, at, mask), 2, keep_dims=True)
    store(op.first_logits, line, head, line < op.size, logits)
    if op.second is not None:
        logits = tl.sum(x * load(op.second, 0, at, mask), 2, keep_dims=True)
        store(op.second_logits, line, head, line < op.size, logits)


@triton.jit
def _head_logits_backward(op: tl.tuple) -> None:
    """`d_x^h = sum of d_logit^h vector^h`, and a program's share of `sum of d_logit^h x^h`."""
    program, head = tl.program_id(0).to(tl.int64), program_columns(op.head_block)[None, :, None]
    at, mask = _channels(op, head)
    d_first = zeros((op.lines, op.head_block, op.channel_block), op.x)
    d_second = d_first
    for step in range(op.steps):
        line = (program * op.steps + step) * op.lines + tl.arange(0, op.lines)[:, None, None]
        live = line < op.size
        x, upstream = load(op.x, line, at, live & mask), load(op.first_logits, line, head, live)
        d_x = upstream * load(op.first, 0, at, mask)
        d_first += upstream * x
        if op.second is not None:
            upstream = load(op.second_logits, line, head, live)
            d_x += upstream * load(op.second, 0, at, mask)
            d_second += upstream * x
        store(op.d_x, line, at, live & mask, d_x)
    store(op.shares, program, at, mask, tl.sum(d_first, 0, keep_dims=True))
    store(op.shares, program, op.x.width + at, mask, tl.sum(d_second, 0, keep_dims=True))


class _Plan(NamedTuple):
    forward: Launch
    backward: Launch
    lines: int
    share_lines: int
    head_tiles: int
    sums: MessageSums


@plan
def _plan(width: int, heads: int, dtype: torch.dtype) -> _Plan:
    channel_block = block(width // heads)
    head_block = block(heads, max(1, tile_size(dtype) // channel_block))
    elements = 2 * head_block * channel_block
    lines = tile_lines(elements, dtype)
    steps = cdiv(_LINES_PER_SHARE, lines)
    matrices = dict.fromkeys(("x", "first", "second"), width)
    matrices |= {"first_logits": heads, "second_logits": heads}
    gradients = {"d_x": width, "shares": 2 * width}
    constants = {"heads": heads, "channels": width // heads, "lines": lines, "steps": steps}
    rest = (), ["size"], constants | {"head_block": head_block, "channel_block": channel_block}
    num_warps = warps(elements, dtype)
    return _Plan(
        Launch(_head_logits, matrices, *rest, num_warps=num_warps),
        Launch(_head_logits_backward, {**matrices, **gradients}, *rest, num_warps=num_warps),
        lines,
        lines * steps,
        cdiv(heads, head_block),
        share_sums(width, width, dtype),
    )


def forward(inputs: HeadLogits, first: Tensor, second: Tensor | None) -> None:
    size, width = inputs.x.shape
    found = _plan(width, inputs.heads, first.dtype)
    grid = cdiv(size, found.lines), found.head_tiles
    found.forward(*grid, (*inputs[:3], first, second), (), (size,))


def backward(inputs: HeadLogits, first: Tensor, second: Tensor | None, into: Gradients) -> None:
    size, width = inputs.x.shape
    found = _plan(width, inputs.heads, first.dtype)
    programs = cdiv(size, found.share_lines)
    shares = first.new_empty(programs, 2 * width)
    matrices = *inputs[:3], first, second, into.get("x"), shares
    found.backward(programs, found.head_tiles, matrices, (), (size,))
    found.sums.of_shares(shares, into.get("first"), into.get("second"))

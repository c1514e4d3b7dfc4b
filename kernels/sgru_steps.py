"""The two pointwise steps of the symmetrically gated recurrent unit.

In backward a program takes `op.steps` tiles of lines, and leaves its sums for the parameters in
one line of `op.shares`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import NORM_EPS
from ..reference.sgru import GatedMix, GatedNorm
from .dropout import drop, mask_of
from .launch import Columns, Launch, Matrix, plan
from .tiles import block, cdiv, load, options, program_columns, store, tile_size, zeros

_EPS = tl.constexpr(NORM_EPS)
_LINES_PER_SHARE, _MOST_SHARES = 16, 2048


NOWHERE = Columns(0, 1)


class Shares(NamedTuple):
    """Where backward's sums go: those for the norm's gain and shift, and those for the biases."""

    lines: Tensor | None = None
    norm: Columns = NOWHERE
    gates: Columns = NOWHERE


class _Half(NamedTuple):
    """Of `[input; state]`. With a tile for each, no sum along a short line crosses warps."""

    gate: tl.tensor
    gated: tl.tensor
    normed: tl.tensor


@triton.jit
def _lines(op: tl.tuple, step: tl.tensor) -> tl.tensor:
    first = (tl.program_id(0).to(tl.int64) * op.steps + step) * op.lines
    return first + tl.arange(0, op.lines)[:, None]


@triton.jit
def _gated(
    op: tl.tuple, src: Matrix, line: tl.tensor, channel: tl.tensor, first: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate, live = zeros((1, 1), src) + 1, line < op.size
    if op.gates is not None:
        gate = tl.sigmoid(load(op.gates, line, channel + first, live & (channel < src.width)))
    return gate, gate * load(src, line, channel, live)


@triton.jit
def _mean(op: tl.tuple, both: tl.tensor) -> tl.tensor:
    return tl.sum(both, 1, keep_dims=True) / op.weight.width


@triton.jit
def _normalise(op: tl.tuple, line: tl.tensor, channel: tl.tensor) -> tuple[_Half, _Half, tl.tensor]:
    gate_i, i = _gated(op, op.input, line, channel, 0)
    gate_h, h = _gated(op, op.state, line, channel, op.input.width)
    mean, exists = _mean(op, i + h), channel < op.input.width
    off_i, off_h = tl.where(exists, i - mean, 0.0), tl.where(exists, h - mean, 0.0)
    rstd = tl.rsqrt(_mean(op, off_i * off_i + off_h * off_h) + _EPS)
    return _Half(gate_i, i, off_i * rstd), _Half(gate_h, h, off_h * rstd), rstd


@triton.jit
def _store_normed(
    op: tl.tuple, half: _Half, line: tl.tensor, column: tl.tensor, exists: tl.tensor
) -> None:
    out = half.normed * load(op.weight, 0, column, exists) + load(op.bias, 0, column, exists)
    store(
        op.out, line, column, exists & (line < op.size), drop(out, op.seed, op.mask, line, column)
    )


@triton.jit
def _gated_norm(op: tl.tuple) -> None:
    """`dropout(layer_norm([input; state] * sigmoid(gates)))`."""
    line, channel = _lines(op, 0), tl.arange(0, op.columns)[None, :]
    i, h, _ = _normalise(op, line, channel)
    _store_normed(op, i, line, channel, channel < op.input.width)
    _store_normed(op, h, line, channel + op.input.width, channel < op.input.width)


@triton.jit
def _upstream(op: tl.tuple, line: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return drop(load(op.grad, line, column, mask), op.seed, op.mask, line, column)


@triton.jit
def _through_gate(
    op: tl.tuple,
    half: _Half,
    d_gated: tl.tensor,
    out: Matrix,
    earlier: Matrix,
    line: tl.tensor,
    channel: tl.tensor,
    first: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of both factors, and returns the gate's."""
    mask, d_src = (line < op.size) & (channel < op.input.width), d_gated * half.gate
    if earlier is not None:
        d_src += load(earlier, line, channel, mask)
    store(out, line, channel, mask, d_src)
    d_gate = d_gated * half.gated * (1 - half.gate)
    store(op.d_gates, line, channel + first, mask, d_gate)
    return d_gate


@triton.jit
def _share(shares: Matrix, column: tl.tensor, exists: tl.tensor, terms: tl.tensor) -> None:
    store(shares, tl.program_id(0), column, exists, tl.sum(terms, 0, keep_dims=True))


@triton.jit
def _gated_norm_backward(op: tl.tuple) -> None:
    """With `g = gamma * dropout(grad)` and the normed `n`: `rstd * (g - mean(g) - n mean(g n))`.

    That passes through the gate to both factors.
    """
    width: tl.constexpr = op.input.width
    left = tl.arange(0, op.columns)[None, :]
    right, exists, none = left + width, left < width, zeros((op.lines, op.columns), op.input)
    gain_i, gain_h, shift_i, shift_h, gate_i, gate_h = none, none, none, none, none, none
    for step in range(op.steps):
        line = _lines(op, step)
        mask = exists & (line < op.size)
        d_i, d_h = _upstream(op, line, left, mask), _upstream(op, line, right, mask)
        i, h, rstd = _normalise(op, line, left)
        gain_i, gain_h = gain_i + d_i * i.normed, gain_h + d_h * h.normed
        shift_i, shift_h = shift_i + d_i, shift_h + d_h
        d_i, d_h = d_i * load(op.weight, 0, left, exists), d_h * load(op.weight, 0, right, exists)
        offset, slope = _mean(op, d_i + d_h), _mean(op, d_i * i.normed + d_h * h.normed)
        d_i, d_h = (
            (d_i - offset - i.normed * slope) * rstd,
            (d_h - offset - h.normed * slope) * rstd,
        )
        gate_i += _through_gate(op, i, d_i, op.d_input, op.earlier_input, line, left, 0)
        gate_h += _through_gate(op, h, d_h, op.d_state, op.earlier_state, line, left, width)
    _share(op.of_norm, left, exists, gain_i)
    _share(op.of_norm, right, exists, gain_h)
    _share(op.of_norm, left + 2 * width, exists, shift_i)
    _share(op.of_norm, right + 2 * width, exists, shift_h)
    _share(op.of_gates, left, exists, gate_i)
    _share(op.of_gates, right, exists, gate_h)


@triton.jit
def _gated_mix(op: tl.tuple) -> None:
    """`out = w_i i + w_h h + w_u tanh(update)`, where `w = softmax(g_i, g_h, 0)`.

    With `op.grad`, a part gets `grad w`, and its logit `grad w (part - out)`. The shares are those
    of the three logits, and of the update.
    """
    width: tl.constexpr = op.input.width
    column = program_columns(op.columns)[None, :]
    exists, none = column < width, zeros((op.lines, op.columns), op.input)
    of_i, of_h, of_update = none, none, none
    for step in range(op.steps):
        line = _lines(op, step)
        mask = exists & (line < op.size)
        g_i, g_h = load(op.gates, line, column, mask), load(op.gates, line, column + width, mask)
        peak = tl.maximum(tl.maximum(g_i, g_h), 0.0)
        w_i, w_h, w_u = tl.exp(g_i - peak), tl.exp(g_h - peak), tl.exp(-peak)
        inverse = 1 / (w_i + w_h + w_u)
        w_i, w_h, w_u = w_i * inverse, w_h * inverse, w_u * inverse
        i, h = load(op.input, line, column, mask), load(op.state, line, column, mask)
        u = 2 * tl.sigmoid(2 * load(op.update, line, column, mask)) - 1  # tanh
        mixed = w_i * i + w_h * h + w_u * u
        store(op.out, line, column, mask, mixed)
        if op.grad is not None:
            upstream = load(op.grad, line, column, mask)
            d_i, d_h, d_update = upstream * w_i, upstream * w_h, upstream * w_u * (1 - u * u)
            store(op.d_input, line, column, mask, d_i)
            store(op.d_state, line, column, mask, d_h)
            d_i, d_h = d_i * (i - mixed), d_h * (h - mixed)
            store(op.d_gates, line, column, mask, d_i)
            store(op.d_gates, line, column + width, mask, d_h)
            store(op.d_update, line, column, mask, d_update)
            of_i, of_h, of_update = of_i + d_i, of_h + d_h, of_update + d_update
    _share(op.of_gates, column, exists, of_i)
    _share(op.of_gates, column + width, exists, of_h)
    _share(op.of_gates, column + 2 * width, exists, -(of_i + of_h))
    _share(op.of_gates, column + 3 * width, exists, of_update)


def _stride(gates: Tensor | None) -> int:
    """That of their gradient too. Both may be one half of all four gates."""
    return 0 if gates is None else gates.stride()[0]


def _tile_lines(columns: int, dtype: torch.dtype) -> int:
    return max(1, min(_LINES_PER_SHARE, tile_size(dtype) // columns))


def _lines_per_share(size: int) -> int:
    return _LINES_PER_SHARE * (size // (_LINES_PER_SHARE * _MOST_SHARES) + 1)


def num_shares(size: int) -> int:
    return cdiv(size, _lines_per_share(size))


def _grid(size: int, lines: int, backward: bool) -> tuple[int, tuple[int, int]]:
    """The programs, and the two sizes, for tiles of so many lines."""
    if backward:
        return num_shares(size), (size, _lines_per_share(size) // lines)
    return cdiv(size, lines), (size, 1)


@plan
def _norm_plan(
    width: int,
    stride: int,
    dtype: torch.dtype,
    dropout: float,
    stream: int,
    shares: tuple[Columns, Columns] | None,
) -> tuple[Launch, int]:
    """Also returns a tile's lines. With `shares` it is backward."""
    columns, both, gates = block(width), 2 * width, Columns(2 * width, stride)
    lines = _tile_lines(columns, dtype)
    matrices: dict[str, int | Columns] = {"input": width, "state": width, "gates": gates}
    matrices |= {"weight": both, "bias": both, "grad" if shares else "out": both}
    if shares:
        matrices |= dict.fromkeys(("earlier_input", "earlier_state", "d_input", "d_state"), width)
        matrices |= {"d_gates": gates, "of_norm": shares[0], "of_gates": shares[1]}
    constants = {"mask": mask_of(dropout, stream), "lines": lines, "columns": columns}
    kernel, warps = _gated_norm_backward if shares else _gated_norm, block(columns // 128, 16, 8)
    return Launch(kernel, matrices, ["seed"], ["size", "steps"], constants, **options(warps)), lines


def _norm(inputs: GatedNorm, shares: Shares | None, *others: Tensor | None) -> None:
    (size, width), stride = inputs.input.shape, _stride(inputs.gates)
    options = inputs.input.dtype, inputs.dropout, inputs.stream, shares and shares[1:]
    launch, lines = _norm_plan(width, stride, *options)
    programs, sizes = _grid(size, lines, shares is not None)
    launch(programs, 1, (*inputs[:5], *others), (inputs.seed,), sizes)


def normalise(inputs: GatedNorm, out: Tensor) -> None:
    _norm(inputs, None, out)


def normalise_backward(
    inputs: GatedNorm, grad: Tensor, earlier: Gradients, into: Gradients, shares: Shares
) -> None:
    """The gradients of `input` and `state` start from those in `earlier`."""
    outputs = *map(earlier.get, ("input", "state")), *map(into.get, ("input", "state", "gates"))
    of_gates = shares.lines if shares.gates.width else None
    _norm(inputs, shares, grad, *outputs, shares.lines, of_gates)


@plan
def _mix_plan(
    width: int, stride: int, dtype: torch.dtype, shares: Columns
) -> tuple[Launch, int, int]:
    columns = block(width, 64)
    lines = _tile_lines(columns, dtype)
    widths = width, width, Columns(2 * width, stride), width
    inputs: dict[str, int | Columns] = dict(zip(GatedMix._fields, widths, strict=True))
    matrices = inputs | {"out": width, "grad": width} | {f"d_{k}": v for k, v in inputs.items()}
    constants = {"lines": lines, "columns": columns}
    launch = Launch(
        _gated_mix, matrices | {"of_gates": shares}, (), ["size", "steps"], constants, **options()
    )
    return launch, lines, cdiv(width, columns)


def mix(
    inputs: GatedMix, out: Tensor | None, grad: Tensor | None, into: Gradients, shares: Shares
) -> None:
    """With `out` it is forward, and with `grad` backward."""
    size, width = inputs.input.shape
    launch, lines, tiles = _mix_plan(width, _stride(inputs.gates), inputs.input.dtype, shares.gates)
    programs, sizes = _grid(size, lines, grad is not None)
    matrices = *inputs, out, grad, *map(into.get, GatedMix._fields), shares.lines
    launch(programs, tiles, matrices, (), sizes)

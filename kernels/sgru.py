"""The two pointwise stages of the symmetrically gated recurrent unit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..signatures import NORM_EPS, GatedMix, GatedNorm, Gradients, accumulator
from .dropout import drop, mask_of
from .tiles import (
    END,
    Matrix,
    block,
    cdiv,
    load,
    matrices,
    matrix,
    program_lines,
    store,
    tile_lines,
    warps,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
_LINES_PER_SHARE = 16  # at least, for each program's share of the norm's parameter gradients


class _Norm(NamedTuple):
    input: Any
    state: Any
    gates: Any
    weight: Any
    bias: Any
    mask: Any
    end: tl.constexpr = END


class _Mix(NamedTuple):
    input: Any
    state: Any
    gates: Any
    update: Any


class _NormGradients(NamedTuple):
    input: Any
    state: Any
    gates: Any
    shares: Any  # two lines for each program: weight and bias
    end: tl.constexpr = END


@triton.jit
def _normalise(
    op: _Norm, line: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Tiles are `[lines, 2, columns]`: the input, then the state."""
    half, channel = tl.arange(0, 2)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    column, mask = half * op.input.width + channel, live & (channel < op.input.width)
    joined = tl.where(
        half == 0, load(op.input, line, channel, live), load(op.state, line, channel, live)
    )
    gate = zeros((1, 1, 1), op.input) + 1
    if op.gates is not None:
        gate = tl.sigmoid(load(op.gates, line, column, mask))
        joined *= gate
    centred = tl.where(mask, joined - _mean(op, joined), 0.0)
    rstd = tl.rsqrt(_mean(op, centred * centred) + _EPS)
    return column, mask, gate, joined, centred * rstd, rstd


@triton.jit
def _mean(op: _Norm, tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 2, keep_dims=True), 1, keep_dims=True) / op.weight.width


@triton.jit(do_not_specialize=["lines"])
def _gated_norm(
    op: _Norm, out: Matrix, lines: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """`dropout(layer_norm([input; state] * sigmoid(gates)))`."""
    line = program_lines(LINES)[:, None, None]
    column, mask, _, _, normed, _ = _normalise(op, line, line < lines, COLUMNS)
    exists = tl.arange(0, COLUMNS)[None, None, :] < op.input.width
    normed = normed * load(op.weight, 0, column, exists) + load(op.bias, 0, column, exists)
    store(out, line, column, mask, drop(normed, op.mask, line, column))


@triton.jit(do_not_specialize=["lines"])
def _gated_norm_backward(
    op: _Norm,
    grad: Matrix,
    out: _NormGradients,
    lines: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    half, channel = tl.arange(0, 2)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    exists, program = channel < op.input.width, tl.program_id(0).to(tl.int64)
    weight = load(op.weight, 0, half * op.input.width + channel, exists)
    d_weight = zeros((LINES, 2, COLUMNS), op.input)
    d_bias = d_weight
    for step in range(STEPS):
        line = (program * STEPS + step) * LINES + tl.arange(0, LINES)[:, None, None]
        live = line < lines
        column, mask, gate, joined, normed, rstd = _normalise(op, line, live, COLUMNS)
        upstream = drop(load(grad, line, column, mask), op.mask, line, column)
        d_weight += upstream * normed
        d_bias += upstream
        upstream *= weight
        d_joined = (upstream - _mean(op, upstream) - normed * _mean(op, upstream * normed)) * rstd
        if op.gates is not None:
            store(out.gates, line, column, mask, d_joined * joined * (1 - gate))
        both = channel + half * 0
        store(out.input, line, both, live & (half == 0), d_joined * gate)
        store(out.state, line, both, live & (half == 1), d_joined * gate)
    at = half * op.input.width + channel
    store(out.shares, 2 * program, at, exists, tl.sum(d_weight, 0, keep_dims=True))
    store(out.shares, 2 * program + 1, at, exists, tl.sum(d_bias, 0, keep_dims=True))


def _norm_operands(inputs: GatedNorm) -> _Norm:
    return _Norm(**matrices(inputs, 5), mask=mask_of(*inputs[5:]))


def gated_norm_forward(inputs: GatedNorm) -> tuple[Tensor, ...]:
    (lines, width), dtype = inputs.input.shape, inputs.input.dtype
    out, columns = inputs.input.new_empty(lines, 2 * width), block(width)
    if lines:
        tile = tile_lines(2 * columns, dtype)
        _gated_norm[(cdiv(lines, tile),)](
            _norm_operands(inputs),
            matrix(out),
            lines,
            tile,
            columns,
            num_warps=warps(2 * columns, dtype),
        )
    return (out,)


def _like(inputs: GatedNorm | GatedMix, names: tuple[str, ...]) -> Gradients:
    tensors = ((name, getattr(inputs, name)) for name in names)
    return {name: like.new_empty(like.shape) for name, like in tensors if like is not None}


def gated_norm_backward(inputs: GatedNorm, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    (lines, width), dtype = inputs.input.shape, inputs.input.dtype
    columns = block(width)
    tile = tile_lines(4 * columns, dtype)  # twice as much is held as in forward
    steps = cdiv(_LINES_PER_SHARE, tile)
    programs = cdiv(lines, tile * steps)
    names = _NormGradients._fields[:3]
    found = _like(inputs, names)
    shares = inputs.input.new_empty(programs, 2, 2 * width, dtype=accumulator(dtype))
    if lines:
        out = _NormGradients(*map(matrix, [*map(found.get, names), shares.flatten(0, 1)]))
        _gated_norm_backward[(programs,)](
            _norm_operands(inputs),
            matrix(grads[0]),
            out,
            lines,
            tile,
            columns,
            steps,
            num_warps=warps(4 * columns, dtype),
        )
    if needs & {"weight", "bias"}:
        found["weight"], found["bias"] = shares.sum(0)
    return found


@triton.jit(do_not_specialize=["lines"])
def _gated_mix(
    op: _Mix,
    grad: Matrix,
    out: _Mix,
    lines: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Mixes by `softmax(g_i, g_h, 0)` into the matrix `out`; with `grad`, `out` holds gradients."""
    line = program_lines(LINES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask, second = (line < lines) & (column < op.input.width), column + op.input.width
    g_i, g_h = load(op.gates, line, column, mask), load(op.gates, line, second, mask)
    peak = tl.maximum(tl.maximum(g_i, g_h), 0.0)
    w_i, w_h, w_u = tl.exp(g_i - peak), tl.exp(g_h - peak), tl.exp(-peak)
    inverse = 1 / (w_i + w_h + w_u)
    w_i, w_h, w_u = w_i * inverse, w_h * inverse, w_u * inverse
    i, h = load(op.input, line, column, mask), load(op.state, line, column, mask)
    u = 2 * tl.sigmoid(2 * load(op.update, line, column, mask)) - 1  # tanh
    mixed = w_i * i + w_h * h + w_u * u
    if grad is None:
        store(out, line, column, mask, mixed)
    else:
        upstream = load(grad, line, column, mask)
        store(out.input, line, column, mask, upstream * w_i)
        store(out.state, line, column, mask, upstream * w_h)
        store(out.gates, line, column, mask, upstream * w_i * (i - mixed))
        store(out.gates, line, second, mask, upstream * w_h * (h - mixed))
        store(out.update, line, column, mask, upstream * w_u * (1 - u * u))


def _mix(inputs: GatedMix, grad: Tensor | None, out: Matrix | _Mix | None) -> None:
    lines, width = inputs.input.shape
    if lines:
        columns = block(width, 128)
        tile = tile_lines(2 * columns, inputs.input.dtype)
        _gated_mix[cdiv(lines, tile), cdiv(width, columns)](
            _Mix._make(map(matrix, inputs)), matrix(grad), out, lines, tile, columns
        )


def gated_mix_forward(inputs: GatedMix) -> tuple[Tensor, ...]:
    out = inputs.input.new_empty(inputs.input.shape)
    _mix(inputs, None, matrix(out))
    return (out,)


def gated_mix_backward(inputs: GatedMix, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    found = _like(inputs, GatedMix._fields)
    _mix(inputs, grads[0], _Mix._make(map(matrix, found.values())))
    return found

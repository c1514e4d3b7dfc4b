"""The two pointwise stages of the symmetrically gated recurrent unit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import NORM_EPS, accumulator
from ..reference.sgru import GatedMix, GatedNorm
from .dropout import drop, mask_of
from .launch import Columns, Launch, Matrix, plan
from .message_sums import share_sums
from .tiles import (
    block,
    cdiv,
    load,
    program_columns,
    program_lines,
    store,
    tile_lines,
    warps,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
_LINES_PER_SHARE = 16  # at least, for each program's share of the norm's parameter gradients


@triton.jit
def _normalise(op: tl.tuple, line: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """Tiles are `[lines, 2, columns]`: the input, then the state."""
    half, channel = tl.arange(0, 2)[None, :, None], tl.arange(0, op.columns)[None, None, :]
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
def _mean(op: tl.tuple, tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 2, keep_dims=True), 1, keep_dims=True) / op.weight.width


@triton.jit
def _gated_norm(op: tl.tuple) -> None:
    """`dropout(layer_norm([input; state] * sigmoid(gates)))`."""
    line = program_lines(op.lines)[:, None, None]
    column, mask, _, _, normed, _ = _normalise(op, line, line < op.size)
    exists = tl.arange(0, op.columns)[None, None, :] < op.input.width
    normed = normed * load(op.weight, 0, column, exists) + load(op.bias, 0, column, exists)
    store(op.out, line, column, mask, drop(normed, op.seed, op.mask, line, column))


@triton.jit
def _add_into(
    out: Matrix, earlier: Matrix, line: tl.tensor, at: tl.tensor, mask: tl.tensor, term: tl.tensor
) -> None:
    if out is not None:
        store(out, line, at, mask, load(earlier, line, at, mask) + term)


@triton.jit
def _gated_norm_backward(op: tl.tuple) -> None:
    """With `g = gamma * dropout(grad)` and the normed `n`: `rstd * (g - mean(g) - n mean(g n))`.

    That passes through the gate to both factors. Each program leaves its shares for the parameters.
    """
    half, channel = tl.arange(0, 2)[None, :, None], tl.arange(0, op.columns)[None, None, :]
    exists, program = channel < op.input.width, tl.program_id(0).to(tl.int64)
    weight = load(op.weight, 0, half * op.input.width + channel, exists)
    d_weight = zeros((op.lines, 2, op.columns), op.input)
    d_bias = d_weight
    for step in range(op.steps):
        line = (program * op.steps + step) * op.lines + tl.arange(0, op.lines)[:, None, None]
        live = line < op.size
        column, mask, gate, joined, normed, rstd = _normalise(op, line, live)
        upstream = drop(load(op.grad, line, column, mask), op.seed, op.mask, line, column)
        d_weight += upstream * normed
        d_bias += upstream
        upstream *= weight
        d_joined = (upstream - _mean(op, upstream) - normed * _mean(op, upstream * normed)) * rstd
        store(op.d_gates, line, column, mask, d_joined * joined * (1 - gate))
        both = channel + half * 0
        _add_into(op.d_input, op.earlier_input, line, both, live & (half == 0), d_joined * gate)
        _add_into(op.d_state, op.earlier_state, line, both, live & (half == 1), d_joined * gate)
    at = half * op.input.width + channel
    store(op.shares, program, at, exists, tl.sum(d_weight, 0, keep_dims=True))
    store(op.shares, program, op.weight.width + at, exists, tl.sum(d_bias, 0, keep_dims=True))


def _stride(gates: Tensor | None) -> int:
    """That of their gradient too. Both may be one half of all four gates."""
    return 0 if gates is None else gates.stride()[0]


@plan
def _norm_plan(
    width: int, stride: int, dtype: torch.dtype, dropout: float, stream: int, backward: bool
) -> tuple[Launch, int]:
    """Also returns a program's lines."""
    columns, both = block(width), 2 * width
    elements = columns * (4 if backward else 2)
    lines = tile_lines(elements, dtype)
    steps = cdiv(_LINES_PER_SHARE, lines) if backward else 1
    matrices: dict[str, int | Columns] = {
        "input": width,
        "state": width,
        "gates": Columns(2 * width, stride),
    }
    matrices |= {"weight": both, "bias": both, "grad" if backward else "out": both}
    if backward:
        matrices |= dict.fromkeys(("earlier_input", "earlier_state", "d_input", "d_state"), width)
        matrices |= {"d_gates": Columns(2 * width, stride), "shares": 2 * both}
    constants = {
        "mask": mask_of(dropout, stream),
        "lines": lines,
        "columns": columns,
        "steps": steps,
    }
    kernel, num_warps = _gated_norm_backward if backward else _gated_norm, warps(elements, dtype)
    return Launch(
        kernel, matrices, ["seed"], ["size"], constants, num_warps=num_warps
    ), lines * steps


def norm_forward(inputs: GatedNorm, out: Tensor) -> None:
    (size, width), dtype = inputs.input.shape, inputs.input.dtype
    launch, lines = _norm_plan(
        width, _stride(inputs.gates), dtype, inputs.dropout, inputs.stream, False
    )
    launch(cdiv(size, lines), 1, (*inputs[:5], out), (inputs.seed,), (size,))


def norm_backward(inputs: GatedNorm, grad: Tensor, earlier: Gradients, into: Gradients) -> None:
    """The gradients of `input` and `state` start from those in `earlier`."""
    (size, width), dtype = inputs.input.shape, inputs.input.dtype
    launch, lines = _norm_plan(
        width, _stride(inputs.gates), dtype, inputs.dropout, inputs.stream, True
    )
    shares = grad.new_empty(cdiv(size, lines), 4 * width, dtype=accumulator(dtype))
    outputs = *map(earlier.get, ("input", "state")), *map(into.get, ("input", "state", "gates"))
    launch(shares.shape[0], 1, (*inputs[:5], grad, *outputs, shares), (inputs.seed,), (size,))
    sums = share_sums(2 * width, 2 * width, shares.dtype)
    sums.of_shares(shares, into.get("weight"), into.get("bias"))


@triton.jit
def _gated_mix(op: tl.tuple) -> None:
    """`out = w_i i + w_h h + w_u tanh(update)`, where `w = softmax(g_i, g_h, 0)`.

    With `op.grad`, a part gets `grad w`, and its logit `grad w (part - out)`.
    """
    line, column = program_lines(op.lines)[:, None], program_columns(op.columns)[None, :]
    mask, second = (line < op.size) & (column < op.input.width), column + op.input.width
    g_i, g_h = load(op.gates, line, column, mask), load(op.gates, line, second, mask)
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
        store(op.d_input, line, column, mask, upstream * w_i)
        store(op.d_state, line, column, mask, upstream * w_h)
        store(op.d_gates, line, column, mask, upstream * w_i * (i - mixed))
        store(op.d_gates, line, second, mask, upstream * w_h * (h - mixed))
        store(op.d_update, line, column, mask, upstream * w_u * (1 - u * u))


@plan
def _mix_plan(width: int, stride: int, dtype: torch.dtype) -> tuple[Launch, int, int]:
    columns = block(width, 128)
    lines = tile_lines(2 * columns, dtype)
    inputs = dict(
        zip(GatedMix._fields, (width, width, Columns(2 * width, stride), width), strict=True)
    )
    matrices = inputs | {"out": width, "grad": width} | {f"d_{k}": v for k, v in inputs.items()}
    launch = Launch(_gated_mix, matrices, (), ["size"], {"lines": lines, "columns": columns})  # type: ignore[arg-type]
    return launch, lines, cdiv(width, columns)


def _mix(inputs: GatedMix, out: Tensor | None, grad: Tensor | None, into: Gradients) -> None:
    size, width = inputs.input.shape
    launch, lines, tiles = _mix_plan(width, _stride(inputs.gates), inputs.input.dtype)
    matrices = *inputs, out, grad, *map(into.get, GatedMix._fields)
    launch(cdiv(size, lines), tiles, matrices, (), (size,))


def mix_forward(inputs: GatedMix, out: Tensor) -> None:
    _mix(inputs, out, None, {})


def mix_backward(inputs: GatedMix, grad: Tensor, into: Gradients) -> None:
    _mix(inputs, None, grad, into)

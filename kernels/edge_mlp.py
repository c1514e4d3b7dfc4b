"""The residual edge MLP: `m = x[u] + W_B celu(rstd * (P[u] + T[r]) + b) + b_B`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import PER_ROW, Gradients, num_lines
from ..core.precision import NORM_EPS, accumulator
from ..reference.edge_mlp import EdgeMlp
from .launch import Columns, Launch, Tensors, plan
from .message_sums import Layout, MessageSums, sum_of
from .tiles import (
    add_product,
    allows_tf32,
    block,
    cdiv,
    dot_precision,
    load,
    lookup,
    moments,
    options,
    program_columns,
    program_lines,
    store,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
LARGE = 2**21  # elements of the messages, from which on tiles twice as tall still fill a GPU
_FULL = 2**11  # warps that fill it, each with a part of W_B's gradient


class _Lines(NamedTuple):
    """`[lines, 1]` each."""

    id: tl.tensor
    live: tl.tensor
    source: tl.tensor
    table: tl.tensor


@triton.jit
def _in_use(op: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The rows that have an edge, and those with the self edges. A padded graph has more."""
    rows = tl.load(op.graph.source_row_ptr + op.sources)
    return rows, rows + op.graph.num_self


@triton.jit
def _find_lines(op: tl.tuple, place: tl.tensor) -> _Lines:
    """The rows in use come first, then the self edges, then the padding."""
    graph = op.graph
    rows, used = _in_use(op)
    listed, own = place < rows, place - rows
    line = tl.where(
        listed, place, tl.where(place < used, own + graph.num_rows, place - graph.num_self)
    )
    source = tl.where(listed, lookup(graph.source_of_row, place, listed), own + graph.self_offset)
    table = tl.where(listed, lookup(graph.type_of_row, place, listed), op.last_table)
    return _Lines(line, place < used, source, table)


@triton.jit
def _norm(op: tl.tuple, line: _Lines) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mean of `x[u]`; that, less the edge vector's; and the `rstd` of both together."""
    mean = zeros((op.lines, 1), op.x)
    gap, rstd = mean, mean + 1
    if op.edge_moments is not None:
        mean, variance = moments(op.x, line.source, line.live, op.strip)
        gap = mean - load(op.edge_moments, line.table, 0, line.live)
        rest = load(op.edge_moments, line.table, 1, line.live) + gap * gap * op.share  # Chan et al.
        rstd = tl.rsqrt(variance * op.share + rest * (1 - op.share) + _EPS)
    return mean, gap, rstd


@triton.jit
def _hidden(op: tl.tuple, line: _Lines, rstd: tl.tensor, column: tl.tensor) -> tl.tuple:
    """`rstd * (P[u] + T[r])`, the CELU's output, and its slope."""
    hidden = load(op.edge_hidden, line.table, column, line.live)
    hidden = (hidden + load(op.node_hidden, line.source, column, line.live)) * rstd
    shifted = hidden + load(op.bias_a, 0, column, True)
    slope = tl.where(shifted > 0, 1.0, tl.exp(shifted))
    return hidden, tl.where(shifted > 0, shifted, slope - 1), slope


@triton.jit
def _edge_mlp(op: tl.tuple) -> None:
    """`m = x[u] + W_B z + b_B`, where `z = celu(h + b)` and `h = rstd * (P[u] + T[r])`."""
    place, column = program_lines(op.lines)[:, None], program_columns(op.columns)[None, :]
    line, exists = _find_lines(op, place), place < op.graph.num_rows + op.graph.num_self
    if tl.program_id(0) * op.lines < _in_use(op)[1]:
        rstd, total = _norm(op, line)[2], zeros((op.lines, op.columns), op.x)
        for first in range(0, op.x.width, op.inner):
            inner = first + tl.arange(0, op.inner)
            _, active, _ = _hidden(op, line, rstd, inner[None, :])
            weight = load(op.weight_b, column, inner[:, None], column < op.x.width)
            total = add_product(total, active.to(op.factors), weight.to(op.factors), op.precision)
        total += load(op.bias_b, 0, column, True)
        if op.residual:
            total += load(op.x, line.source, column, line.live)
        store(op.out, line.id, column, exists, total)
    else:
        store(op.out, line.id, column, exists, zeros((op.lines, op.columns), op.x))


@triton.jit
def _edge_mlp_backward(op: tl.tuple) -> None:
    """`d_h = (W_B^T d_m) celu'`. Then `P[u]` and `T[r]` each get `rstd d_h`.

    The variance of `[x; a]` gets `-rstd^2 <d_h, h> / 2`, which passes to `x[u]`, beside `d_m`, and
    to the edge's moments. Each program leaves its sums of `d_h` and `d_m` for the two biases.
    """
    program = tl.program_id(0)
    if program * op.lines >= _in_use(op)[1]:
        for start in range(0, op.shares.width, op.columns):
            column = start + tl.arange(0, op.columns)[None, :]
            store(op.shares, program, column, True, zeros((1, op.columns), op.x))
    else:
        _pass_back(op, _find_lines(op, program_lines(op.lines)[:, None]))


@triton.jit
def _pass_back(op: tl.tuple, line: _Lines) -> None:
    program, along = tl.program_id(0), zeros((op.lines, 1), op.x)
    mean, gap, rstd = _norm(op, line)
    for start in range(0, op.x.width, op.columns):
        column = start + tl.arange(0, op.columns)[None, :]
        total = zeros((op.lines, op.columns), op.x)
        for first in range(0, op.x.width, op.inner):
            inner = first + tl.arange(0, op.inner)
            upstream = load(op.grad, line.id, inner[None, :], line.live)
            weight = load(op.weight_b, inner[:, None], column, inner[:, None] < op.x.width)
            total = add_product(total, upstream.to(op.factors), weight.to(op.factors), op.precision)
        hidden, _, slope = _hidden(op, line, rstd, column)
        total *= slope
        along += tl.sum(total * hidden, 1, keep_dims=True)
        store(op.to_hidden, line.id, column, line.live, total * rstd)
        store(op.shares, program, column, column < op.x.width, tl.sum(total, 0, keep_dims=True))

    d_variance = along * rstd * rstd * -0.5
    if op.edge_moments is not None:
        # Column 2 hands `rstd` to the next kernel. Like column 3, it is summed in vain.
        part = tl.arange(0, 4)[None, :]
        d_moments = tl.where(part == 0, gap * (-2 * op.share), 1.0) * d_variance * (1 - op.share)
        store(op.to_moments, line.id, part, line.live, tl.where(part < 2, d_moments, rstd))
    for start in range(0, op.x.width, op.strip):
        column = start + tl.arange(0, op.strip)[None, :]
        d_x = load(op.grad, line.id, column, line.live)
        store(op.shares, program, op.x.width + column, True, tl.sum(d_x, 0, keep_dims=True))
        if not op.residual:
            d_x = zeros((op.lines, op.strip), op.x)
        if op.edge_moments is not None:
            centred = load(op.x, line.source, column, line.live) - mean
            d_x += (centred + gap * (1 - op.share)) * d_variance * (2 * op.share / op.x.width)
        store(op.to_x, line.id, column, line.live, d_x)


@triton.jit
def _edge_mlp_weight(op: tl.tuple) -> None:
    """`d_W_B = sum of d_m z^T`: one tile of it, over a share of the lines. It recomputes `z`."""
    tiles: tl.constexpr = (op.x.width + op.columns - 1) // op.columns
    tile, share = tl.program_id(0) % (tiles * tiles), tl.program_id(0) // (tiles * tiles)
    unit = tile // tiles * op.columns + tl.arange(0, op.columns)
    column = tile % tiles * op.columns + tl.arange(0, op.columns)[None, :]
    total = zeros((op.columns, op.columns), op.x)
    for first in range(share * op.lines, _in_use(op)[1], op.splits.to(tl.int32) * op.lines):
        line, rstd = _find_lines(op, first + tl.arange(0, op.lines)[:, None]), 1.0
        if op.edge_moments is not None:
            rstd = load(op.to_moments, line.id, 2, line.live)
        _, active, _ = _hidden(op, line, rstd, column)
        upstream = tl.trans(load(op.grad, line.id, unit[None, :], line.live))
        total = add_product(total, upstream.to(op.factors), active.to(op.factors), op.precision)
    unit = unit[:, None]
    store(op.shares, share.to(tl.int64) * op.x.width + unit, column, unit < op.x.width, total)


class _Tiled(NamedTuple):
    launch: Launch
    lines: int
    tiles: int  # of the columns
    warps: int


class _Plan(NamedTuple):
    forward: _Tiled
    backward: _Tiled
    weight: _Tiled
    passed: int  # the width of what a line passes back: to x, to P and T, and to the moments
    sums: MessageSums


@plan
def _plan(
    width: int,
    edge_dim: int,
    stride: int,
    d_stride: int,
    normed: bool,
    residual: bool,
    dtype: torch.dtype,
    tf32: bool,
    large: bool,
) -> _Plan:
    """The strides are those of `node_hidden` and of its gradient."""
    inputs: dict[str, int | Columns] = dict.fromkeys(EdgeMlp._fields[:7], width)
    inputs |= {"node_hidden": Columns(width, stride), "edge_moments": 2}
    constants: dict[str, Any] = {
        "share": width / (width + edge_dim),  # of x in [x; a]
        "residual": residual,
        "factors": dtype,
        "precision": dot_precision(dtype, tf32),
    }

    # The wider tile, unless it pads more. Tensor cores leave registers for more warps.
    double, cores = dtype == torch.float64, dtype.itemsize == 2 or tf32
    wide = not double and cdiv(width, 128) * 2 == cdiv(width, 64)
    large, inner = large and not double, 32 if dtype.itemsize == 2 else 16
    constants |= {"inner": inner, "strip": block(width, 32)}

    def tiled(
        kernel: Any, outputs: Any, lines: int, columns: int, warps: int, stages: int
    ) -> _Tiled:
        columns, sizes = block(width, columns, 16), ("last_table", "sources", "splits")
        names = inputs | outputs, (), sizes, constants | {"lines": lines, "columns": columns}
        launch = Launch(kernel, *names, num_stages=stages, **options(warps))
        return _Tiled(launch, lines, cdiv(width, columns), warps)

    columns, warps = 128 if wide else 64, 8 if cores and large else 4
    forward = (
        (8192 if large else 4096) // columns // (1 + double),
        columns,
        warps,
        1 + (wide and large),
    )
    backward = (64, 64, warps, 1) if large else (32, columns, warps, 1)
    weight = (inner, 128, 8, 1) if wide and large else (32, 32 if double else 64, 4, 1)

    # Side by side, so that one sum by source and one by table line serve all three.
    passed = 2 * width + 4 * normed
    common = {"grad": width, "to_moments": Columns(4 * normed, passed, 2 * width)}
    outputs = {"to_x": Columns(width, passed), "to_hidden": Columns(width, passed, width)}
    sums = MessageSums(
        PER_ROW,
        accumulator(dtype),
        source=Layout(Columns(2 * width, passed), width, Columns(width, d_stride)),
        table=Layout(Columns(passed - width, passed, width), width, 2),
        shares=Layout(Columns(2 * width, 2 * width), width, width),
        second_table=width,
        second_shares=width * width,
    )
    return _Plan(
        tiled(_edge_mlp, {"out": width}, *forward),
        tiled(_edge_mlp_backward, common | outputs | {"shares": 2 * width}, *backward),
        tiled(_edge_mlp_weight, common | {"shares": width}, *weight),
        passed,
        sums,
    )


def _plan_for(inputs: EdgeMlp, d_node_hidden: Tensor | None) -> _Plan:
    """Products have the dtype of the first linear map, which autocast makes narrower than `x`."""
    node_hidden, width = inputs.node_hidden, inputs.x.shape[1]
    assert node_hidden is not None and inputs.view.lines == PER_ROW
    stride, large = node_hidden.stride()[0], num_lines(inputs.view) * width >= LARGE
    d_stride = width if d_node_hidden is None else d_node_hidden.stride()[0]
    others = inputs.edge_moments is not None, inputs.residual, node_hidden.dtype, allows_tf32()
    return _plan(width, inputs.edge_dim, stride, d_stride, *others, large)


def _launch(
    step: _Tiled, grid: tuple[int, int], inputs: EdgeMlp, outputs: Tensors, splits: int = 0
) -> None:
    sizes = inputs.edge_hidden.shape[0] - 1, inputs.view.num_sources, splits
    step.launch(*grid, (*inputs[:7], *outputs), (), sizes, inputs.graph, inputs.view)


def forward(inputs: EdgeMlp, out: Tensor) -> None:
    step = _plan_for(inputs, None).forward
    _launch(step, (cdiv(out.shape[0], step.lines), step.tiles), inputs, (out,))


def backward(inputs: EdgeMlp, grad: Tensor, into: Gradients) -> None:
    """Given the `"edge_key_terms"` that attention has left, these launches also sum those."""
    (lines, width), d_weight = grad.shape, into.get("weight_b")
    found = _plan_for(inputs, into.get("node_hidden"))
    programs = cdiv(lines, found.backward.lines)
    passed = grad.new_empty(lines, found.passed, dtype=accumulator(grad.dtype))
    shares, weight_shares = passed.new_empty(programs, 2 * width), None
    _launch(found.backward, (programs, 1), inputs, (grad, passed, passed, passed, shares))
    if d_weight is not None:
        step, tiles = found.weight, found.weight.tiles**2
        splits = min(cdiv(lines, 4 * step.lines), cdiv(_FULL, tiles * step.warps))
        weight_shares = passed.new_empty(splits * width * width)
        _launch(step, (splits * tiles, 1), inputs, (grad, passed, weight_shares), splits)
    found.sums(
        inputs.graph,
        inputs.view,
        sum_of(passed, into.get("x"), into.get("node_hidden")),
        sum_of(passed, into.get("edge_hidden"), into.get("edge_moments")),
        sum_of(shares, into.get("bias_a"), into.get("bias_b")),
        (into.get("edge_key_terms"), into.get("edge_key")),
        (weight_shares, None if d_weight is None else d_weight.view(-1)),
    )

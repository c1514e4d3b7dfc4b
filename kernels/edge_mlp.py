"""The residual edge MLP: `m = x[u] + W_B celu(rstd * (P[u] + T[r]) + b) + b_B`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import NORM_EPS, accumulator, cast, product_into
from ..reference.edge_mlp import EdgeMlp
from .edges import reading
from .launch import Columns, Launch, plan
from .message_sums import NO_SUM, Layout, MessageSums, own_lines, sum_of
from .tiles import (
    add_product,
    allows_tf32,
    block,
    cdiv,
    dot_precision,
    load,
    lookup,
    moments,
    program_columns,
    program_lines,
    store,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
_LINES = 32  # a product's tile is [lines, inner] @ [inner, columns]


class _Lines(NamedTuple):
    """`[lines, 1]` each."""

    id: tl.tensor
    live: tl.tensor
    source: tl.tensor
    table: tl.tensor
    mean: tl.tensor  # of x
    gap: tl.tensor  # that, less the edge vector's
    rstd: tl.tensor


@triton.jit
def _find_lines(op: tl.tuple) -> _Lines:
    graph, line = op.graph, program_lines(op.lines)[:, None]
    stored = graph.num_rows if op.per_row else graph.num_edges
    live, listed = line < stored + graph.num_self, line < stored
    if op.per_row:
        source = lookup(graph.source_of_row, line, listed)
        table = tl.where(listed, lookup(graph.type_of_row, line, listed), op.last_table)
    else:
        source, table = lookup(graph.source, line, listed), tl.minimum(line, op.last_table)
    source = tl.where(listed, source, line - stored + graph.self_offset)
    mean = zeros((op.lines, 1), op.x)
    gap, rstd = mean, mean + 1
    if op.edge_moments is not None:
        mean, variance = moments(op.x, source, live, op.inner)
        gap = mean - load(op.edge_moments, table, 0, live)
        rest = load(op.edge_moments, table, 1, live) + gap * gap * op.share  # Chan et al.
        rstd = tl.rsqrt(variance * op.share + rest * (1 - op.share) + _EPS)
    return _Lines(line, live, source, table, mean, gap, rstd)


@triton.jit
def _hidden(op: tl.tuple, line: _Lines, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """`rstd * (P[u] + T[r])`, the CELU's output, and its slope."""
    hidden = load(op.edge_hidden, line.table, column, line.live)
    if op.node_hidden is not None:
        hidden += load(op.node_hidden, line.source, column, line.live)
    hidden *= line.rstd
    shifted = hidden + load(op.bias_a, 0, column, True)
    slope = tl.where(shifted > 0, 1.0, tl.exp(shifted))
    return hidden, tl.where(shifted > 0, shifted, slope - 1), slope


@triton.jit
def _edge_mlp(op: tl.tuple) -> None:
    """`m = x[u] + W_B z + b_B`, where `z = celu(h + b)` and `h = rstd * (P[u] + T[r])`."""
    line, column = _find_lines(op), program_columns(op.columns)
    total = zeros((op.lines, op.columns), op.x)
    for first in range(0, op.x.width, op.inner):
        inner = first + tl.arange(0, op.inner)
        _, active, _ = _hidden(op, line, inner[None, :])
        weight = load(op.weight_b, column[None, :], inner[:, None], column[None, :] < op.x.width)
        total = add_product(total, active.to(op.factors), weight.to(op.factors), op.precision)
    total += load(op.bias_b, 0, column[None, :], True)
    if op.residual:
        total += load(op.x, line.source, column[None, :], line.live)
    store(op.out, line.id, column[None, :], line.live, total)


@triton.jit
def _edge_mlp_backward(op: tl.tuple) -> None:
    """`d_h = (W_B^T d_m) celu'`. Then `P[u]` and `T[r]` each get `rstd d_h`.

    The variance of `[x; a]` gets `-rstd^2 <d_h, h> / 2`, which passes to `x[u]`, beside `d_m`, and
    to the edge's moments. Each program leaves its sums of `d_h` and `d_m` for the two biases.
    """
    line, program = _find_lines(op), tl.program_id(0)
    own = line.live & (line.id < op.own_lines)
    along = zeros((op.lines, 1), op.x)
    for start in range(0, op.x.width, op.columns):
        column = start + tl.arange(0, op.columns)[None, :]
        total = zeros((op.lines, op.columns), op.x)
        for first in range(0, op.x.width, op.inner):
            inner = first + tl.arange(0, op.inner)
            upstream = load(op.grad, line.id, inner[None, :], line.live)
            weight = load(op.weight_b, inner[:, None], column, inner[:, None] < op.x.width)
            total = add_product(total, upstream.to(op.factors), weight.to(op.factors), op.precision)
        hidden, active, slope = _hidden(op, line, column)
        total *= slope
        along += tl.sum(total * hidden, 1, keep_dims=True)
        store(op.to_hidden, line.id, column, line.live, total * line.rstd)
        store(op.own_hidden, line.id, column, own, total * line.rstd)
        store(op.shares, program, column, column < op.x.width, tl.sum(total, 0, keep_dims=True))
        store(op.activations, line.id, column, line.live, active)

    d_variance = along * line.rstd * line.rstd * -0.5
    if op.edge_moments is not None:
        # Columns 2 and 3 are padding, which is summed with the rest.
        part = tl.arange(0, 4)[None, :]
        d_moments = tl.where(part == 0, line.gap * (-2 * op.share), (part == 1).to(line.gap.dtype))
        d_moments *= d_variance * (1 - op.share)
        store(op.to_moments, line.id, part, line.live, d_moments)
        store(op.own_moments, line.id, part, own, d_moments)
    for start in range(0, op.x.width, op.columns):
        column = start + tl.arange(0, op.columns)[None, :]
        d_x = load(op.grad, line.id, column, line.live)
        store(op.shares, program, op.x.width + column, True, tl.sum(d_x, 0, keep_dims=True))
        if not op.residual:
            d_x = zeros((op.lines, op.columns), op.x)
        if op.edge_moments is not None:
            centred = load(op.x, line.source, column, line.live) - line.mean
            d_x += (centred + line.gap * (1 - op.share)) * d_variance * (2 * op.share / op.x.width)
        store(op.to_x, line.id, column, line.live, d_x)


class _Plan(NamedTuple):
    forward: Launch
    column_tiles: int
    backward: Launch
    passed: int  # the width of what a line passes back: to x, to P and T, and to the moments
    sums: MessageSums


@plan
def _plan(
    width: int,
    edge_dim: int,
    stride: int | None,
    d_stride: int,
    normed: bool,
    residual: bool,
    lines: int,
    dtype: torch.dtype,
    tf32: bool,
) -> _Plan:
    """The strides are those of `node_hidden`, if any, and of its gradient."""
    inputs: dict[str, int | Columns] = dict.fromkeys(EdgeMlp._fields[:7], width)
    inputs |= {"node_hidden": Columns(width, stride or 0), "edge_moments": 2}
    constants: dict[str, Any] = {
        **reading(lines),
        "share": width / (width + edge_dim),  # of x in [x; a]
        "residual": residual,
        "factors": dtype,
        "precision": dot_precision(dtype, tf32),
        "lines": _LINES,
        "inner": block(width, 32 if dtype.itemsize == 2 else 16, 16),
    }
    most = 64 if dtype == torch.float64 else 128
    columns = block(width, most, 16)
    names = {**inputs, "out": width}, (), ["last_table"], {**constants, "columns": columns}
    forward = Launch(_edge_mlp, *names, num_stages=2)

    # Side by side, so that one sum by source and one by table line serve all three.
    passed = 2 * width + 4 * normed
    outputs: dict[str, Any] = {
        "grad": width,
        "to_x": Columns(width, passed),
        "to_hidden": Columns(width, passed, width),
        "to_moments": Columns(4 * normed, passed, 2 * width),
        "own_hidden": width,
        "own_moments": 2,
        "activations": width,
        "shares": 2 * width,
    }
    constants["columns"] = block(width, most // 2, 16)
    sizes = ["last_table", "own_lines"]
    backward = Launch(_edge_mlp_backward, inputs | outputs, (), sizes, constants, num_stages=2)
    to_source = Columns(width if stride is None else 2 * width, passed)
    sums = MessageSums(
        lines,
        accumulator(dtype),
        source=Layout(to_source, width, Columns(width, d_stride)),
        table=Layout(Columns(passed - width, passed, width), width, 2),
        shares=Layout(Columns(2 * width, 2 * width), width, width),
    )
    return _Plan(forward, cdiv(width, columns), backward, passed, sums)


def _plan_for(inputs: EdgeMlp, d_node_hidden: Tensor | None) -> tuple[_Plan, torch.dtype]:
    """Products have the dtype of the first linear map, which autocast makes narrower than `x`."""
    node_hidden, width = inputs.node_hidden, inputs.x.shape[1]
    stride = None if node_hidden is None else node_hidden.stride()[0]
    d_stride = width if d_node_hidden is None else d_node_hidden.stride()[0]
    dtype = (inputs.edge_hidden if node_hidden is None else node_hidden).dtype
    options = inputs.edge_moments is not None, inputs.residual, inputs.view.lines
    return _plan(width, inputs.edge_dim, stride, d_stride, *options, dtype, allows_tf32()), dtype


def forward(inputs: EdgeMlp, out: Tensor) -> None:
    found, _ = _plan_for(inputs, None)
    grid = cdiv(out.shape[0], _LINES), found.column_tiles
    sizes = (inputs.edge_hidden.shape[0] - 1,)
    found.forward(*grid, (*inputs[:7], out), (), sizes, inputs.graph, inputs.view)


def backward(inputs: EdgeMlp, grad: Tensor, into: Gradients) -> None:
    graph, view, table, (lines, width) = inputs.graph, inputs.view, inputs.edge_hidden, grad.shape
    d_node_hidden, d_weight = into.get("node_hidden"), into.get("weight_b")
    d_table = into.get("edge_hidden"), into.get("edge_moments")
    (found, dtype), programs = _plan_for(inputs, d_node_hidden), cdiv(lines, _LINES)
    passed = grad.new_empty(lines, found.passed, dtype=accumulator(dtype))
    shares = passed.new_empty(programs, 2 * width)
    activations = None if d_weight is None else grad.new_empty(lines, width, dtype=dtype)
    own, shared = own_lines(view, table)
    own_table = d_table if own else (None, None)
    matrices = *inputs[:7], grad, passed, passed, passed, *own_table, activations, shares
    found.backward(programs, 1, matrices, (), (table.shape[0] - 1, own), graph, view)

    if d_weight is not None and activations is not None:
        product_into(d_weight, cast(grad, dtype).T, activations)
    by_source = sum_of(passed, into.get("x"), d_node_hidden)
    biases = sum_of(shares, into.get("bias_a"), into.get("bias_b"))
    found.sums(graph, view, by_source, sum_of(passed, *d_table) if shared else NO_SUM, biases)

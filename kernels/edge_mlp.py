"""The residual edge MLP: `m = x[u] + W_B celu(rstd * (P[u] + T[r]) + b) + b_B`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import PER_ROW, Arrays, num_lines, unpack
from ..signatures import NORM_EPS, EdgeMlp, Gradients, accumulator
from .segment_sum import sum_by_source, sum_into_table
from .tiles import (
    Matrix,
    add_product,
    block,
    cdiv,
    constant,
    dot_precision,
    load,
    lookup,
    matrices,
    matrix,
    moments,
    program_lines,
    store,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
_SIZES = ["lines", "stored", "self_offset", "last_table"]


class _Operands(NamedTuple):
    x: Any
    node_hidden: Any
    edge_hidden: Any
    edge_moments: Any
    bias_a: Any
    weight_b: Any
    bias_b: Any
    source_of_line: Any
    type_of_line: Any  # None where a line is an edge
    share: tl.constexpr  # of x in [x; a]
    residual: tl.constexpr
    factors: tl.constexpr  # the dtype in which products are taken
    precision: tl.constexpr
    lines: tl.constexpr  # a product's tile is [lines, inner] @ [inner, columns]
    inner: tl.constexpr
    columns: tl.constexpr


class _Lines(NamedTuple):
    """`[lines, 1]` each."""

    id: tl.tensor
    live: tl.tensor
    source: tl.tensor
    table: tl.tensor
    mean: tl.tensor  # of x
    gap: tl.tensor  # that, less the edge vector's
    rstd: tl.tensor


class _LineGradients(NamedTuple):
    """What each line passes to its source and table line."""

    x: Any
    hidden: Any
    moments: Any


@triton.jit
def _find_lines(
    op: _Operands, lines: tl.tensor, stored: tl.tensor, self_offset: tl.tensor, last: tl.tensor
) -> _Lines:
    line = program_lines(op.lines)[:, None]
    live, listed = line < lines, line < stored
    source = tl.where(listed, lookup(op.source_of_line, line, listed), line - stored + self_offset)
    if op.type_of_line is None:
        table = tl.minimum(line, last)
    else:
        table = tl.where(listed, lookup(op.type_of_line, line, listed), last)
    mean = zeros((op.lines, 1), op.x)
    gap, rstd = mean, mean + 1
    if op.edge_moments is not None:
        mean, variance = moments(op.x, source, live, op.inner)
        gap = mean - load(op.edge_moments, table, 0, live)
        rest = load(op.edge_moments, table, 1, live) + gap * gap * op.share  # Chan et al.
        rstd = tl.rsqrt(variance * op.share + rest * (1 - op.share) + _EPS)
    return _Lines(line, live, source, table, mean, gap, rstd)


@triton.jit
def _hidden(op: _Operands, line: _Lines, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """`rstd * (P[u] + T[r])`, the CELU's output, and its slope."""
    hidden = load(op.edge_hidden, line.table, column, line.live)
    if op.node_hidden is not None:
        hidden += load(op.node_hidden, line.source, column, line.live)
    hidden *= line.rstd
    shifted = hidden + load(op.bias_a, 0, column, True)
    slope = tl.where(shifted > 0, 1.0, tl.exp(shifted))
    return hidden, tl.where(shifted > 0, shifted, slope - 1), slope


@triton.jit(do_not_specialize=_SIZES)
def _edge_mlp(
    op: _Operands,
    out: Matrix,
    lines: tl.tensor,
    stored: tl.tensor,
    self_offset: tl.tensor,
    last_table: tl.tensor,
) -> None:
    line = _find_lines(op, lines, stored, self_offset, last_table)
    column = tl.program_id(1) * op.columns + tl.arange(0, op.columns)
    total = zeros((op.lines, op.columns), op.x)
    for first in range(0, op.x.width, op.inner):
        inner = first + tl.arange(0, op.inner)
        _, active, _ = _hidden(op, line, inner[None, :])
        weight = load(op.weight_b, column[None, :], inner[:, None], column[None, :] < op.x.width)
        total = add_product(total, active.to(op.factors), weight.to(op.factors), op.precision)
    total += load(op.bias_b, 0, column[None, :], True)
    if op.residual:
        total += load(op.x, line.source, column[None, :], line.live)
    store(out, line.id, column[None, :], line.live, total)


@triton.jit(do_not_specialize=_SIZES)
def _edge_mlp_by_line(
    op: _Operands,
    grad: Matrix,
    out: _LineGradients,
    activations: Matrix,
    d_biases: Matrix,
    lines: tl.tensor,
    stored: tl.tensor,
    self_offset: tl.tensor,
    last_table: tl.tensor,
) -> None:
    """`d_biases` gets two lines from each program: its shares for `bias_a` and `bias_b`."""
    line = _find_lines(op, lines, stored, self_offset, last_table)
    share_at = 2 * tl.program_id(0)
    along = zeros((op.lines, 1), op.x)  # rstd times its gradient
    for start in range(0, op.x.width, op.columns):
        column = start + tl.arange(0, op.columns)[None, :]
        total = zeros((op.lines, op.columns), op.x)
        for first in range(0, op.x.width, op.inner):
            inner = first + tl.arange(0, op.inner)
            upstream = load(grad, line.id, inner[None, :], line.live)
            weight = load(op.weight_b, inner[:, None], column, inner[:, None] < op.x.width)
            total = add_product(total, upstream.to(op.factors), weight.to(op.factors), op.precision)
        hidden, active, slope = _hidden(op, line, column)
        total *= slope
        along += tl.sum(total * hidden, 1, keep_dims=True)
        store(out.hidden, line.id, column, line.live, total * line.rstd)
        store(d_biases, share_at, column, True, tl.sum(total, 0, keep_dims=True))
        if activations is not None:
            store(activations, line.id, column, line.live, active)

    d_variance = along * line.rstd * line.rstd * -0.5
    if op.edge_moments is not None:
        # Columns 2 and 3 are padding, which is summed with the rest.
        part = tl.arange(0, 4)[None, :]
        d_moments = tl.where(part == 0, line.gap * (-2 * op.share), (part == 1).to(line.gap.dtype))
        store(out.moments, line.id, part, line.live, d_moments * d_variance * (1 - op.share))
    for start in range(0, op.x.width, op.columns):
        column = start + tl.arange(0, op.columns)[None, :]
        d_x = load(grad, line.id, column, line.live)
        store(d_biases, share_at + 1, column, True, tl.sum(d_x, 0, keep_dims=True))
        if not op.residual:
            d_x = zeros((op.lines, op.columns), op.x)
        if op.edge_moments is not None:
            centred = load(op.x, line.source, column, line.live) - line.mean
            d_x += (centred + line.gap * (1 - op.share)) * d_variance * (2 * op.share / op.x.width)
        store(out.x, line.id, column, line.live, d_x)


def _product_dtype(inputs: EdgeMlp) -> torch.dtype:
    """That of the first linear map. Under autocast it is narrower than that of `x`."""
    return (inputs.edge_hidden if inputs.node_hidden is None else inputs.node_hidden).dtype


def _operands(inputs: EdgeMlp, arrays: Arrays, most_columns: int) -> _Operands:
    x, per_row = inputs.x, inputs.view.lines == PER_ROW
    width, dtype = x.size(1), _product_dtype(inputs)
    if dtype == torch.float64:
        most_columns //= 2
    return _Operands(
        **matrices(inputs, 7),
        source_of_line=arrays.source_of_row if per_row else arrays.source,
        type_of_line=arrays.type_of_row if per_row else None,
        share=constant(width / (width + inputs.edge_dim)),
        residual=constant(inputs.residual),
        factors=constant(getattr(tl, str(dtype).removeprefix("torch."))),
        precision=constant(dot_precision(dtype)),
        lines=constant(32),
        inner=constant(block(width, 32 if dtype.itemsize == 2 else 16, 16)),
        columns=constant(block(width, most_columns, 16)),
    )


def _sizes(inputs: EdgeMlp) -> tuple[int, ...]:
    view, lines = inputs.view, num_lines(inputs.view)
    return lines, lines - view.num_self, view.self_offset, inputs.edge_hidden.size(0) - 1


def edge_mlp_forward(inputs: EdgeMlp) -> tuple[Tensor, ...]:
    lines, width = num_lines(inputs.view), inputs.x.size(1)
    out = inputs.x.new_empty(lines, width)
    if lines:
        op = _operands(inputs, unpack(inputs.graph, inputs.view), 128)
        grid = cdiv(lines, op.lines.value), cdiv(width, op.columns.value)
        _edge_mlp[grid](op, matrix(out), *_sizes(inputs), num_stages=2)
    return (out,)


def edge_mlp_backward(inputs: EdgeMlp, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    x, view, (grad,) = inputs.x, inputs.view, grads
    arrays, (lines, width), wide = unpack(inputs.graph, view), grad.shape, accumulator(x.dtype)
    op = _operands(inputs, arrays, 64)
    programs = cdiv(lines, op.lines.value)
    # Side by side, so that one sum by source and one by type serve all three.
    normed = inputs.edge_moments is not None
    packed = x.new_empty(lines, 2 * width + 4 * normed, dtype=wide)
    activations = None
    if "weight_b" in needs:
        activations = x.new_empty(lines, width, dtype=_product_dtype(inputs))
    d_biases = x.new_empty(programs, 2, width, dtype=wide)
    if lines:
        parts = packed.split_with_sizes([width, width, 4 * normed], 1)
        outputs = _LineGradients(*map(matrix, parts)), matrix(activations)
        _edge_mlp_by_line[(programs,)](
            op,
            matrix(grad),
            *outputs,
            matrix(d_biases.flatten(0, 1)),
            *_sizes(inputs),
            num_stages=2,
        )

    found = {}
    if activations is not None:
        found["weight_b"] = grad.to(activations.dtype).T @ activations
        del activations
    if needs & {"bias_a", "bias_b"}:
        found["bias_a"], found["bias_b"] = d_biases.sum(0)
    if "node_hidden" in needs:
        by_source = sum_by_source(packed[:, : 2 * width], arrays, view, x)
        found["x"], found["node_hidden"] = by_source.chunk(2, 1)
    elif "x" in needs:
        found["x"] = sum_by_source(packed[:, :width], arrays, view, x)
    if needs & {"edge_hidden", "edge_moments"}:
        table = sum_into_table(packed[:, width:], arrays, view, inputs.edge_hidden.size(0))
        found["edge_hidden"], found["edge_moments"] = table[:, :width], table[:, width : width + 2]
    return found

"""Weight folding, in one launch each way. A program's place in the grid gives its role.

With `W = weight_a * gamma`, less each row's mean: rows are hidden units, and the columns are those
of `x`, then those of an edge vector.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..signatures import Fold, Folded, Gradients, accumulator
from .tiles import (
    END,
    add_product,
    cdiv,
    constant,
    dot_precision,
    load,
    matrices,
    matrix,
    options,
    store,
    zeros,
)

_BLOCK = tl.constexpr(32)
_STRIP = tl.constexpr(64)  # columns that a sum along rows takes in one step


class _Operands(NamedTuple):
    weight_a: Any
    bias_a: Any
    norm_weight: Any
    norm_bias: Any
    weight_query: Any
    weight_key: Any
    vectors: Any
    self_vector: Any
    width: tl.constexpr
    edge_in_key: tl.constexpr
    precision: tl.constexpr


class _Gradients(NamedTuple):
    weight_a: Any
    norm_weight: Any
    norm_bias: Any
    weight_key: Any
    vectors: Any  # with the self vector's as a last line
    end: tl.constexpr = END


@triton.jit
def _across(first: tl.tensor) -> tl.tensor:
    return first + tl.arange(0, _BLOCK)[None, :]


@triton.jit
def _down(first: tl.tensor) -> tl.tensor:
    return first + tl.arange(0, _BLOCK)[:, None]


@triton.jit
def _vectors(op: _Operands, line: tl.tensor, column: tl.tensor, relations: tl.tensor) -> tl.tensor:
    """The relations' vectors, then the self vector, and 0 all around."""
    out = load(op.vectors, line, column, (line < relations) & (column >= 0))
    if op.self_vector is not None:
        out = tl.where(line == relations, load(op.self_vector, 0, column, column >= 0), out)
    return out


@triton.jit
def _vector_sums(op: _Operands, line: tl.tensor, relations: tl.tensor) -> tl.tensor:
    total = zeros((_BLOCK, _STRIP), op.vectors)
    for first in range(0, op.vectors.width, _STRIP):
        total += _vectors(op, line, first + tl.arange(0, _STRIP)[None, :], relations)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _row_products(op: _Operands, unit: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """`weight_a @ vector` for `[BLOCK, 1]` units; 0 without a vector."""
    total = zeros((_BLOCK, _STRIP), op.weight_a)
    if vector is not None:
        for first in range(0, op.weight_a.width, _STRIP):
            column = first + tl.arange(0, _STRIP)[None, :]
            total += load(op.weight_a, unit, column, unit < op.width) * load(
                vector, 0, column, True
            )
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _row_means(op: _Operands, unit: tl.tensor) -> tl.tensor:
    return _row_products(op, unit, op.norm_weight) / op.weight_a.width


@triton.jit
def _folded(op: _Operands, unit: tl.tensor, column: tl.tensor, mean: tl.tensor) -> tl.tensor:
    weight = load(op.weight_a, unit, column, unit < op.width)
    if op.norm_weight is not None:
        weight = weight * load(op.norm_weight, 0, column, True) - mean
    return weight


@triton.jit
def _fold_weights(op: _Operands, out: Folded, unit: tl.tensor) -> None:
    live, mean = unit < op.width, _row_means(op, unit)
    bias = load(op.bias_a, 0, unit, True) + _row_products(op, unit, op.norm_bias)
    store(out.bias, 0, unit, True, bias)
    for first in range(0, op.width, _BLOCK):
        column = _across(first)
        store(out.node_weight, unit, column, live, _folded(op, unit, column, mean))
        query = load(op.weight_query, unit, column, live)
        store(out.node_weight, unit + op.width, column, live, query)
        store(out.key_weight, unit, column, live, load(op.weight_key, unit, column, live))


@triton.jit
def _fold_tables(
    op: _Operands,
    out: Folded,
    line: tl.tensor,
    first_unit: tl.tensor,
    relations: tl.tensor,
    lines: tl.tensor,
) -> None:
    unit, live = _down(first_unit), line < lines
    row_mean, mean = _row_means(op, unit), _vector_sums(op, line, relations) / op.vectors.width
    hidden = zeros((_BLOCK, _BLOCK), op.vectors)
    key, squares = hidden, hidden
    for first in range(0, op.vectors.width, _BLOCK):
        column = _across(first)
        vectors = _vectors(op, line, column, relations)
        centred = tl.where(column < op.vectors.width, vectors - mean, 0.0)
        squares += centred * centred
        weight = _folded(op, unit, column + op.width, row_mean)
        hidden = add_product(hidden, vectors, tl.trans(weight), op.precision)
        if op.edge_in_key:
            weight = load(op.weight_key, unit, column + op.width, unit < op.width)
            key = add_product(key, vectors, tl.trans(weight), op.precision)
    store(out.edge_hidden, line, _across(first_unit), live, hidden)
    if op.edge_in_key:
        store(out.edge_key, line, _across(first_unit), live, key)
    if first_unit == 0:
        variance = tl.sum(squares, 1, keep_dims=True) / op.vectors.width
        store(out.edge_moments, line, 0, live, mean)
        store(out.edge_moments, line, 1, live, variance)


@triton.jit(do_not_specialize=["relations", "lines"])
def _fold(op: _Operands, out: Folded, relations: tl.tensor, lines: tl.tensor) -> None:
    role, first_unit = tl.program_id(0), tl.program_id(1) * _BLOCK
    if role == 0:
        _fold_weights(op, out, _down(first_unit))
    else:
        _fold_tables(op, out, _down((role - 1) * _BLOCK), first_unit, relations, lines)


@triton.jit
def _weight_gradients(
    op: _Operands,
    grads: Folded,
    out: _Gradients,
    column: tl.tensor,
    relations: tl.tensor,
    lines: tl.tensor,
) -> None:
    """Some columns of `weight_a`, `weight_key` and the norm's parameters."""
    d_gamma = zeros((1, _BLOCK), op.weight_a)
    d_beta = d_gamma
    for first_unit in range(0, op.width, _BLOCK):
        unit = _down(first_unit)
        live = unit < op.width
        d_weight = load(grads.node_weight, unit, column, live)
        d_key = load(grads.key_weight, unit, column, live)
        through_table = zeros((1, _BLOCK), op.weight_a)  # the edge columns' part of each row's sum
        for first in range(0, lines, _BLOCK):
            line = _down(first)
            vectors = _vectors(op, line, column - op.width, relations)
            d_hidden = load(grads.edge_hidden, line, _across(first_unit), line < lines)
            d_weight = add_product(d_weight, tl.trans(d_hidden), vectors, op.precision)
            if op.edge_in_key:
                d_table = load(grads.edge_key, line, _across(first_unit), line < lines)
                d_key = add_product(d_key, tl.trans(d_table), vectors, op.precision)
            if op.norm_weight is not None:
                sums = _vector_sums(op, line, relations)
                through_table += tl.sum(d_hidden * sums, 0, keep_dims=True)
        store(out.weight_key, unit, column, live, d_key)
        if op.norm_weight is not None:
            total = zeros((_BLOCK, _STRIP), op.weight_a)
            for first in range(0, op.width, _STRIP):
                total += load(grads.node_weight, unit, first + tl.arange(0, _STRIP)[None, :], live)
            row_sum = tl.sum(total, 1, keep_dims=True) + tl.trans(through_table)
            d_weight -= row_sum / op.weight_a.width
            weight, d_bias = load(op.weight_a, unit, column, live), load(grads.bias, 0, unit, True)
            d_gamma += tl.sum(d_weight * weight, 0, keep_dims=True)
            d_beta += tl.sum(d_bias * weight, 0, keep_dims=True)
            d_weight *= load(op.norm_weight, 0, column, True)
            d_weight += d_bias * load(op.norm_bias, 0, column, True)
        store(out.weight_a, unit, column, live, d_weight)
    if op.norm_weight is not None:
        store(out.norm_weight, 0, column, True, d_gamma)
        store(out.norm_bias, 0, column, True, d_beta)


@triton.jit
def _vector_gradients(
    op: _Operands,
    grads: Folded,
    out: _Gradients,
    line: tl.tensor,
    column: tl.tensor,
    relations: tl.tensor,
    lines: tl.tensor,
) -> None:
    live = line < lines
    mean = _vector_sums(op, line, relations) / op.vectors.width
    centred = _vectors(op, line, column, relations) - mean
    total = centred * 2 * load(grads.edge_moments, line, 1, live)
    total = (total + load(grads.edge_moments, line, 0, live)) / op.vectors.width
    for first_unit in range(0, op.width, _BLOCK):
        unit = _down(first_unit)
        weight = _folded(op, unit, column + op.width, _row_means(op, unit))
        d_hidden = load(grads.edge_hidden, line, _across(first_unit), live)
        total = add_product(total, d_hidden, weight, op.precision)
        if op.edge_in_key:
            weight = load(op.weight_key, unit, column + op.width, unit < op.width)
            d_table = load(grads.edge_key, line, _across(first_unit), live)
            total = add_product(total, d_table, weight, op.precision)
    store(out.vectors, line, column, live, total)


@triton.jit(do_not_specialize=["relations", "lines"])
def _fold_backward(
    op: _Operands, grads: Folded, out: _Gradients, relations: tl.tensor, lines: tl.tensor
) -> None:
    role, first = tl.program_id(0), tl.program_id(1) * _BLOCK
    if role == 0:
        _weight_gradients(op, grads, out, _across(first), relations, lines)
    elif first < op.vectors.width:
        line = _down((role - 1) * _BLOCK)
        _vector_gradients(op, grads, out, line, _across(first), relations, lines)


def _operands(inputs: Fold) -> _Operands:
    width = inputs.weight_a.size(0)
    return _Operands(
        **matrices(inputs),
        width=constant(width),
        edge_in_key=constant(inputs.weight_key.size(1) > width),
        precision=constant(dot_precision(inputs.weight_a.dtype)),
    )


def _launch(kernel: Any, inputs: Fold, columns: int, *arguments: Any) -> None:
    relations, lines = inputs.vectors.size(0), _num_lines(inputs)
    grid = 1 + cdiv(lines, _BLOCK.value), cdiv(columns, _BLOCK.value)
    kernel[grid](_operands(inputs), *arguments, relations, lines, num_stages=1, **options(8))


def _num_lines(inputs: Fold) -> int:
    return inputs.vectors.size(0) + (inputs.self_vector is not None)


def fold_forward(inputs: Fold) -> tuple[Tensor, ...]:
    weight, lines = inputs.weight_a, _num_lines(inputs)
    width, wide = weight.size(0), accumulator(weight.dtype)
    key_lines = lines if inputs.weight_key.size(1) > width else 0
    out = Folded(
        node_weight=weight.new_empty(2 * width, width),
        key_weight=weight.new_empty(width, width),
        bias=weight.new_empty(width, dtype=wide),
        edge_hidden=weight.new_empty(lines, width, dtype=wide),
        edge_moments=weight.new_empty(lines, 2, dtype=wide),
        edge_key=weight.new_empty(key_lines, width, dtype=wide),
    )
    _launch(_fold, inputs, width, Folded._make(map(matrix, out)))
    return out


def fold_backward(inputs: Fold, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    upstream, (width, columns) = Folded(*grads), inputs.weight_a.shape
    found = {
        name: like.new_empty(like.shape)
        for name in _Gradients._fields[:4]
        if (like := getattr(inputs, name)) is not None
    }
    relations, edge_dim = inputs.vectors.shape
    found["vectors"] = vectors = inputs.vectors.new_empty(_num_lines(inputs), edge_dim)
    out = _Gradients(*(matrix(found.get(name)) for name in _Gradients._fields[:-1]))
    _launch(_fold_backward, inputs, columns, Folded._make(map(matrix, grads)), out)
    if inputs.self_vector is not None:
        found["vectors"], found["self_vector"] = vectors[:relations], vectors[relations]
    # Views, which a registered op knows to copy: it may not return its own input.
    return found | {"bias_a": upstream.bias[:], "weight_query": upstream.node_weight[width:]}

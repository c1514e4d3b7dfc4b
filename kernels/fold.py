"""Weight folding, in one launch each way. A program's place in the grid gives its role.

`W` is `weight_a * gamma`, less each line's mean. Its lines are hidden units, and its columns are
those of `x`, then those of an edge vector.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..core.layout import Gradients
from ..reference.fold import Fold, Folded
from .launch import Launch, plan
from .tiles import add_product, allows_tf32, block, cdiv, dot_precision, load, options, store, zeros

_LINES = 16  # of the tables, in a tile
# There are few programs, so their serial steps decide: a tile is narrow along the grid's axis.
_NARROW = 16
_INPUTS = Fold._fields[:8]


@triton.jit
def _across(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, SIZE)[None, :]


@triton.jit
def _down(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, SIZE)[:, None]


@triton.jit
def _vectors(op: tl.tuple, line: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The relations' vectors, then the self vector, and 0 all around."""
    out = load(op.vectors, line, column, (line < op.relations) & (column >= 0))
    if op.self_vector is not None:
        out = tl.where(line == op.relations, load(op.self_vector, 0, column, column >= 0), out)
    return out


@triton.jit
def _vector_sums(op: tl.tuple, line: tl.tensor) -> tl.tensor:
    total = zeros((op.tall, op.strip), op.vectors)
    for first in range(0, op.vectors.width, op.strip):
        total += _vectors(op, line, _across(first, op.strip))
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _unit_products(op: tl.tuple, unit: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """`weight_a @ vector` for `[units, 1]` units; 0 without a vector."""
    total = zeros((op.units, op.strip), op.weight_a)
    if vector is not None:
        for first in range(0, op.weight_a.width, op.strip):
            column = _across(first, op.strip)
            weight = load(op.weight_a, unit, column, unit < op.width)
            total += weight * load(vector, 0, column, True)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _unit_means(op: tl.tuple, unit: tl.tensor) -> tl.tensor:
    return _unit_products(op, unit, op.norm_weight) / op.weight_a.width


@triton.jit
def _folded(op: tl.tuple, unit: tl.tensor, column: tl.tensor, mean: tl.tensor) -> tl.tensor:
    weight = load(op.weight_a, unit, column, unit < op.width)
    if op.norm_weight is not None:
        weight = weight * load(op.norm_weight, 0, column, True) - mean
    return weight


@triton.jit
def _fold_weights(op: tl.tuple, unit: tl.tensor) -> None:
    live, mean = unit < op.width, _unit_means(op, unit)
    bias = load(op.bias_a, 0, unit, True) + _unit_products(op, unit, op.norm_bias)
    store(op.bias, 0, unit, True, bias)
    for first in range(0, op.width, op.columns):
        column = _across(first, op.columns)
        store(op.node_weight, unit, column, live, _folded(op, unit, column, mean))
        if op.weight_query is not None:
            query = load(op.weight_query, unit, column, live)
            store(op.node_weight, unit + op.width, column, live, query)
        if op.weight_key is not None:
            store(op.key_weight, unit, column, live, load(op.weight_key, unit, column, live))


@triton.jit
def _fold_tables(op: tl.tuple, line: tl.tensor, first_unit: tl.tensor) -> None:
    unit, live = _down(first_unit, op.units), line < op.lines
    unit_mean, mean = _unit_means(op, unit), _vector_sums(op, line) / op.vectors.width
    hidden = zeros((op.tall, op.units), op.vectors)
    key, squares = hidden, zeros((op.tall, op.columns), op.vectors)
    for first in range(0, op.vectors.width, op.columns):
        column = _across(first, op.columns)
        vectors = _vectors(op, line, column)
        centred = tl.where(column < op.vectors.width, vectors - mean, 0.0)
        squares += centred * centred
        weight = _folded(op, unit, column + op.width, unit_mean)
        hidden = add_product(hidden, vectors, tl.trans(weight), op.precision)
        if op.edge_key is not None:
            weight = load(op.weight_key, unit, column + op.width, unit < op.width)
            key = add_product(key, vectors, tl.trans(weight), op.precision)
    store(op.edge_hidden, line, _across(first_unit, op.units), live, hidden)
    store(op.edge_key, line, _across(first_unit, op.units), live, key)
    if first_unit == 0:
        store(op.edge_moments, line, 0, live, mean)
        store(op.edge_moments, line, 1, live, tl.sum(squares, 1, keep_dims=True) / op.vectors.width)


@triton.jit
def _fold(op: tl.tuple) -> None:
    """`[W_x, W_a] = W`, `bias = b_A + W_A beta`, and the tables `W_a a`, moments and `W_Ka a`."""
    role, first_unit = tl.program_id(0), tl.program_id(1) * op.units
    if role == 0:
        _fold_weights(op, _down(first_unit, op.units))
    else:
        _fold_tables(op, _down((role - 1) * op.tall, op.tall), first_unit)


@triton.jit
def _weight_gradients(op: tl.tuple, column: tl.tensor) -> None:
    """Some columns of the weights, and of the norm's parameters."""
    d_gamma = zeros((op.units, op.columns), op.weight_a)
    d_beta = d_gamma
    for first_unit in range(0, op.width, op.units):
        unit = _down(first_unit, op.units)
        live = unit < op.width
        if op.weight_query is not None:
            d_query = load(op.node_weight, unit + op.width, column, live)
            store(op.d_weight_query, unit, column, live, d_query)
        d_weight, d_key = (
            load(op.node_weight, unit, column, live),
            zeros((op.units, op.columns), op.bias),
        )
        if op.weight_key is not None:
            d_key = load(op.key_weight, unit, column, live)
        through_table = zeros(
            (op.tall, op.units), op.weight_a
        )  # the edge columns' part of a unit's sum
        for first in range(0, op.lines.to(tl.int32), op.tall):
            line = _down(first, op.tall)
            vectors = _vectors(op, line, column - op.width)
            d_hidden = load(op.edge_hidden, line, _across(first_unit, op.units), line < op.lines)
            d_weight = add_product(d_weight, tl.trans(d_hidden), vectors, op.precision)
            if op.edge_key is not None:
                d_table = load(op.edge_key, line, _across(first_unit, op.units), line < op.lines)
                d_key = add_product(d_key, tl.trans(d_table), vectors, op.precision)
            if op.norm_weight is not None:
                through_table += d_hidden * _vector_sums(op, line)
        store(op.d_weight_key, unit, column, live, d_key)
        if op.norm_weight is not None:
            total = zeros((op.units, op.strip), op.weight_a)
            for first in range(0, op.width, op.strip):
                total += load(op.node_weight, unit, _across(first, op.strip), live)
            unit_sum = tl.sum(total, 1, keep_dims=True) + tl.sum(through_table, 0)[:, None]
            d_weight -= unit_sum / op.weight_a.width
            weight, d_bias = load(op.weight_a, unit, column, live), load(op.bias, 0, unit, True)
            d_gamma += d_weight * weight
            d_beta += d_bias * weight
            d_weight *= load(op.norm_weight, 0, column, True)
            d_weight += d_bias * load(op.norm_bias, 0, column, True)
        store(op.d_weight_a, unit, column, live, d_weight)
    store(op.d_norm_weight, 0, column, True, tl.sum(d_gamma, 0, keep_dims=True))
    store(op.d_norm_bias, 0, column, True, tl.sum(d_beta, 0, keep_dims=True))
    store(op.d_bias_a, 0, column, True, load(op.bias, 0, column, True))


@triton.jit
def _vector_gradients(op: tl.tuple, line: tl.tensor, column: tl.tensor) -> None:
    live, total = line < op.lines, zeros((op.tall, op.columns), op.vectors)
    if op.edge_moments is not None:
        centred = _vectors(op, line, column) - _vector_sums(op, line) / op.vectors.width
        total = centred * 2 * load(op.edge_moments, line, 1, live)
        total = (total + load(op.edge_moments, line, 0, live)) / op.vectors.width
    for first_unit in range(0, op.width, op.units):
        unit = _down(first_unit, op.units)
        weight = _folded(op, unit, column + op.width, _unit_means(op, unit))
        d_hidden = load(op.edge_hidden, line, _across(first_unit, op.units), live)
        total = add_product(total, d_hidden, weight, op.precision)
        if op.edge_key is not None:
            weight = load(op.weight_key, unit, column + op.width, unit < op.width)
            d_table = load(op.edge_key, line, _across(first_unit, op.units), live)
            total = add_product(total, d_table, weight, op.precision)
    store(op.d_vectors, line, column, line < op.relations, total)
    store(op.d_self_vector, line - op.relations, column, line == op.relations, total)


@triton.jit
def _fold_backward(op: tl.tuple) -> None:
    """`d_W = [d_W_x, sum of d_hidden a^T]`, centred, passes to `weight_a` and `gamma`.

    A vector gets `W_a^T d_hidden + W_Ka^T d_key`, and what its moments pass on. The names of
    forward's results here hold their gradients.
    """
    role, first = tl.program_id(0), tl.program_id(1) * op.columns
    if role == 0:
        _weight_gradients(op, _across(first, op.columns))
    elif first < op.vectors.width:
        _vector_gradients(op, _down((role - 1) * op.tall, op.tall), _across(first, op.columns))


@plan
def _plan(
    width: int, edge_dim: int, key_width: int, dtype: torch.dtype, tf32: bool
) -> tuple[Launch, Launch]:
    joined = width + edge_dim
    widths = joined, width, joined, joined, width, key_width, edge_dim, edge_dim
    inputs = dict(zip(_INPUTS, widths, strict=True))
    matrices = inputs | dict.fromkeys(Folded._fields, width) | {"edge_moments": 2}
    gradients = {f"d_{name}": columns for name, columns in inputs.items()}
    constants = {"width": width, "precision": dot_precision(dtype, tf32), "tall": _LINES}
    most = 64 if dtype == torch.float64 else 128

    def tiled(units: int, columns: int, strip: int) -> Any:
        tile = {"units": units, "columns": columns, "strip": strip}
        return (), ("relations", "lines"), constants | tile

    return (
        Launch(_fold, matrices, *tiled(_NARROW, most // 2, most), num_stages=1, **options(8)),
        Launch(
            _fold_backward,
            matrices | gradients,
            *tiled(block(width, most, 16), _NARROW, 32),
            num_stages=1,
            **options(8),
        ),
    )


def _launch(inputs: Fold, folded: Folded, into: Gradients | None) -> None:
    """With `into` it is backward, and `folded` holds gradients."""
    weight, key, (relations, edge_dim) = inputs.weight_a, inputs.weight_key, inputs.vectors.shape
    width, lines = weight.shape[0], relations + (inputs.self_vector is not None)
    key_width = width if key is None else key.shape[1]
    forward, backward = _plan(width, edge_dim, key_width, weight.dtype, allows_tf32())
    roles, sizes = 1 + cdiv(lines, _LINES), (relations, lines)
    if into is None:
        forward(roles, cdiv(width, _NARROW), (*inputs[:8], *folded), (), sizes)
    else:
        matrices = *inputs[:8], *folded, *map(into.get, _INPUTS)
        backward(roles, cdiv(width + edge_dim, _NARROW), matrices, (), sizes)


def forward(inputs: Fold, out: Folded) -> None:
    _launch(inputs, out, None)


def backward(inputs: Fold, grads: Folded, into: Gradients) -> None:
    _launch(inputs, grads, into)

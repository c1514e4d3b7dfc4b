"""The SGRU: cuBLAS's products between the pointwise steps, and one launch each way for parameters.

`weights` stacks those of the four gates and of the update, in the dtype of the products, and
`biases` the same.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import accumulator, linear_into
from ..reference.sgru import GatedMix, GatedNorm, Sgru
from .launch import Columns, Launch, Matrix, plan
from .message_sums import share_sums
from .sgru_steps import NOWHERE, Shares, mix, normalise, normalise_backward, num_shares
from .tiles import cdiv, load, options, store, zeros

_BLOCK = 512  # elements of a parameter, for one program
_SHARE_LINES, _SHARE_COLUMNS = 128, 16
# The vectors that a line of shares has, in order, with their sizes in widths.
_SUMMED = {
    "gate_norm_weight": 2,
    "gate_norm_bias": 2,
    "update_norm_weight": 2,
    "update_norm_bias": 2,
    "gate_bias": 5,
    "update_bias": 1,
}
_SHARE_WIDTHS = sum(_SUMMED.values())


@triton.jit
def _stack(gates: Matrix, update: Matrix, out: Matrix, at: tl.tensor) -> None:
    """Each is seen as one line for each gate."""
    shift = load(gates, 4, at, True)
    for gate in tl.static_range(4):
        own = load(gates, gate, at, True)
        store(out, gate, at, True, own - shift if gate >= 2 else own)
    store(out, 4, at, True, load(update, 0, at, True))


@triton.jit
def _sgru_parameters(op: tl.tuple) -> None:
    """`[r_i, r_h, g_i - g_u, g_h - g_u, update]`, of the weights and of the biases."""
    at = tl.program_id(0) * op.block + tl.arange(0, op.block)
    _stack(op.gate_weight, op.update_weight, op.weights, at)
    _stack(op.gate_bias, op.update_bias, op.biases, at)


@triton.jit
def _store_from(out: Matrix, column: tl.tensor, total: tl.tensor) -> None:
    store(out, 0, column, column >= 0, total)


@triton.jit
def _sgru_parameters_backward(op: tl.tuple) -> None:
    """A vector gets the sum of its shares. `g_u`'s weight gets `-(d_g_i + d_g_h)`."""
    program = tl.program_id(0)
    if program < op.summing:
        column = program * op.columns + tl.arange(0, op.columns)[None, :]
        terms = zeros((op.lines, op.columns), op.shares)
        for first in range(0, op.count, op.lines):
            line = first + tl.arange(0, op.lines)[:, None]
            terms += load(op.shares, line, column, line < op.count)
        total = tl.sum(terms, 0, keep_dims=True)
        _store_from(op.gate_norm_weight, column, total)
        _store_from(op.gate_norm_bias, column - 2 * op.width, total)
        _store_from(op.update_norm_weight, column - 4 * op.width, total)
        _store_from(op.update_norm_bias, column - 6 * op.width, total)
        _store_from(op.gate_bias, column - 8 * op.width, total)
        _store_from(op.update_bias, column - 13 * op.width, total)
    else:
        at = (program - op.summing) * op.block + tl.arange(0, op.block)
        if op.gate_weight is not None:
            for gate in tl.static_range(4):
                store(op.gate_weight, gate, at, True, load(op.weights, gate, at, True))
            both = load(op.weights, 2, at, True) + load(op.weights, 3, at, True)
            store(op.gate_weight, 4, at, True, -both)
        if op.update_weight is not None:
            store(op.update_weight, 0, at, True, load(op.weights, 4, at, True))


class _Plan(NamedTuple):
    forward: Launch
    backward: Launch
    programs: int  # for the weights
    summing: int
    gate_norm: tuple[Columns, ...]  # these three of a line of shares
    update_norm: tuple[Columns, ...]
    mix: tuple[Columns, ...]


@plan
def _plan(width: int) -> _Plan:
    size, stride = 2 * width * width, _SHARE_WIDTHS * width
    weights = dict.fromkeys(("gate_weight", "update_weight", "weights"), size)
    biases = dict.fromkeys(("gate_bias", "update_bias", "biases"), width)
    vectors = {name: count * width for name, count in _SUMMED.items()}
    summing = cdiv(stride, _SHARE_COLUMNS)
    constants = {"block": _BLOCK, "width": width, "summing": summing}
    constants |= {"lines": _SHARE_LINES, "columns": _SHARE_COLUMNS}
    matrices = weights | vectors | {"shares": stride}

    def part(first: int, count: int) -> Columns:
        return Columns(count * width, stride, first * width)

    return _Plan(
        Launch(_sgru_parameters, weights | biases, (), (), constants, **options()),
        Launch(_sgru_parameters_backward, matrices, (), ["count"], constants, **options()),
        cdiv(size, _BLOCK),
        summing,
        (part(0, 4),),
        (part(4, 4), part(8, 2)),
        (NOWHERE, part(10, 4)),
    )


def _flat(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(tensor if tensor is None else tensor.view(-1) for tensor in tensors)


def forward(inputs: Sgru, kept: tuple[Tensor, ...], out: Tensor) -> None:
    (weights, joined, gates, gated, update), width = kept, out.shape[1]
    found, four, biases = _plan(width), 4 * width, weights.new_empty(5 * width)
    stacked = _flat(inputs.gate_weight, inputs.update_weight, weights)
    found.forward(found.programs, 1, (*stacked, inputs.gate_bias, inputs.update_bias, biases))
    reset, logits = gates.split_with_sizes((2 * width, 2 * width), 1)
    normalise(inputs.gate_norm(), joined)
    linear_into(gates, joined, weights[:four], biases[:four])
    normalise(inputs.update_norm(reset), gated)
    linear_into(update, gated, weights[four:], biases[four:])
    mix_forward(GatedMix(inputs.input, inputs.state, logits, update), out)


def backward(inputs: Sgru, kept: tuple[Tensor, ...], grad: Tensor, into: Gradients) -> None:
    """Three steps read `input` and `state`. Each adds to the gradients of the one before."""
    (weights, joined, gates, gated, update), (size, width) = kept, grad.shape
    found, four = _plan(width), 4 * width
    d_weights, d_normed, d_gates, d_update = map(torch.empty_like, (weights, joined, gates, update))
    (reset, logits), (d_reset, d_logits) = (
        tensor.split_with_sizes((2 * width, 2 * width), 1) for tensor in (gates, d_gates)
    )
    first: Any
    second: Any
    first, second = (
        {name: torch.empty_like(getattr(inputs, name)) for name in into.keys() & {"input", "state"}}
        for _ in range(2)
    )
    shares = grad.new_empty(num_shares(size), _SHARE_WIDTHS * width, dtype=accumulator(grad.dtype))

    def through_product(d_out: Tensor, x: Tensor, lines: slice, name: str) -> None:
        torch.mm(d_out, weights[lines], out=d_normed)
        if into.get(name) is not None:
            torch.mm(d_out.T, x, out=d_weights[lines])

    mixing = GatedMix(inputs.input, inputs.state, logits, update)
    from_mix = first | {"gates": d_logits, "update": d_update}
    mix(mixing, None, grad, from_mix, Shares(shares, *found.mix))
    through_product(d_update, gated, slice(four, None), "update_weight")
    norm, from_norm = inputs.update_norm(reset), second | {"gates": d_reset}
    normalise_backward(norm, d_normed, first, from_norm, Shares(shares, *found.update_norm))
    through_product(d_gates, joined, slice(four), "gate_weight")
    normalise_backward(inputs.gate_norm(), d_normed, second, into, Shares(shares, *found.gate_norm))
    if not into.keys() <= {"input", "state"}:
        stacked = _flat(into.get("gate_weight"), into.get("update_weight"), d_weights)
        matrices = *stacked, *map(into.get, _SUMMED), shares
        found.backward(found.summing + found.programs, 1, matrices, (), (shares.shape[0],))


# The steps as ops of their own.

norm_forward = normalise


def norm_backward(inputs: GatedNorm, grad: Tensor, into: Gradients) -> None:
    size, both = grad.shape
    shares = grad.new_empty(num_shares(size), 2 * both, dtype=accumulator(grad.dtype))
    normalise_backward(inputs, grad, {}, into, Shares(shares, Columns(2 * both, 2 * both)))
    share_sums(both, both, shares.dtype).of_shares(shares, into.get("weight"), into.get("bias"))


def mix_forward(inputs: GatedMix, out: Tensor) -> None:
    mix(inputs, out, None, {}, Shares())


def mix_backward(inputs: GatedMix, grad: Tensor, into: Gradients) -> None:
    mix(inputs, None, grad, into, Shares())

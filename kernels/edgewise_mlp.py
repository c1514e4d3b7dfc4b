"""The edge MLP on each edge's own input, in one kernel each way.

A program takes a tile of edges through every step. It leaves one product's result in memory, and
reads it back in strips for the next. So no tile, and no count of registers, grows with the width.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import PER_EDGE, PER_ROW, Gradients, Groups, num_lines, part
from ..core.precision import NORM_EPS, accumulator, product_into, sum_into
from ..reference.dropout import INPUT_STREAM, MESSAGE_STREAM
from ..reference.edgewise_mlp import EdgewiseMlp
from . import segment_sum
from .dropout import drop, mask_of
from .launch import Columns, Launch, Matrix, plan
from .message_sums import Layout, MessageSums, sum_of
from .tiles import (
    add_product,
    allows_tf32,
    block,
    cdiv,
    dot_precision,
    load,
    lookup,
    options,
    program_lines,
    store,
    zeros,
)

_EPS = tl.constexpr(NORM_EPS)
_EDGES = 32  # in a tile
_INPUTS = EdgewiseMlp._fields[:10]
_WEIGHTS = "weight_b", "node_weight", "edge_weight"


class _Edges(NamedTuple):
    """`[edges, 1]` each."""

    place: tl.tensor  # in the grid
    live: tl.tensor
    stored: tl.tensor  # and no self edge
    id: tl.tensor
    source: tl.tensor
    kind: tl.tensor


@triton.jit
def _own_edges(op: tl.tuple, BY_SOURCE: tl.constexpr) -> _Edges:
    graph, place = op.graph, program_lines(op.edges)[:, None]
    stored, edge, kind = place < graph.num_edges, place, place * 0
    if BY_SOURCE:
        slot = lookup(graph.slot_by_source, place, stored)
        edge = tl.where(stored, lookup(graph.edge_of_slot, slot, stored), place)
    own = place - graph.num_edges + graph.self_offset
    source = tl.where(stored, lookup(graph.source, edge, stored), own)
    if op.typed:
        kind = lookup(graph.edge_type, edge, stored)
    return _Edges(place, place < graph.num_edges + graph.num_self, stored, edge, source, kind)


@triton.jit
def _vector(op: tl.tuple, edge: _Edges, column: tl.tensor) -> tl.tensor:
    total = zeros((op.edges, column.shape[1]), op.x)
    if op.table is not None:
        total += load(op.table, edge.kind, column, edge.stored)
    if op.edge_attr is not None:
        total += load(op.edge_attr, edge.id, column, edge.stored)
    if op.self_vector is not None:
        total = tl.where(edge.live & ~edge.stored, load(op.self_vector, 0, column, True), total)
    return total


@triton.jit
def _node_input(op: tl.tuple, edge: _Edges, column: tl.tensor) -> tl.tensor:
    return drop(load(op.x, edge.source, column, edge.live), op.seed, op.input_mask, edge.id, column)


@triton.jit
def _edge_input(op: tl.tuple, edge: _Edges, column: tl.tensor) -> tl.tensor:
    return drop(_vector(op, edge, column), op.seed, op.input_mask, edge.id, column + op.width)


@triton.jit
def _average(op: tl.tuple, edge: _Edges, centre: tl.tensor) -> tl.tensor:
    """The mean of the input; or with a `centre`, that of its squared distances from it."""
    total = zeros((op.edges, op.strip), op.x)
    for first in range(0, op.width, op.strip):
        column = first + tl.arange(0, op.strip)[None, :]
        total += _term(_node_input(op, edge, column), centre, column < op.width)
    for first in range(0, op.edge_dim, op.strip):
        column = first + tl.arange(0, op.strip)[None, :]
        total += _term(_edge_input(op, edge, column), centre, column < op.edge_dim)
    return tl.sum(total, 1, keep_dims=True) / (op.width + op.edge_dim)


@triton.jit
def _term(value: tl.tensor, centre: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if centre is not None:
        value = tl.where(inside, (value - centre) * (value - centre), 0.0)
    return value


@triton.jit
def _statistics(op: tl.tuple, edge: _Edges) -> tuple[tl.tensor, tl.tensor]:
    """The input's mean and `rstd`."""
    mean = zeros((op.edges, 1), op.x)
    rstd = mean + 1
    if op.normed:
        mean = _average(op, edge, None)
        rstd = tl.rsqrt(_average(op, edge, mean) + _EPS)
    return mean, rstd


@triton.jit
def _add_strip(
    op: tl.tuple,
    total: tl.tensor,
    strip: tl.tensor,
    weight: Matrix,
    first: tl.tensor,
    column: tl.tensor,
    LINES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """`total + strip @ weight[first:, column]`, or with the transpose of a weight of `LINES`."""
    inner = first + tl.arange(0, op.inner)[:, None]
    if TRANSPOSED:
        factor = load(weight, column, inner, column < LINES)
    else:
        factor = load(weight, inner, column, inner < LINES)
    return add_product(total, strip.to(op.factors), factor.to(op.factors), op.precision)


@triton.jit
def _times(
    op: tl.tuple,
    edge: _Edges,
    lines: Matrix,
    weight: Matrix,
    column: tl.tensor,
    LINES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The same, over all strips of the edges' `lines`."""
    total = zeros((op.edges, column.shape[1]), op.x)
    for first in range(0, op.width, op.inner):
        strip = load(lines, edge.id, first + tl.arange(0, op.inner)[None, :], edge.live)
        total = _add_strip(op, total, strip, weight, first, column, LINES, TRANSPOSED)
    return total


@triton.jit
def _first_layer(
    op: tl.tuple, edge: _Edges, rstd: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`h = rstd * [W_x, W_a] j`, `z = celu(h + b)`, and the slope of `z`."""
    total = zeros((op.edges, op.columns), op.x)
    # `edge_dim` as a size: a loop of one step would vanish, and its loads would spill registers.
    for first in range(0, op.depth.to(tl.int32), op.inner):
        strip = _edge_input(op, edge, first + tl.arange(0, op.inner)[None, :])
        total = _add_strip(op, total, strip, op.edge_weight, first, column, op.edge_dim, False)
    if op.node_hidden is None:
        for first in range(0, op.width, op.inner):
            strip = _node_input(op, edge, first + tl.arange(0, op.inner)[None, :])
            total = _add_strip(op, total, strip, op.node_weight, first, column, op.width, True)
    else:
        total += load(op.node_hidden, edge.source, column, edge.live)
    total *= rstd
    shifted = total + load(op.bias_a, 0, column, True)
    slope = tl.exp(tl.where(shifted > 0, 0.0, shifted))
    return total, tl.where(shifted > 0, shifted, slope - 1), slope


@triton.jit
def _edgewise_mlp(op: tl.tuple) -> None:
    """`m = x[u] + dropout(W_B z + b_B)`, where `z = celu(rstd * [W_x, W_a] j + b)`.

    `j = input_dropout([x[u]; a])`. With one tile of columns, `op.active` may be `op.out`.
    """
    edge = _own_edges(op, False)
    if op.vectors is not None:
        for first in range(0, op.edge_dim, op.edge_columns):
            column = first + tl.arange(0, op.edge_columns)[None, :]
            store(op.vectors, edge.id, column, edge.live, _vector(op, edge, column))
    if op.out is not None:
        _, rstd = _statistics(op, edge)
        for first in range(0, op.width, op.columns):
            column = first + tl.arange(0, op.columns)[None, :]
            store(op.active, edge.id, column, edge.live, _first_layer(op, edge, rstd, column)[1])
        tl.debug_barrier()
        for first in range(0, op.width, op.columns):
            column = first + tl.arange(0, op.columns)[None, :]
            update = _times(op, edge, op.active, op.weight_b, column, op.width, True)
            update += load(op.bias_b, 0, column, True)
            update = drop(update, op.seed, op.message_mask, edge.id, column)
            update += load(op.x, edge.source, column, edge.live)
            tl.debug_barrier()
            store(op.out, edge.id, column, edge.live, update)


@triton.jit
def _to_hidden(op: tl.tuple, edge: _Edges, line: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """Stores `u` and `z`, and returns `<d_h, h>`."""
    along = zeros((op.edges, 1), op.x)
    for first in range(0, op.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        d_hidden = _times(op, edge, op.d_update, op.weight_b, column, op.width, False)
        hidden, active, slope = _first_layer(op, edge, rstd, column)
        store(op.active, edge.id, column, edge.live, active)
        d_hidden *= slope
        along += tl.sum(d_hidden * hidden, 1, keep_dims=True)
        store(op.scaled, edge.id, column, edge.live, d_hidden * rstd)
        store(op.to_node_hidden, line, column, edge.live, d_hidden * rstd)
        share = tl.sum(d_hidden, 0, keep_dims=True)
        store(op.shares, tl.program_id(0), column, column < op.width, share)
    return along


@triton.jit
def _edgewise_mlp_backward(op: tl.tuple) -> None:
    """`d_h = (W_B^T dropout(d_m)) celu'` and `u = rstd d_h`. The node's product gets `u`.

    `d_j = [W_x, W_a]^T u - rstd^2 <d_h, h> (j - mean) / len(j)` passes through the input's mask to
    `x[u]`, beside `d_m`, and to `a`. It leaves the factors of the weights' gradients, and each
    program's sums for the two biases.
    """
    edge = _own_edges(op, True)
    line = edge.id  # of what it passes back
    if op.to_table is not None:
        line = tl.where(edge.stored, edge.place, edge.id + op.graph.num_rows)
    for first in range(0, op.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        d_update = load(op.grad, edge.id, column, edge.live)
        d_update = drop(d_update, op.seed, op.message_mask, edge.id, column)
        store(op.masked, edge.id, column, edge.live, d_update)
        share = tl.sum(d_update, 0, keep_dims=True)
        store(op.shares, tl.program_id(0), op.width + column, True, share)
    mean, rstd = _statistics(op, edge)
    tl.debug_barrier()
    slope = _to_hidden(op, edge, line, rstd) * rstd * rstd / -(op.width + op.edge_dim)
    tl.debug_barrier()

    for first in range(0, op.width, op.columns):
        column = first + tl.arange(0, op.columns)[None, :]
        d_x = zeros((op.edges, op.columns), op.x)
        if op.node_hidden is None:
            d_x = _times(op, edge, op.scaled, op.node_weight, column, op.width, False)
        of_node = _node_input(op, edge, column)
        store(op.of_node, edge.id, column, edge.live, of_node)
        if op.normed:
            d_x += slope * (of_node - mean)
        d_x = drop(d_x, op.seed, op.input_mask, edge.id, column)
        store(op.to_x, line, column, edge.live, d_x + load(op.grad, edge.id, column, edge.live))

    for first in range(0, op.edge_dim, op.edge_columns):
        at = first + tl.arange(0, op.edge_columns)[None, :]
        d_a = _times(op, edge, op.scaled, op.edge_weight, at, op.edge_dim, True)
        of_edge = _edge_input(op, edge, at)
        store(op.of_edge, edge.id, at, edge.live, of_edge)
        if op.normed:
            d_a += slope * (of_edge - mean)
        d_a = drop(d_a, op.seed, op.input_mask, edge.id, at + op.width)
        if op.grad_vectors is not None:
            d_a += load(op.grad_vectors, edge.id, at, edge.live)
        store(op.d_edge_attr, edge.id, at, edge.stored, d_a)
        store(op.to_table, line, at, edge.live, tl.where(edge.stored, d_a, 0.0))
        store(op.to_self, edge.id - op.graph.num_edges, at, edge.live & ~edge.stored, d_a)


class _Plan(NamedTuple):
    forward: Launch
    in_place: bool  # whether the hidden layer can wait in the output
    backward: Launch
    passed: int  # the width of what an edge passes back
    sums: MessageSums


@plan
def _plan(
    width: int,
    edge_dim: int,
    strides: tuple[int, ...],
    typed: bool,
    by_row: bool,
    normed: bool,
    input_dropout: float,
    dropout: float,
    dtype: torch.dtype,
    tf32: bool,
) -> _Plan:
    """The strides are those of `node_hidden` and of its gradient."""
    inputs: dict[str, int | Columns] = dict.fromkeys(_INPUTS[:7], width)
    inputs |= dict.fromkeys(_INPUTS[7:], edge_dim) | {"node_hidden": Columns(width, strides[0])}
    most = 64 if dtype == torch.float64 else 128
    constants: dict[str, Any] = {
        **{"width": width, "edge_dim": edge_dim, "typed": typed, "normed": normed},
        "input_mask": mask_of(input_dropout, INPUT_STREAM),
        "message_mask": mask_of(dropout, MESSAGE_STREAM),
        "factors": dtype,
        "precision": dot_precision(dtype, tf32),
        "edges": _EDGES,
        "strip": 32,
        "inner": 16,
        "edge_columns": block(edge_dim, most // 2, 16),
    }

    def launch(kernel: Any, columns: int, matrices: dict[str, int | Columns]) -> Launch:
        tiled = constants | {"columns": block(width, columns, 16)}
        return Launch(
            kernel, inputs | matrices, ["seed"], ["depth"], tiled, num_stages=1, **options()
        )

    in_place, outputs = width <= most, {"out": width, "vectors": edge_dim, "active": width}
    forward = launch(_edgewise_mlp, most if in_place else most // 2, {**outputs})
    # Side by side, so that one launch sums them by source and by type.
    to_source = width if input_dropout else 2 * width
    passed = to_source + edge_dim * by_row
    to_table = Columns(edge_dim, passed, to_source)
    matrices: dict[str, int | Columns] = {
        "grad": width,
        "grad_vectors": edge_dim,
        "to_x": Columns(width, passed),
        "to_node_hidden": Columns(width, passed, width),
        "to_table": to_table,
        **dict.fromkeys(("masked", "d_update", "active", "scaled", "of_node"), width),
        **dict.fromkeys(("of_edge", "d_edge_attr", "to_self"), edge_dim),
        "shares": 2 * width,
    }
    sums = MessageSums(
        PER_ROW if by_row else PER_EDGE,
        accumulator(dtype),
        source=Layout(Columns(to_source, passed), width, Columns(width, strides[1])),
        table=Layout(to_table, edge_dim),
        shares=Layout(Columns(2 * width, 2 * width), width, width),
    )
    backward = launch(_edgewise_mlp_backward, most // 2, matrices)
    return _Plan(forward, in_place, backward, passed, sums)


def _plan_for(inputs: EdgewiseMlp, into: Gradients) -> _Plan:
    (edge_dim, width), strided = (
        inputs.edge_weight.shape,
        (inputs.node_hidden, into.get("node_hidden")),
    )
    strides = tuple(0 if tensor is None else tensor.stride()[0] for tensor in strided)
    types = inputs.table is not None and bool(inputs.view.typed), into.get("table") is not None
    rates, dtype = (inputs.input_dropout, inputs.dropout), inputs.factor().dtype
    return _plan(width, edge_dim, strides, *types, inputs.normed, *rates, dtype, allows_tf32())


def forward(inputs: EdgewiseMlp, out: Tensor | None, vectors: Tensor | None) -> None:
    found, view, active = _plan_for(inputs, {}), inputs.view, out
    if out is not None and not found.in_place:
        active = inputs.factor().new_empty(out.shape)
    matrices, programs = (*inputs[:10], out, vectors, active), cdiv(num_lines(view), _EDGES)
    found.forward(
        programs, 1, matrices, (inputs.seed,), (inputs.edge_weight.shape[0],), inputs.graph, view
    )


def backward(
    inputs: EdgewiseMlp, grad: Tensor, grad_vectors: Tensor | None, into: Gradients
) -> None:
    """For a table, what edges pass back is first summed by row, into lines between theirs and those
    of the self edges.
    """
    graph, view, factor, d_table = inputs.graph, inputs.view, inputs.factor(), into.get("table")
    (lines, width), edge_dim = grad.shape, inputs.edge_weight.shape[0]
    found, programs = _plan_for(inputs, into), cdiv(lines, _EDGES)

    def wanted(name: str, like: Tensor, *shape: int) -> Tensor | None:
        return None if into.get(name) is None else like.new_empty(*shape)

    shares = grad.new_empty(programs, 2 * width, dtype=accumulator(grad.dtype))
    passed = shares.new_empty(lines + (0 if d_table is None else view.num_rows), found.passed)
    scaled, masked = factor.new_empty(lines, width), None
    if inputs.dropout or grad.dtype is not factor.dtype:
        masked = torch.empty_like(scaled)
    d_update, active = grad if masked is None else masked, wanted("weight_b", factor, lines, width)
    of_node = wanted("node_weight", factor, lines, width)
    of_edge = wanted("edge_weight", factor, lines, edge_dim)
    to_self = wanted("self_vector", shares, view.num_self, edge_dim)
    matrices = (
        *(*inputs[:10], grad, grad_vectors),
        *(passed, None if inputs.input_dropout else passed, None if d_table is None else passed),
        *(masked, d_update, active, scaled, of_node),
        *(of_edge, into.get("edge_attr"), to_self, shares),
    )
    found.backward(programs, 1, matrices, (inputs.seed,), (edge_dim,), graph, view)

    factors: Any = (d_update, active), (scaled, of_node), (of_edge, scaled)
    for name, (left, right) in zip(_WEIGHTS, factors, strict=True):
        if (d_weight := into.get(name)) is not None:
            product_into(d_weight, left.T, right)
    if (d_self := into.get("self_vector")) is not None and to_self is not None:
        sum_into(d_self, to_self)
    if d_table is not None:
        by_edge, passed = passed[: view.num_edges], passed[view.num_edges :]
        rows = Groups(part(graph, view, "row_ptr"), None, view.max_out_degree)
        segment_sum.forward(by_edge, rows, passed[: view.num_rows])
        view = view.reading(PER_ROW, view.num_self, view.self_offset)
    by_source = sum_of(passed, into.get("x"), into.get("node_hidden"))
    biases = sum_of(shares, into.get("bias_a"), into.get("bias_b"))
    found.sums(graph, view, by_source, sum_of(passed, d_table), biases)

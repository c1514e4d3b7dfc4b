"""Sums by target of rectified or gated messages. Narrow edge features are widened in registers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Gradients
from ..core.precision import cast, product_into
from ..reference.aggregate import GatedSum, RectifiedSum
from .aggregate import warp_tile
from .launch import Tensors, plan
from .segments import Span, Walk, finish_sum, own_span, scratch_for, split
from .tiles import cdiv, load, options, program_columns, program_lines, store, zeros

DEPTH = 2  # edges whose loads are in flight together


@triton.jit
def _read_map(op: tl.tuple, first: tl.constexpr, column: tl.tensor) -> tl.tuple:
    """For each edge feature, what it adds to these columns of the half that starts at `first`."""
    lines = ()
    if op.edge_map is not None:
        for feature in tl.static_range(op.edge.width):
            line = load(op.edge_map, feature, column + first, column < op.src.width)
            lines += (line,)  # type: ignore[assignment]
    return lines


@triton.jit
def _add_edge(
    op: tl.tuple,
    total: tl.tensor,
    edge: tl.tensor,
    first: tl.constexpr,
    column: tl.tensor,
    live: tl.tensor,
    lines: tl.tuple,
) -> tl.tensor:
    """Adds that half of an edge's widened features. `lines` are from `_read_map`."""
    if op.edge_map is not None:
        for feature in tl.static_range(op.edge.width):
            total += load(op.edge, edge, feature, live) * lines[feature]
    elif op.edge is not None:
        total += load(op.edge, edge, column + first, live & (column < op.src.width))
    return total


@triton.jit
def _shared_terms(op: tl.tuple, span: Span, column: tl.tensor) -> tuple[Any, Any, tl.tensor]:
    """What a segment's edges share: both halves of the map, and its gate's term or the bias."""
    if op.gated:
        shift = load(op.near, span.segment, column, span.live)
    else:
        shift = zeros((op.lines, op.columns), op.src)
        if op.bias is not None:
            shift += load(op.bias, 0, column, True)
    return _read_map(op, op.first_value, column), _read_map(op, 0, column), shift


@triton.jit
def _sum_messages(op: tl.tuple) -> None:
    """With `v = src[j] + edge's part`: `out[i] = sum of relu(v + bias)`, or of `gate * v`.

    There `gate = sigmoid(target_gate[i] + source_gate[j] + edge's part)`, and
    `second[i] = sum of gate * (1 - gate) * v` is the slope of `out` in `target_gate`.
    """
    graph, column = op.graph, program_columns(op.columns)[None, :]
    span = own_span(op, graph.target_ptr, program_lines(op.lines)[:, None])
    value_map, gate_map, shift = _shared_terms(op, span, column)
    total, slope = zeros((op.lines, op.columns), op.src), zeros((op.lines, op.columns), op.src)
    for first in range(0, tl.max(span.length), op.depth):
        for step in tl.static_range(op.depth):
            live, slot = first + step < span.length, span.start + first + step
            source = tl.load(graph.source_of_slot + slot, live, 0)
            edge = tl.load(graph.edge_of_slot + slot, live, 0)
            value = load(op.src, source, column, live)
            if op.bias is not None:
                value += shift
            value = _add_edge(op, value, edge, op.first_value, column, live, value_map)
            if op.gated:
                logit = shift + load(op.far, source, column, live)
                gate = tl.sigmoid(_add_edge(op, logit, edge, 0, column, live, gate_map))
                total += tl.where(live, gate * value, 0)
                slope += tl.where(live, gate * (1 - gate) * value, 0)
            else:
                total += tl.where(live & ~(value <= 0), value, 0)
    finish_sum(op, op.out, 0, span, column, True, total)
    finish_sum(op, op.second, op.src.width, span, column, True, slope)


@triton.jit
def _message_gradients(op: tl.tuple) -> None:
    """`d_v = grad[i] * (v + bias > 0)`; or `d_v = grad[i] * gate`, `d_logit = d_v (1 - gate) v`.

    `out` and `second` are their sums by source. `d_wide[e]` holds them for each edge.
    """
    graph, column = op.graph, program_columns(op.columns)[None, :]
    span = own_span(op, graph.source_ptr, program_lines(op.lines)[:, None])
    value_map, gate_map, shift = _shared_terms(op, span, column)
    own = load(op.src, span.segment, column, span.live)
    if op.bias is not None:
        own += shift
    values, logits = zeros((op.lines, op.columns), op.src), zeros((op.lines, op.columns), op.src)
    for first in range(0, tl.max(span.length), op.depth):
        for step in tl.static_range(op.depth):
            live, at = first + step < span.length, span.start + first + step
            target = tl.load(graph.target_by_source + at, live, 0)
            slot = tl.load(graph.slot_by_source + at, live, 0)
            edge = tl.load(graph.edge_of_slot + slot, live, 0)
            inside = live & (column < op.src.width)
            value = _add_edge(op, own, edge, op.first_value, column, live, value_map)
            d_value = load(op.grad, target, column, live)
            if op.gated:
                logit = shift + load(op.far, target, column, live)
                gate = tl.sigmoid(_add_edge(op, logit, edge, 0, column, live, gate_map))
                d_value = tl.where(live, d_value * gate, 0)
                d_logit = tl.where(live, d_value * (1 - gate) * value, 0)
                logits += d_logit
                store(op.d_wide, edge, column, inside, d_logit)
            else:
                d_value = tl.where(value <= 0, 0, d_value)
            values += d_value
            store(op.d_wide, edge, column + op.first_value, inside, d_value)
    finish_sum(op, op.out, 0, span, column, True, values)
    finish_sum(op, op.second, op.src.width, span, column, True, logits)


@plan
def _plan(width: int, features: int, gated: bool, by_target: bool) -> Walk:
    (lines, columns), wide = warp_tile(width), 2 * width if gated else width
    matrices = dict.fromkeys(("src", "near", "far", "bias", "out", "second", "grad"), width)
    matrices |= {"edge": features, "edge_map": wide, "d_wide": wide, "scratch": wide}
    constants = {"gated": gated, "first_value": wide - width, "columns": columns, "depth": DEPTH}
    kernel, tiles = _sum_messages if by_target else _message_gradients, cdiv(width, columns)
    return Walk(kernel, lines, tiles, matrices, (), (), constants, **options(1))


def _walk(
    inputs: RectifiedSum | GatedSum,
    sums: tuple[Tensor | None, Tensor | None],
    grad: Tensor | None = None,
    d_wide: Tensor | None = None,
) -> None:
    """By target, or with `grad` by source. The `near` gate is the segment's own."""
    values, edge, view, by_target = inputs.values, inputs.edge, inputs.view, grad is None
    others: Tensors
    if gated := isinstance(inputs, GatedSum):
        ends = inputs.target_gate, inputs.source_gate
        others = (*(ends if by_target else ends[::-1]), None)
    else:
        others = None, None, inputs.edge_bias
    width, features = values.shape[1], 1 if edge is None else edge.shape[1]
    division = split(view.num_edges, view.max_in_degree if by_target else view.max_out_degree)
    scratch = scratch_for(division[1], 2 * width if gated else width, values)
    by_feature = None if inputs.edge_map is None else inputs.edge_map.T.contiguous()
    matrices = values, *others, *sums, grad, edge, by_feature, d_wide, scratch
    segments = view.num_targets if by_target else view.num_sources
    _plan(width, features, gated, by_target)(
        segments, division, matrices, (), (), inputs.graph, view
    )


def forward(inputs: RectifiedSum | GatedSum, out: Tensor, slope: Tensor | None) -> None:
    _walk(inputs, (out, slope))


def backward(inputs: RectifiedSum | GatedSum, grad: Tensor, into: Gradients) -> None:
    edge, edge_map, d_edge, d_map = (
        inputs.edge,
        inputs.edge_map,
        *map(into.get, ("edge", "edge_map")),
    )
    sums = into.get("values"), into.get("source_gate")
    if edge is None or edge_map is None or (d_edge is None and d_map is None):
        return _walk(inputs, sums, grad, d_edge)
    d_wide = grad.new_empty(edge.shape[0], edge_map.shape[0])
    _walk(inputs, sums, grad, d_wide)
    if d_edge is not None:
        product_into(d_edge, d_wide, cast(edge_map, d_wide.dtype))
    if d_map is not None:
        product_into(d_map, d_wide.T, cast(edge, d_wide.dtype))

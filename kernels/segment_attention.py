"""Sparse attention: the order of its launches and products."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_EDGE, PER_ROW, Gradients, View
from ..core.precision import accumulator, cast, linear_into, product_into, sum_into
from ..reference.segment_attention import ADDITIVE, PROJECTED, Attention
from .attention_plan import Plan, Shape, Step, plan_for
from .head_products import batch_product_into, by_head, to_part, weight_by_head
from .launch import Tensors
from .message_sums import NO_SUM, own_lines
from .segments import Split, scratch_for, split
from .tiles import allows_tf32

GATHERED_BYTE = 6  # costs a GPU as much as this many multiply-adds

_Pair = tuple[Any, Any]  # of the wide part and the narrow part; None where there is none


class _Call(NamedTuple):
    plan: Plan
    edges: Tensors  # the matrices that each kernel starts with
    query: Tensor  # by head
    parts: _Pair  # of the query
    key_weights: _Pair  # by head, in the dtype of the products
    value_weights: _Pair


def _start(inputs: Attention, into: Gradients) -> _Call:
    query, key, value, weight = inputs.query, inputs.key, inputs.value, inputs.weight
    heads, width, dtype, view = inputs.heads, query.shape[1], query.dtype, inputs.view
    projected, is_narrow = inputs.score == PROJECTED, inputs.edge_weight is not None
    table, features = (None, inputs.edge_key) if is_narrow else (inputs.edge_key, None)
    score_weight = None if projected else weight
    strided = query, key, value, *map(into.get, ("query", "key", "value"))
    shape = Shape(
        inputs.score,
        heads,
        width,
        value is not None,
        width if value is None else value.shape[1],
        0 if features is None else features.shape[1],
        table is not None,
        score_weight is not None,
        inputs.value_weight is not None,
        inputs.edge_in_value and inputs.edge_key is not None,
        tuple(0 if tensor is None else tensor.stride()[0] for tensor in strided),
        view.lines,
        view.drop_loops,
        dtype,
        inputs.scale,
        inputs.slope,
        inputs.dropout,
        inputs.message_dropout,
    )
    wide, narrow, wide_value = (
        None if given is None else weight_by_head(cast(given, dtype), heads)
        for given in (weight if projected else None, inputs.edge_weight, inputs.value_weight)
    )
    if projected or features is not None:
        query = by_head(query, heads)
    edges = key, value, table, features, inputs.residual, score_weight
    values = wide_value, narrow if shape.edge_in_value else None
    return _Call(
        plan_for(shape), edges, query, _to_parts(query, (wide, narrow)), (wide, narrow), values
    )


def _to_parts(lines: Tensor, weights: _Pair) -> Any:
    return tuple(None if weight is None else to_part(lines, weight) for weight in weights)


def _like(parts: Tensors) -> Any:
    return tuple(None if part is None else torch.empty_like(part) for part in parts)


def _from_parts(out: Tensor | None, parts: _Pair, weights: _Pair, adds: bool) -> None:
    """`out^h = sum of W_h part^h`."""
    for part, weight in zip(parts, weights, strict=True):
        if out is not None and part is not None:
            batch_product_into(by_head(out, part.shape[0]), part, weight.mT, adds)
            adds = True


def _is_sliced(inputs: Attention) -> bool:
    """Whether a head's own slice of the query meets anything."""
    table = inputs.edge_key is not None and inputs.edge_weight is None
    return table or inputs.score != PROJECTED


def _split(view: View, longest: int, stretch: int = 1) -> Split:
    """In a sparse graph hubs are few, so their launch takes as long as one piece: halve that."""
    piece, pieces = split(view.num_edges, longest, stretch)
    if pieces and piece > 1 and view.num_edges < 8 * view.num_targets:
        return piece // 2, 2 * pieces
    return piece, pieces


def _over_targets(call: _Call, walk: Step, inputs: Attention, rest: Tensors) -> None:
    view, table = inputs.view, inputs.edge_key
    division = _split(view, view.max_in_degree, call.plan.stretch)
    scratch = scratch_for(division[1] * inputs.heads, walk.scratch, inputs.key)
    matrices = *call.edges, inputs.query if _is_sliced(inputs) else None, *call.parts, *rest
    others = (inputs.seed,), (0 if table is None else table.shape[0] - 1,), inputs.graph, view
    walk.launch(view.num_targets, division, (*matrices, scratch), *others)


def _widened(inputs: Attention) -> Attention:
    """GATv2's rectifier stands between its query and a narrow table, so cuBLAS widens that."""
    if inputs.score != ADDITIVE or inputs.edge_weight is None:
        return inputs
    table = inputs.query.new_empty(inputs.edge_key.shape[0], inputs.query.shape[1])
    linear_into(table, inputs.edge_key, inputs.edge_weight, None)
    return inputs._replace(edge_key=table, edge_weight=None)


def forward(
    inputs: Attention,
    out: Tensor,
    scores: Tensor | None,
    peak: Tensor | None,
    inverse_sum: Tensor | None,
) -> None:
    inputs = _widened(inputs)
    call, sliced = _start(inputs, {}), inputs.value_weight is None
    sums: Any = tuple(
        None if weight is None else weight.new_empty(inputs.heads, out.shape[0], weight.shape[2])
        for weight in call.value_weights
    )
    results = peak, inverse_sum, None, out if sliced else None, *sums
    _over_targets(call, call.plan.forward, inputs, (*[None] * 4, *results, *[None] * 5, scores))
    _from_parts(out, sums, call.value_weights, sliced)


def backward(inputs: Attention, grad: Tensor, grad_weights: Tensor | None, into: Gradients) -> None:
    if (wide := _widened(inputs)) is inputs:
        return _backward(inputs, grad, grad_weights, into)
    d_table = torch.empty_like(wide.edge_key)
    _backward(wide, grad, grad_weights, into | {"edge_key": d_table})
    if (d_features := into.get("edge_key")) is not None:
        product_into(d_features, d_table, cast(inputs.edge_weight, d_table.dtype))
    if (d_weight := into.get("edge_weight")) is not None:
        product_into(d_weight, d_table.T, cast(inputs.edge_key, d_table.dtype))


def _backward(
    inputs: Attention, grad: Tensor, grad_weights: Tensor | None, into: Gradients
) -> None:
    call, view, heads = _start(inputs, into), inputs.view, inputs.heads
    grads: Any = grad, None, None  # its three parts
    by_heads = grad
    if any(weight is not None for weight in call.value_weights):
        by_heads = by_head(cast(grad, inputs.query.dtype), heads)
        grads = (
            grad if inputs.value_weight is None else None,
            *_to_parts(by_heads, call.value_weights),
        )
    terms = grad.new_empty(view.num_edges + view.num_self, 2 * heads, dtype=accumulator(grad.dtype))
    statistics = terms.new_empty(view.num_targets, 3 * heads)
    found = *grads, terms, statistics, statistics, statistics

    d_query, d_weight, sliced = into.get("query"), into.get("weight"), _is_sliced(inputs)
    sums, shares, by_product = _like(grads[1:]), None, _is_product_faster(inputs)
    # Where nothing reads the wide queries again, their gradient takes their place.
    d_parts = (call.parts[0], *_like(call.parts[1:])) if by_product else _like(call.parts)
    if d_weight is not None and inputs.score != PROJECTED:
        shares = terms.new_empty(inputs.query.shape)
    results = None, *sums, d_query if sliced else None, *d_parts, shares, grad_weights, None
    _over_targets(call, call.plan.by_target, inputs, found + results)
    _from_parts(d_query, d_parts, call.key_weights, sliced)
    for name, lines, part, adds in (
        ("weight", call.query, d_parts[0], False),
        ("edge_weight", call.query, d_parts[1], False),
        ("value_weight", by_heads, sums[0], False),
        ("edge_weight", by_heads, sums[1], True),
    ):
        if part is not None and (out := into.get(name)) is not None:
            batch_product_into(weight_by_head(out, heads), lines.mT, part, adds)
    if shares is not None and d_weight is not None:
        sum_into(d_weight.view(shares.shape[1]), shares)
    del sums, d_parts, shares, results, part
    if by_product:
        call = call._replace(parts=(None, call.parts[1]))
    _over_lines(call, inputs, found, terms, into, by_product)


def _is_product_faster(inputs: Attention) -> bool:
    """A message gets `W^T d_key`. That is one product for each line, or a gather of each head's
    wide query for each edge. A mask for each edge leaves only the second.
    """
    view, (lines, width), dtype = inputs.view, inputs.key.shape, inputs.query.dtype
    if inputs.score != PROJECTED or inputs.residual is not None or inputs.value_weight is not None:
        return False
    # For each column, in units of a multiply-add. With tensor cores the product waits for memory.
    gather = GATHERED_BYTE * dtype.itemsize * inputs.heads * (view.num_edges + view.num_self)
    product = 128 if dtype.itemsize == 2 else min(width, 96) if allows_tf32() else width
    return gather > product * lines + 2**26 // width  # and its launch


def _over_lines(
    call: _Call, inputs: Attention, found: Tensors, terms: Tensor, into: Gradients, by_product: bool
) -> None:
    """Asked for `"edge_key_terms"`, it leaves a line's terms of the table's gradient unsummed."""
    graph, view, (lines, width) = inputs.graph, inputs.view, inputs.key.shape
    names = "key", "value", "residual", "edge_key", "edge_key_terms"
    d_key, d_value, d_residual, d_table, to_table = wanted = tuple(map(into.get, names))
    if all(tensor is None for tensor in wanted):
        return
    if view.lines == PER_ROW:
        listed, first_self, longest = view.num_rows, view.num_rows, view.max_out_degree
    elif view.lines == PER_EDGE:
        listed, first_self, longest = view.num_edges, view.num_edges, 1
    else:
        listed, first_self, longest = view.num_sources, view.self_offset, view.max_out_degree
    own, shared = (0, False) if d_table is None else own_lines(view, d_table)
    to_residual = None if d_residual is None else terms.new_empty(lines, width)
    if shared:
        to_table = terms.new_empty(lines, inputs.edge_key.shape[1])
    walk, own_table = call.plan.by_line, d_table if own else None
    results: Tensors = d_key, to_residual, to_table, own_table, d_value
    if by_product:
        # As for a dot product. A table of full width has the same terms as the key.
        same = to_table is not None and inputs.edge_weight is None
        d_projected: Any = to_table if same else terms.new_empty(lines, width)
        walk, joint = call.plan.by_projected_line, inputs.value is None
        results = (
            d_projected,
            None,
            None if same else to_table,
            own_table,
            d_key if joint else d_value,
        )
    division, sizes = _split(view, longest), (listed, first_self, own, view.num_targets)
    matrices = *call.edges, inputs.query, *call.parts, *found, *results
    matrices += (scratch_for(division[1], walk.scratch, terms),)
    walk.launch(lines, division, matrices, (inputs.seed,), sizes, graph, view)
    if by_product and d_key is not None:
        weight = call.key_weights[0].view(width, width)
        product_into(d_key, cast(d_projected, weight.dtype), weight, joint)
    if shared or d_residual is not None:
        by_source = NO_SUM if d_residual is None else (to_residual, d_residual, None)
        by_table = (to_table, d_table, None) if shared else NO_SUM
        call.plan.sums(graph, view, by_source, by_table, NO_SUM)

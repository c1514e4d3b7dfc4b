"""Sparse attention: its plans, and the order of its launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_EDGE, PER_ROW, Gradients, View
from ..core.precision import accumulator, cast, linear_into, product_into, sum_into
from ..reference.dropout import ATTENTION_STREAM, MESSAGE_STREAM
from ..reference.segment_attention import ADDITIVE, PROJECTED, Attention
from .attention_by_line import attention_by_line
from .attention_walk import SCALARS, attend
from .dropout import mask_of
from .edges import reading
from .head_products import batch_product_into, by_head, to_part, weight_by_head
from .launch import Columns, Tensors, plan
from .message_sums import NO_SUM, Layout, MessageSums, own_lines
from .segments import Split, Walk, scratch_for, split
from .slices import Tiling, tiling
from .tiles import allows_tf32, cdiv, options

GATHERED_BYTE = 6  # costs a GPU as much as this many multiply-adds

_Pair = tuple[Any, Any]  # of the wide part and the narrow part; None where there is none
_NEITHER: _Pair = (None, None)


class _Shape(NamedTuple):
    """All that a plan depends on."""

    score: int
    heads: int
    width: int
    value: bool  # whether there is one beside the key
    value_width: int
    features: int  # of a narrow table, else 0
    table: bool  # whether there is one of full width
    score_weight: bool
    wide_values: bool
    edge_in_value: bool
    strides: tuple[int, ...]  # of the query, the key and the value, and then of their gradients
    lines: int
    drop_loops: int
    dtype: torch.dtype
    scale: float
    slope: float
    dropout: float
    message_dropout: float


class _Walk(NamedTuple):
    launch: Walk
    scratch: int  # its width


class _Plan(NamedTuple):
    forward: _Walk
    by_target: _Walk
    by_line: _Walk
    by_projected_line: _Walk  # stops at the keys `W k`, so it reads no wide query
    sums: MessageSums
    stretch: int  # keeps the scratch, which has a line for each head, in proportion to the edges


@plan
def _plan(shape: _Shape) -> _Plan:
    heads, width, features, strides = shape.heads, shape.width, shape.features, shape.strides
    projected, additive = shape.score == PROJECTED, shape.score == ADDITIVE
    logits = additive and not shape.score_weight  # GAT's keys: one number for each head
    constants: dict[str, Any] = {
        **reading(shape.lines, shape.drop_loops),
        **{name: getattr(shape, name) for name in ("scale", "slope", "wide_values", "value_width")},
        "additive": additive,
        "projected": projected,
        "edge_in_value": shape.edge_in_value,
        "weight_mask": mask_of(shape.dropout, ATTENTION_STREAM),
        "message_mask": mask_of(shape.message_dropout, MESSAGE_STREAM),
    }

    def parts(name: str, sliced: int | Columns) -> dict[str, int | Columns]:
        return {name: sliced, f"wide_{name}": width, f"narrow_{name}": features}

    common: dict[str, int | Columns] = {
        "key": Columns(width, strides[1]),
        "value": Columns(shape.value_width, strides[2]),
        "edge_key": width,
        "features": features,
        "residual": width,
        "score_weight": width,
        **parts("query", Columns(width, strides[0])),
        **parts("grad", shape.value_width),
        "terms": 2 * heads,
    }

    def statistics(stride: int) -> dict[str, int | Columns]:
        names = enumerate(("peak", "inverse_sum", "mean"))
        return {name: Columns(heads, stride, at * heads % stride) for at, name in names}

    def tiled(tiles: Tiling) -> dict[str, Any]:
        return {**constants, **tiles._asdict(), "key_block": 1 if logits else tiles.block}

    # The widths of the three parts.
    keys = width * (shape.table or not projected), width * projected, features
    wide, narrow = width * shape.wide_values, features * shape.edge_in_value
    values = shape.value_width * (not wide), wide, narrow
    tiles = tiling(heads, shape.dtype, *[keys, values][logits:])

    def over_targets(backward: bool, slopes: int, sums: int) -> _Walk:
        scratch = SCALARS + (2 * slopes + sums) * (1 if logits and backward else tiles.block)
        matrices = common | statistics(3 * heads if backward else heads)
        matrices |= parts("out", shape.value_width) | parts("d_query", Columns(width, strides[3]))
        matrices |= {"shares": width, "grad_weights": heads, "scores": heads, "scratch": scratch}
        fixed = tiled(tiles) | {"backward": backward, "slopes": slopes, "sums": sums}
        names = matrices, ["seed"], ["last_table"], fixed
        return _Walk(Walk(attend, tiles.lines, 1, *names, heads, **options(tiles.warps)), scratch)

    slopes = 1 if logits else tiles.chunks(*keys) * (1 + shape.score_weight)
    forward = over_targets(False, 0, tiles.chunks(*values))
    by_target = over_targets(True, slopes, tiles.chunks(0, wide, narrow))

    sliced = [(width,), (shape.value_width,)][logits:]
    tiles = tiling(heads, shape.dtype, *sliced, apart=True)
    chunks = max(tiles.chunks(*widths) for widths in sliced)
    count, table = max(heads * chunks, cdiv(features, tiles.block)), features or width
    matrices = common | statistics(3 * heads)
    matrices |= {"d_key": Columns(width, strides[4]), "to_residual": width}
    matrices |= {"to_table": table, "own_table": table}
    matrices |= {
        "d_value": Columns(shape.value_width, strides[5]),
        "scratch": 3 * count * tiles.block,
    }
    sizes = ["listed", "first_self", "own_lines", "targets"]

    def over_lines(by_product: bool) -> _Walk:
        fixed = tiled(tiles) | {"parts": count, "chunks": chunks}
        fixed |= {"projected": projected and not by_product, "own_value": shape.value or by_product}
        stand_ins = {"d_key": width, "d_value": matrices["d_value" if shape.value else "d_key"]}
        names = matrices | stand_ins if by_product else matrices, ["seed"], sizes, fixed
        walk = Walk(attention_by_line, tiles.lines, 1, *names, count, **options(1))
        return _Walk(walk, 3 * count * tiles.block)

    layouts = [Layout(Columns(size, size), size) for size in (width, table)]
    sums = MessageSums(shape.lines, accumulator(shape.dtype), *layouts)
    stretch = cdiv(heads, 4) if projected else 1
    return _Plan(forward, by_target, over_lines(False), over_lines(True), sums, stretch)


class _Call(NamedTuple):
    plan: _Plan
    edges: Tensors  # the matrices that each kernel starts with
    query: Tensor  # by head
    parts: _Pair  # of the query
    key_weights: _Pair  # by head, in the dtype of the products
    value_weights: _Pair


def _start(inputs: Attention, into: Gradients) -> _Call:
    query, key, value, weight = inputs.query, inputs.key, inputs.value, inputs.weight
    heads, width, dtype, view = inputs.heads, query.shape[1], query.dtype, inputs.view
    projected, narrow = inputs.score == PROJECTED, inputs.edge_weight is not None
    table, features = (None, inputs.edge_key) if narrow else (inputs.edge_key, None)
    score_weight = None if projected else weight
    strided = query, key, value, *map(into.get, ("query", "key", "value"))
    shape = _Shape(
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
        _plan(shape), edges, query, _to_parts(query, (wide, narrow)), (wide, narrow), values
    )


def _to_parts(lines: Tensor, weights: _Pair) -> Any:
    return tuple(None if weight is None else to_part(lines, weight) for weight in weights)


def _like(parts: _Pair) -> Any:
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


def _over_targets(call: _Call, walk: _Walk, inputs: Attention, rest: Tensors) -> None:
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
    grads, by_heads = (grad, *_NEITHER), grad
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

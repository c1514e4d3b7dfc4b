"""Sparse attention: its plans, and the order of its launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import PER_EDGE, PER_ROW, Gradients
from ..core.precision import accumulator, cast, sum_into
from ..reference.dropout import ATTENTION_STREAM, MESSAGE_STREAM
from ..reference.segment_attention import ADDITIVE, PROJECTED, Attention
from .attention_gradients import attention_by_line, attention_by_target
from .attention_walk import attend
from .dropout import mask_of
from .edges import reading
from .launch import Columns, Tensors, plan
from .message_sums import NO_SUM, Layout, MessageSums, own_lines
from .segments import Split, Walk, scratch_for, split
from .tiles import block, cdiv, options, tile_lines, tile_size, warps

_UNSPLIT: Tensors = (None, None, None, None)  # no statistics by target, and no scratch


class _Plan(NamedTuple):
    forward: Walk
    statistics: Walk
    by_target: Walk
    by_line: Walk
    line_scratch: int  # its width
    sums: MessageSums


@plan
def _plan(
    score: int,
    heads: int,
    width: int,
    value_width: int,
    strides: tuple[int, ...],
    lines: int,
    drop_loops: int,
    dtype: torch.dtype,
    scale: float,
    slope: float,
    edge_in_value: bool,
    dropout: float,
    message_dropout: float,
) -> _Plan:
    """The strides are those of the query, the key and the value, and then of their gradients."""
    inputs: dict[str, int | Columns] = {
        "query": Columns(width, strides[0]),
        "key": Columns(width, strides[1]),
        "value": Columns(value_width, strides[2]),
        "edge_key": width,
        "residual": width,
        "score_weight": width,
        "wide_query": width,
        "grad": value_width,
    }
    constants: dict[str, Any] = {
        **reading(lines, drop_loops),
        "additive": score == ADDITIVE,
        "projected": score == PROJECTED,
        "heads": heads,
        "key_channels": width // heads,
        "value_channels": value_width // heads,
        "scale": scale,
        "slope": slope,
        "edge_in_value": edge_in_value,
        "weight_mask": mask_of(dropout, ATTENTION_STREAM),
        "message_mask": mask_of(message_dropout, MESSAGE_STREAM),
    }

    spans = width // heads, value_width // heads, width if score == PROJECTED else 1
    blocks = [block(span) for span in spans]
    head_block = block(heads, max(1, tile_size(dtype) // max(blocks)))
    # Without wide queries, several tensors fill the largest block.
    elements = head_block * max(2 * blocks[0], 2 * blocks[1], blocks[2])
    # Channels that are read one by one each take an address of their own.
    unaligned = any(span > 1 and span % 4 for span in spans)
    tile = tile_lines(elements * (1 + unaligned), dtype), cdiv(heads, head_block)
    names = "head_block", "key_block", "value_block", "wide_block"
    tiled = constants | dict(zip(names, (head_block, *blocks), strict=True))

    def walk(kernel: Any, backward: bool, scratch: int, **others: int | Columns) -> Walk:
        out, stride = (heads, 2 * heads) if backward else (value_width, heads)
        by_edge = {"scores": Columns(heads, stride), "d_alpha": Columns(heads, stride, heads)}
        by_target = {"peak": heads, "inverse_sum": heads, "out": out}
        matrices = {**inputs, "grad_weights": heads, **by_edge, **by_target}
        matrices |= {"scratch": scratch, **others}
        names: Any = matrices, ["seed"], ["last_table"], tiled
        return Walk(kernel, *tile, *names, **options(warps(elements, dtype)))

    summed = width + (heads * width if score == PROJECTED else width)
    sums = {"terms": 2 * heads, "d_query": Columns(width, strides[3]), "to_weight": width}
    keys, values = block(width, 128), block(value_width, 128)
    by_line = Walk(
        attention_by_line,
        tile_lines(2 * max(keys, values), dtype),
        max(cdiv(width, keys), cdiv(value_width, values)),
        {
            **inputs,
            "terms": 2 * heads,
            "d_key": Columns(width, strides[4]),
            **dict.fromkeys(("to_residual", "to_edge_key", "own_edge_key"), width),
            "d_value": Columns(value_width, strides[5]),
            "scratch": 3 * width + value_width,
        },
        ["seed"],
        ["listed", "first_self", "own_lines", "targets"],
        constants | {"key_block": keys, "value_block": values},
        **options(),
    )
    whole = Layout(Columns(width, width), width)
    return _Plan(
        walk(attend, False, 2 * heads + value_width),
        walk(attend, True, 3 * heads),
        walk(attention_by_target, True, summed, **sums),  # type: ignore[arg-type]
        by_line,
        3 * width + value_width,
        MessageSums(lines, accumulator(dtype), source=whole, table=whole),
    )


def _start(inputs: Attention, into: Gradients) -> tuple[_Plan, Tensors, Any, Any]:
    """The plan, and the matrices that each kernel starts with.

    For `PROJECTED` it forms the wide queries, and also returns the queries and `W` by head.
    """
    query, key, value, weight = inputs.query, inputs.key, inputs.value, inputs.weight
    edge_key, view, heads, score = inputs.edge_key, inputs.view, inputs.heads, inputs.score
    (targets, width), dtype, stride = query.shape, query.dtype, query.stride()[0]
    strided = query, key, value, *map(into.get, ("query", "key", "value"))
    found = _plan(
        score,
        heads,
        width,
        width if value is None else value.shape[1],
        tuple(0 if tensor is None else tensor.stride()[0] for tensor in strided),
        view.lines,
        view.drop_loops,
        dtype,
        inputs.scale,
        inputs.slope,
        inputs.edge_in_value and edge_key is not None,
        inputs.dropout,
        inputs.message_dropout,
    )
    if score != PROJECTED:
        return found, (query, key, value, edge_key, None, weight, None), None, None
    channels = width // heads
    queries = query.as_strided((heads, targets, channels), (channels, stride, 1))
    weights = cast(weight, dtype).view(heads, channels, width)
    wide = torch.bmm(queries, weights, out=query.new_empty(heads, targets, width))
    return found, (query, key, value, edge_key, inputs.residual, None, wide), queries, weights


def _over_targets(walk: Walk, inputs: Attention, division: Split, matrices: Tensors) -> None:
    view, edge_key = inputs.view, inputs.edge_key
    last_table = 0 if edge_key is None else edge_key.shape[0] - 1
    walk(view.num_targets, division, matrices, (inputs.seed,), (last_table,), inputs.graph, view)


def forward(
    inputs: Attention,
    out: Tensor,
    scores: Tensor | None,
    peak: Tensor | None,
    inverse_sum: Tensor | None,
) -> None:
    found, operands, _, _ = _start(inputs, {})
    division, scratch = split(inputs.view.num_edges, inputs.view.max_in_degree), None
    if division[1]:
        scratch = scratch_for(division[1], 2 * inputs.heads + out.shape[1], out)
    matrices = *operands, None, None, scores, None, peak, inverse_sum, out, scratch
    _over_targets(found.forward, inputs, division, matrices)


def backward(inputs: Attention, grad: Tensor, grad_weights: Tensor | None, into: Gradients) -> None:
    view, heads, d_query, d_weight = (
        inputs.view,
        inputs.heads,
        into.get("query"),
        into.get("weight"),
    )
    found, operands, queries, weights = _start(inputs, into)
    operands, wide = (*operands, grad), operands[-1]
    edges, (targets, width) = view.num_edges + view.num_self, inputs.query.shape

    terms = grad.new_empty(edges, 2 * heads, dtype=accumulator(grad.dtype))
    recomputed = torch.empty_like(terms)  # each edge's scores, then its d_alpha
    to_weight: Tensor | None
    if wide is not None:
        to_weight = torch.empty_like(wide)  # the wide queries' gradient
    else:
        to_weight = None if d_weight is None else terms.new_empty(targets, width)  # shares
    walked, statistics = (*operands, grad_weights, recomputed, recomputed), _UNSPLIT
    division = _, pieces = split(view.num_edges, view.max_in_degree)
    if pieces:
        by_target = [terms.new_empty(targets, heads) for _ in range(3)]
        scratch = terms.new_empty(pieces, 3 * heads)
        _over_targets(found.statistics, inputs, division, (*walked, *by_target, scratch))
        statistics = *by_target, terms.new_empty(pieces, width * (2 if wide is None else 1 + heads))
    sums = terms, d_query, to_weight
    _over_targets(found.by_target, inputs, division, walked + statistics + sums)

    if wide is not None and to_weight is not None:
        _through_projection(queries, weights, to_weight, d_query, d_weight)
    elif d_weight is not None and to_weight is not None:
        sum_into(d_weight.view(width), to_weight)
    del walked, recomputed, sums, to_weight
    _over_lines(found, inputs, (*operands, terms), terms, into)


def _through_projection(
    queries: Tensor,
    weights: Tensor,
    d_wide: Tensor,
    d_query: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    """`d_q^h += W_h d_wide^h`, and `d_W_h = sum of q^h (d_wide^h)^T`."""
    if d_query is not None:
        by_head = d_query.as_strided(queries.shape, (queries.shape[2], d_query.stride()[0], 1))
        torch.baddbmm(by_head, d_wide, weights.mT, out=by_head)
    if d_weight is not None and d_weight.dtype is queries.dtype:
        torch.bmm(queries.mT, d_wide, out=d_weight.view_as(weights))
    elif d_weight is not None:
        narrow = torch.bmm(queries.mT, d_wide, out=torch.empty_like(weights))
        d_weight.view_as(weights).copy_(narrow)


def _over_lines(
    found: _Plan, inputs: Attention, operands: Tensors, terms: Tensor, into: Gradients
) -> None:
    graph, view, (lines, width) = inputs.graph, inputs.view, inputs.key.shape
    d_key, d_value, d_residual, d_table = map(into.get, ("key", "value", "residual", "edge_key"))
    if d_key is None and d_value is None and d_residual is None and d_table is None:
        return
    if view.lines == PER_ROW:
        listed, first_self, longest = view.num_rows, view.num_rows, view.max_out_degree
    elif view.lines == PER_EDGE:
        listed, first_self, longest = view.num_edges, view.num_edges, 1
    else:
        listed, first_self, longest = view.num_sources, view.self_offset, view.max_out_degree
    own, shared = (0, False) if d_table is None else own_lines(view, d_table)
    to_residual = None if d_residual is None else terms.new_empty(lines, width)
    to_table = terms.new_empty(lines, width) if shared else None
    division = _, pieces = split(view.num_edges, longest)
    scratch = terms.new_empty(pieces, found.line_scratch) if pieces else None
    sums = d_key, to_residual, to_table, d_table if own else None, d_value, scratch
    sizes = listed, first_self, own, view.num_targets
    found.by_line(lines, division, operands + sums, (inputs.seed,), sizes, graph, view)
    if shared or d_residual is not None:
        by_source = NO_SUM if d_residual is None else (to_residual, d_residual, None)
        found.sums(graph, view, by_source, (to_table, d_table, None) if shared else NO_SUM, NO_SUM)

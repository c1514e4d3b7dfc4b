"""Sparse attention: the order of its launches."""

import torch
from torch import Tensor

from ..layout import PER_EDGE, PER_ROW, Arrays, unpack
from ..signatures import ADDITIVE, PROJECTED, Attention, Gradients
from .attention_gradients import (
    LineSums,
    Outgoing,
    PerEdge,
    TargetSums,
    attention_by_line,
    attention_by_target,
)
from .attention_walk import Walk, Walked, by_head
from .segment_sum import sum_by_source, sum_into_table
from .segments import split
from .tiles import block, cdiv, matrix, options, tile_lines


def segment_attention_forward(inputs: Attention) -> tuple[Tensor, ...]:
    view = inputs.view
    walk = Walk(inputs, unpack(inputs.graph, view))
    out = walk.value.new_empty(view.num_targets, walk.value_width)
    if not inputs.return_weights:
        walk.run(Walked(None, None, out, None, None, None, None))
        return (out,)
    scores = walk.new(view.num_edges + view.num_self)
    peak, inverse_sum = walk.new(view.num_targets), walk.new(view.num_targets)
    walk.run(Walked(None, None, out, scores, None, peak, inverse_sum))
    return out, scores, peak, inverse_sum


def segment_attention_backward(
    inputs: Attention, grads: tuple[Tensor, ...], needs: set[str]
) -> Gradients:
    view = inputs.view
    arrays = unpack(inputs.graph, view)
    walk = Walk(inputs, arrays)
    edges, targets = view.num_edges + view.num_self, view.num_targets
    # sum(alpha * d_alpha) is recomputed: from the rounded output it is useless in half precision.
    walked = Walked(
        grad=grads[0],
        grad_weights=grads[1] if inputs.return_weights else None,
        out=walk.new(targets),
        scores=walk.new(edges),
        d_alpha=walk.new(edges),
        peak=walk.new(targets),
        inverse_sum=walk.new(targets),
    )
    walk.run(walked)
    per_edge = PerEdge(matrix(walk.new(edges)), matrix(walk.new(edges)))
    found = _by_target(inputs, walk, walked, per_edge, needs)
    del walked
    if needs - {"query", "weight"}:
        found |= _by_line(inputs, arrays, walk, grads[0], per_edge, needs)
    return found


def _by_target(
    inputs: Attention, walk: Walk, walked: Walked, per_edge: PerEdge, needs: set[str]
) -> Gradients:
    query, heads = inputs.query, inputs.heads
    targets, width = query.shape
    d_query = query.new_empty(targets, width)
    d_wide = query.new_empty(targets, heads * width) if inputs.score == PROJECTED else None
    shares = walk.new(targets, width) if inputs.score == ADDITIVE else None
    sums = TargetSums(*map(walk.split.sums, (d_query, d_wide, shares)))
    walked = walked._replace(grad=None, grad_weights=None)
    walk.launch(attention_by_target, walked.matrices(), per_edge, sums)

    found = {"query": d_query}
    if d_wide is not None and "query" in needs:
        by_head(d_query, heads).baddbmm_(by_head(d_wide, heads), walk.weight.mT)
    if d_wide is not None and "weight" in needs:
        found["weight"] = torch.bmm(by_head(query, heads).mT, by_head(d_wide, heads)).flatten(0, 1)
    if shares is not None and "weight" in needs:
        found["weight"] = shares.sum(0).view(heads, -1)
    return found


def _by_line(
    inputs: Attention, arrays: Arrays, walk: Walk, grad: Tensor, per_edge: PerEdge, needs: set[str]
) -> Gradients:
    view, key = inputs.view, inputs.key
    (lines, width), per_row = key.shape, view.lines == PER_ROW
    if view.lines == PER_EDGE:
        graph = Outgoing(None, None, arrays.target, None)
        listed, first_self, longest = view.num_edges, view.num_edges, 1
    else:
        ptr = arrays.row_ptr if per_row else arrays.source_ptr
        graph = Outgoing(ptr, arrays.slot_by_source, arrays.target_by_source, arrays.edge_of_slot)
        listed, longest = ptr.size(0) - 1, view.max_out_degree
        first_self = view.num_rows if per_row else view.self_offset
    plan = split(lines, view.num_edges, longest)

    found = {}
    for name, like in (("key", key), ("value", inputs.value)):
        if like is not None and name in needs:
            found[name] = like.new_empty(like.shape)
    d_residual = walk.new(lines, width) if "residual" in needs else None
    d_table = None
    if "edge_key" in needs:
        d_table = walk.new(lines if per_row else view.num_edges + view.num_self, width)
    sums = LineSums(
        key=plan.sums(found.get("key")),
        value=plan.sums(found.get("value")),
        residual=plan.sums(d_residual),
        edge_key=plan.sums(d_table) if per_row else None,
        edge_key_by_edge=None if per_row else matrix(d_table),
    )
    keys, values = block(width, 128), block(walk.value_width, 128)
    tile = tile_lines(2 * max(keys, values), key.dtype)
    column_tiles = max(cdiv(width, keys), cdiv(walk.value_width, values))
    tensors = graph, matrix(grad), per_edge, sums, arrays.type_of_row if per_row else None
    sizes = view.num_edges, view.num_self, first_self, walk.sizes.last_table, lines, listed
    for tail, programs in plan.launches(tile):
        attention_by_line[programs, column_tiles](
            walk.operands, *tensors, *sizes, plan.piece, tile, keys, values, tail, **options()
        )

    if d_residual is not None and inputs.residual is not None:
        found["residual"] = sum_by_source(d_residual, arrays, view, inputs.residual)
    if d_table is not None and inputs.edge_key is not None:
        found["edge_key"] = sum_into_table(d_table, arrays, view, inputs.edge_key.size(0))
    return found

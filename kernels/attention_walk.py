"""Attention's one walk over each target's edges: the forward pass, and half of backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from .attention_terms import keys_of, load_parts, score_of, store_parts, values_of
from .dropout import drop
from .edges import first_edge, stored_edge
from .online import base_of, inverse_of, raise_peak
from .segments import own_span
from .slices import Tile, added, column_of, inner, load_slice, scaled, store_slice, tile_of
from .tiles import load, program_lines, store, zeros

SCALARS = 4  # columns of the scratch, before the chunks
_SCALARS = tl.constexpr(SCALARS)


class _Sums(NamedTuple):
    """Over some edges, each with the weight `exp(score - peak)`."""

    peak: tl.tensor
    total: tl.tensor  # of the weights
    terms: (
        tl.tuple
    )  # of the values. In backward: of the score's slopes, then any wide or narrow values
    # Backward alone:
    inverse: tl.tensor  # of `total`
    d_alpha: tl.tensor
    spread: tl.tuple  # of `(d_alpha - its mean) * (slopes - their mean)`


@triton.jit
def _join(op: tl.tuple, sums: _Sums, other: _Sums) -> _Sums:
    """Adds an edge or a piece. `other` has means in place of sums, and an edge has no spread.

    The spread is updated as Welford updates a covariance, so a large mean cancels nothing.
    """
    peak, factor, weight = raise_peak(sums.peak, other.peak)
    weight *= other.total
    before = sums.total * factor
    terms = added(scaled(sums.terms, factor), scaled(other.terms, weight))
    inverse, d_alpha, spread = sums.inverse, sums.d_alpha, sums.spread
    if op.backward:
        inverse = inverse_of(before + weight)
        gap = (other.d_alpha - d_alpha * sums.inverse) * (weight * before * inverse)
        gaps = added(other.terms[: op.slopes], scaled(sums.terms[: op.slopes], -sums.inverse))
        spread = added(scaled(spread, factor), scaled(gaps, gap))
        if len(other.spread) > 0:
            spread = added(spread, scaled(other.spread, weight))
        d_alpha = d_alpha * factor + other.d_alpha * weight
    return _Sums(peak, before + weight, terms, inverse, d_alpha, spread)


@triton.jit
def _save(op: tl.tuple, line: tl.tensor, tile: Tile, live: tl.tensor, means: _Sums) -> None:
    store(op.scratch, line, 0, live, means.peak)
    store(op.scratch, line, 1, live, means.total)
    store(op.scratch, line, 2, live, means.d_alpha)
    chunks = means.terms + means.spread
    for chunk in tl.static_range(len(chunks)):
        column = _SCALARS + column_of(tile, chunk)
        store(op.scratch, line, column, live, chunks[chunk])


@triton.jit
def _restore(op: tl.tuple, line: tl.tensor, tile: Tile, live: tl.tensor, like: _Sums) -> _Sums:
    chunks: tl.tuple = ()
    for chunk in tl.static_range(len(like.terms) + len(like.spread)):
        chunks += (load(op.scratch, line, _SCALARS + column_of(tile, chunk), live),)
    peak = tl.where(live, load(op.scratch, line, 0, live), float("-inf"))
    total, d_alpha = load(op.scratch, line, 1, live), load(op.scratch, line, 2, live)
    count: tl.constexpr = len(like.terms)
    return _Sums(peak, total, chunks[:count], total, d_alpha, chunks[count:])


@triton.jit
def attend(op: tl.tuple) -> None:
    """`out = sum of dropout(alpha) value`, where `alpha = softmax(score)` over a target's edges.

    In backward, `d_alpha = dropout(<grad, value>)` and `d_score = alpha (d_alpha - mean)`, the
    mean being `sum of alpha d_alpha`. So `d_query = sum of d_score dscore/dquery` is a covariance
    under `alpha`, which one walk finds. It leaves each edge's score and `d_alpha` in `op.terms`,
    and each target's peak, `1 / sum` and mean, from which `attention_by_line` has `d_score`.
    """
    worker = program_lines(op.lines)[:, None]
    span, head = (
        own_span(op, op.graph.target_ptr, worker // op.heads),
        (worker % op.heads).to(tl.int32),
    )
    target, keys, values = (
        span.segment,
        tile_of(op, head, op.key_block),
        tile_of(op, head, op.block),
    )
    query = load_parts(op, (op.query, op.wide_query, op.narrow_query), target, keys, span.live)
    grad = load_parts(op, (op.grad, op.wide_grad, op.narrow_grad), target, values, span.live)
    weight = load_slice(op, op.score_weight, 0, keys, span.live)

    zero = zeros((op.lines, 1), op.key)
    nothing: tl.tuple = ()
    summed = keys if op.backward else values
    for _ in tl.static_range(op.slopes + op.sums):
        nothing += (zeros((op.lines, summed.channel.shape[1]), op.key),)
    sums = _Sums(zero - float("inf"), zero, nothing, zero, zero, nothing[: op.slopes])

    own = span.live & (target < (0 if op.tail else op.graph.num_self))
    node, start = target.to(tl.int32), span.start.to(tl.int32)
    count, following = span.length + own.to(tl.int32), start + 1 - own.to(tl.int32)
    edge = first_edge(op, node, own, stored_edge(op, start, span.length > 0))
    for step in range(tl.max(count)):
        # The next ids are on their way while this edge's lines are.
        upcoming = stored_edge(op, following + step, step + 1 < count)
        exists = step < count
        live = exists
        if op.drop_loops:
            live &= (edge.source != node) | (edge.slot >= op.graph.num_edges)
        score, slopes = score_of(op, query, weight, keys_of(op, edge, keys, live))
        score, value = tl.where(live, score, float("-inf")), values_of(op, edge, values, live)
        if op.weight_mask is not None:
            value = scaled(value, drop(zero + 1, op.seed, op.weight_mask, edge.id, head))
        d_alpha = zero
        if op.backward:
            d_alpha = inner(grad, value)
            if op.grad_weights is not None:
                d_alpha += load(op.grad_weights, edge.id, head, live)
            d_alpha = tl.where(live, d_alpha, 0.0)
            value = slopes + value[len(value) - op.sums :]
            place = edge.id if op.per_edge else edge.slot
            store(op.terms, place, head, exists, score)
            store(op.terms, place, op.heads + head, exists, d_alpha)
        store(op.scores, edge.id, head, exists, score)
        sums, edge = _join(op, sums, _Sums(score, zero + 1, value, zero, d_alpha, ())), upcoming

    if op.scratch is not None and not op.tail:
        for step in range(tl.max(span.pieces)):
            line = (span.first_piece + step) * op.heads + head
            sums = _join(op, sums, _restore(op, line, summed, step < span.pieces, sums))
    inverse = inverse_of(sums.total)
    terms, spread = scaled(sums.terms, inverse), scaled(sums.spread, inverse)
    if op.tail:
        means = _Sums(sums.peak, sums.total, terms, inverse, sums.d_alpha * inverse, spread)
        _save(op, worker, summed, span.live, means)
    else:
        store(op.peak, target, head, span.live, base_of(sums.peak))
        store(op.inverse_sum, target, head, span.live, inverse)
        store(op.mean, target, head, span.live, sums.d_alpha * inverse)
        store_parts(
            op, (op.out, op.wide_out, op.narrow_out), target, values, span.live, terms[op.slopes :]
        )
        if op.backward:
            d_query = scaled(spread, op.scale)
            if op.score_weight is not None:
                d_query = ()
                for chunk in tl.static_range(len(weight)):
                    d_query += (spread[chunk] * weight[chunk],)
                store_slice(op, op.shares, target, keys, span.live, spread[len(weight) :])
            store_parts(
                op,
                (op.d_query, op.wide_d_query, op.narrow_d_query),
                target,
                keys,
                span.live,
                d_query,
            )

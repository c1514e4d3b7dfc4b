"""Attention's walk over each target's edges: the forward pass, and the first step of backward.

Tiles are `[targets, heads, channels]`. `PROJECTED` forms no key: `<q^h, (W k)^h>` is
`<W_h^T q^h, k>`, so each head gets a *wide* query that meets the whole of `k`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Arrays
from ..signatures import (
    ADDITIVE,
    ATTENTION_STREAM,
    MESSAGE_STREAM,
    PROJECTED,
    Attention,
    accumulator,
)
from .dropout import drop, mask_of
from .edges import SIZES, Edge, Incoming, Sizes, count_incoming, incoming, incoming_edge, sizes_of
from .online import base_of, inverse_of, raise_peak
from .segments import Split, find_span, split
from .tiles import (
    END,
    block,
    cdiv,
    constant,
    load,
    matrix,
    options,
    program_lines,
    store,
    tile_lines,
    tile_size,
    warps,
    zeros,
)


class Operands(NamedTuple):
    """`Attention` as the kernels take it. What does not apply is None."""

    query: Any
    wide_query: Any  # [targets, H D], for PROJECTED
    score_weight: Any  # [1, H C], for ADDITIVE
    key: Any
    value: Any
    edge_key: Any
    residual: Any
    weight_mask: Any
    message_mask: Any
    heads: tl.constexpr
    key_channels: tl.constexpr
    value_channels: tl.constexpr
    scale: tl.constexpr
    edge_in_value: tl.constexpr


class Blocks(NamedTuple):
    """A tile's extents."""

    lines: tl.constexpr
    heads: tl.constexpr
    key: tl.constexpr
    value: tl.constexpr
    wide: tl.constexpr


class Columns(NamedTuple):
    """Where a tile's channels lie in a line, and which of them exist."""

    at: tl.tensor
    mask: tl.tensor


class Walked(NamedTuple):
    """What the walk reads in backward, and what it writes. Each may be None."""

    grad: Any
    grad_weights: Any
    out: Any  # with grad, sum(alpha * d_alpha)
    scores: Any  # [edges, H]
    d_alpha: Any
    peak: Any  # [targets, H]
    inverse_sum: Any
    end: tl.constexpr = END

    def matrices(self) -> "Walked":
        return Walked(*map(matrix, self[:-1]))


class Partial(NamedTuple):
    peak: Any
    total: Any
    out: Any


def by_head(lines: Tensor, heads: int) -> Tensor:
    """`[N, H C]` seen as `[H, N, C]`."""
    return lines.unflatten(1, (heads, lines.size(1) // heads)).transpose(0, 1)


def head_weights(inputs: Attention) -> Tensor:
    """`[H, C, D]`, in the queries' dtype."""
    assert inputs.weight is not None
    return inputs.weight.to(inputs.query.dtype).unflatten(0, (inputs.heads, -1))


class Walk:
    """One call's operands and launch settings, for the kernels that go by target."""

    def __init__(self, inputs: Attention, arrays: Arrays) -> None:
        query, view, heads = inputs.query, inputs.view, inputs.heads
        value = inputs.key if inputs.value is None else inputs.value
        width, wide_query, score_weight = query.size(1), None, None
        if inputs.score == PROJECTED:
            self.weight = head_weights(inputs)
            wide_query = query.new_empty(query.size(0), heads * width)
            torch.bmm(by_head(query, heads), self.weight, out=by_head(wide_query, heads))
        elif inputs.score == ADDITIVE:
            assert inputs.weight is not None
            score_weight = inputs.weight.flatten()
        self.query, self.value = query, value
        self.heads, self.value_width = heads, value.size(1)
        self.operands = Operands(
            query=matrix(query),
            wide_query=matrix(wide_query),
            score_weight=matrix(score_weight),
            key=matrix(inputs.key),
            value=matrix(inputs.value),
            edge_key=matrix(inputs.edge_key),
            residual=matrix(inputs.residual),
            weight_mask=mask_of(inputs.seed, inputs.dropout, ATTENTION_STREAM),
            message_mask=mask_of(inputs.seed, inputs.message_dropout, MESSAGE_STREAM),
            heads=constant(heads),
            key_channels=constant(width // heads),
            value_channels=constant(self.value_width // heads),
            scale=constant(float(inputs.scale)),
            edge_in_value=constant(inputs.edge_in_value and inputs.edge_key is not None),
        )
        self.graph = incoming(arrays, view)
        self.sizes = sizes_of(view, 0 if inputs.edge_key is None else inputs.edge_key.size(0))
        self.split: Split = split(view.num_targets, view.num_edges, view.max_in_degree)

        spans = width // heads, self.value_width // heads, 1 if wide_query is None else width
        blocks = [block(span) for span in spans]
        tile_heads = block(heads, max(1, tile_size(query.dtype) // max(blocks)))
        # Without wide queries, several tensors fill the largest block.
        elements = tile_heads * max(2 * blocks[0], 2 * blocks[1], blocks[2])
        # Channels that are read one by one each take an address of their own.
        unaligned = any(span > 1 and span % 4 for span in spans)
        self.lines = tile_lines(elements * (1 + unaligned), query.dtype)
        self.blocks = Blocks(*map(constant, (self.lines, tile_heads, *blocks)))
        self.head_tiles, self.warps = cdiv(heads, tile_heads), warps(elements, query.dtype)

    def new(self, lines: int, width: int | None = None) -> Tensor:
        """In the accumulator's dtype; by default with a column for each head."""
        shape = lines, self.heads if width is None else width
        return self.query.new_empty(shape, dtype=accumulator(self.query.dtype))

    def launch(self, kernel: Any, *arguments: Any) -> None:
        common = self.operands, self.graph, self.blocks
        sizes = *self.sizes, self.split.segments, self.split.piece
        for tail, programs in self.split.launches(self.lines):
            kernel[programs, self.head_tiles](
                *common, *arguments, *sizes, tail, **options(self.warps)
            )

    def run(self, walked: Walked) -> None:
        widths = self.heads, self.heads, walked.out.size(1)
        partial = Partial(*(matrix(self.split.scratch(self.query, width)) for width in widths))
        self.launch(_attend, walked.matrices(), partial)


@triton.jit
def head_columns(
    head: tl.tensor, HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> Columns:
    channel = tl.arange(0, BLOCK)[None, None, :]
    return Columns(head * CHANNELS + channel, (head < HEADS) & (channel < CHANNELS))


@triton.jit
def message(op: Operands, edge: Edge, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The edge's line of `key`, after dropout and with its residual."""
    key = load(op.key, edge.line, column, edge.live & mask)
    if op.residual is not None:
        key = drop(key, op.message_mask, edge.id, column)
        key += load(op.residual, edge.source, column, edge.live & mask)
    return key


@triton.jit
def head_key(op: Operands, edge: Edge, columns: Columns) -> tl.tensor:
    """What meets a head's own slice of the query. For `PROJECTED` that is the edge's part alone."""
    if op.wide_query is not None:
        key = load(op.edge_key, edge.table, columns.at, edge.live & columns.mask)
    else:
        key = message(op, edge, columns.at, columns.mask)
        if op.edge_key is not None:
            key += load(op.edge_key, edge.table, columns.at, edge.live & columns.mask)
    return key


@triton.jit
def leaky(through: tl.tensor, sign: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    return tl.where(sign > 0, through, through * SLOPE)


@triton.jit
def _value(op: Operands, edge: Edge, columns: Columns) -> tl.tensor:
    if op.value is None:
        value = message(op, edge, columns.at, columns.mask)
    else:
        value = load(op.value, edge.line, columns.at, edge.live & columns.mask)
    if op.edge_in_value:
        value += load(op.edge_key, edge.table, columns.at, edge.live & columns.mask)
    return value


@triton.jit(do_not_specialize=[*SIZES, "targets", "piece"])
def _attend(
    op: Operands,
    graph: Incoming,
    blocks: Blocks,
    io: Walked,
    partial: Partial,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_self: tl.tensor,
    self_offset: tl.tensor,
    last_table: tl.tensor,
    targets: tl.tensor,
    piece: tl.tensor,
    TAIL: tl.constexpr,
) -> None:
    """`out = sum(softmax(score) * dropout(value))`; with `grad`, `d_alpha` stands for the value."""
    sizes = Sizes(num_edges, num_rows, num_self, self_offset, last_table)
    item = program_lines(blocks.lines)[:, None, None]
    span = find_span(graph.ptr, item, targets, targets, 0, piece, TAIL)
    head = tl.program_id(1) * blocks.heads + tl.arange(0, blocks.heads)[None, :, None]
    keys = head_columns(head, op.heads, op.key_channels, blocks.key)
    values = head_columns(head, op.heads, op.value_channels, blocks.value)
    query = load(op.query, span.segment, keys.at, span.live & keys.mask)
    if op.wide_query is not None:
        wide = head_columns(head, op.heads, op.key.width, blocks.wide)
        wide_query = load(op.wide_query, span.segment, wide.at, span.live & wide.mask)
    if op.score_weight is not None:
        score_weight = load(op.score_weight, 0, keys.at, keys.mask)
    if io.grad is None:
        outs = values
    else:
        grad = load(io.grad, span.segment, values.at, span.live & values.mask)
        outs = Columns(head, head < op.heads)

    total = zeros((blocks.lines, blocks.heads, 1), op.query)
    peak = total - float("inf")
    out = zeros((blocks.lines, blocks.heads, outs.at.shape[2]), op.query)
    count = count_incoming(span, sizes, TAIL)
    for step in range(tl.max(count)):
        edge = incoming_edge(graph, sizes, span, count, step)
        if op.score_weight is not None:
            joined = query + head_key(op, edge, keys)
            score = tl.sum(score_weight * leaky(joined, joined, op.scale), 2, keep_dims=True)
        elif op.wide_query is not None:
            key = message(op, edge, tl.arange(0, blocks.wide)[None, None, :], True)
            score = tl.sum(wide_query * key, 2, keep_dims=True)
            if op.edge_key is not None:
                score += tl.sum(query * head_key(op, edge, keys), 2, keep_dims=True)
            score *= op.scale
        else:
            score = tl.sum(query * head_key(op, edge, keys), 2, keep_dims=True) * op.scale
        score = tl.where(edge.live, score, float("-inf"))
        if io.scores is not None:
            store(io.scores, edge.id, head, edge.exists, score)

        value = _value(op, edge, values)
        if io.grad is not None:
            value = tl.where(edge.live, tl.sum(grad * value, 2, keep_dims=True), 0.0)
        value = drop(value, op.weight_mask, edge.id, head)
        if io.grad_weights is not None:
            value += load(io.grad_weights, edge.id, head, edge.live)
        if io.d_alpha is not None:
            store(io.d_alpha, edge.id, head, edge.exists, value)
        peak, factor, weight = raise_peak(peak, score)
        total = total * factor + weight
        out = out * factor + weight * value

    if TAIL:
        store(partial.peak, item, head, span.live, peak)
        store(partial.total, item, head, span.live, total)
        store(partial.out, item, outs.at, span.live & outs.mask, out)
    else:
        for step in range(tl.max(span.pieces)):
            at, live = span.first_piece + step, step < span.pieces
            other = tl.where(live, load(partial.peak, at, head, live), float("-inf"))
            peak, factor, weight = raise_peak(peak, other)
            total = total * factor + weight * load(partial.total, at, head, live)
            out = out * factor + weight * load(partial.out, at, outs.at, live & outs.mask)
        inverse = inverse_of(total)
        store(io.out, item, outs.at, span.live & outs.mask, out * inverse)
        if io.peak is not None:
            store(io.peak, item, head, span.live, base_of(peak))
            store(io.inverse_sum, item, head, span.live, inverse)

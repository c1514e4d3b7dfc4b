"""PyG's `RGCNConv`: a product by type for each row, a weighted sum by target, and the root."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import MAX_TYPES, Gradients
from ..core.precision import accumulator, cast, product_into, sum_into
from ..reference.aggregate import WeightedSum
from ..reference.rgcn import Rgcn
from . import aggregate, typed_product
from .launch import Launch
from .prepare import claim
from .tiles import cdiv, lookup, program_lines, store

_EDGES = tl.constexpr(256)  # in a program: no two threads may hold the same one
_MAX_TYPES = tl.constexpr(MAX_TYPES)
_ROWS = None, None  # the graph lists them by type


@triton.jit
def _count_pairs(op: tl.tuple) -> None:
    """`count[p] = the number of edges` whose (target, type) has the place `p` in a hash set.

    `op.table` holds the set, the counts, and each edge's place. Only the places depend on timing.
    """
    graph, edge = op.graph, program_lines(_EDGES)
    live = edge < graph.num_edges
    pair = lookup(graph.target, edge, live) * _MAX_TYPES + lookup(graph.edge_type, edge, live)
    place, _ = claim(op.table, op.size, tl.where(live, pair + 1, 0))
    tl.atomic_add(op.table + op.size + place, 1, live, sem="relaxed")
    tl.store(op.table + 2 * op.size + edge, place, live)


@triton.jit
def _mean_shares(op: tl.tuple) -> None:
    """`share[e] = 1 / count[place(e)]`."""
    edge = program_lines(_EDGES)
    live = edge < op.graph.num_edges
    count = tl.load(op.table + op.size + lookup(op.table, 2 * op.size + edge, live), live, 1)
    store(op.shares, edge, 0, live, 1 / count.to(op.shares.data.dtype.element_ty))


_COUNT_PAIRS = Launch(_count_pairs, {}, ["table"], ["size"])
_MEAN_SHARES = Launch(_mean_shares, {"shares": 1}, ["table"], ["size"])


def _sum_of(messages: Tensor, inputs: Rgcn) -> WeightedSum:
    graph, view, shares = inputs.graph, inputs.view, None
    if inputs.mean:
        edges, size = view.num_edges, 2
        while size < 2 * edges:
            size *= 2
        table = graph.new_zeros(2 * size + edges, dtype=torch.int64)
        shares = messages.new_empty(edges, 1, dtype=accumulator(messages.dtype))
        _COUNT_PAIRS(cdiv(edges, _EDGES.value), 1, (), (table,), (size,), graph, view)
        _MEAN_SHARES(cdiv(edges, _EDGES.value), 1, (shares,), (table,), (size,), graph, view)
    return WeightedSum(messages, shares, graph, view)


def forward(inputs: Rgcn, out: Tensor) -> None:
    messages = out.new_empty(inputs.view.num_rows, out.shape[1])
    typed_product.forward(inputs.product(), _ROWS, messages)
    aggregate.forward(_sum_of(messages, inputs), out, None)
    if inputs.root is not None:
        product_into(out, cast(inputs.x, inputs.dtype), cast(inputs.root, inputs.dtype), True)
    if inputs.bias is not None:
        out.add_(inputs.bias)


def backward(inputs: Rgcn, grad: Tensor, into: Gradients) -> None:
    d_x, d_root, d_bias = into.get("x"), into.get("root"), into.get("bias")
    if d_x is not None or into.get("weight") is not None:
        d_messages = grad.new_empty(inputs.view.num_rows, grad.shape[1])
        aggregate.backward(_sum_of(d_messages, inputs), None, grad, {"values": d_messages})
        typed_product.backward(inputs.product(), _ROWS, d_messages, into, False)
    if inputs.root is not None:
        narrow = cast(grad, inputs.dtype)
        if d_x is not None:
            product_into(d_x, narrow, cast(inputs.root, inputs.dtype).T, True)
        if d_root is not None:
            product_into(d_root, cast(inputs.x, inputs.dtype).T, narrow)
    if d_bias is not None:
        sum_into(d_bias, grad)

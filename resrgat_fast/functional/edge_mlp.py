"""The residual edge MLP: ResRGAT's message function."""

from typing import Any

import torch
from torch import Tensor

from ..backends import backend_of
from ..core.arguments import check_features
from ..core.layout import PER_EDGE, PER_ROW, View
from ..core.precision import cast, linear, state_dtype, without_autocast, working_dtype
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..ops import edge_mlp as op
from ..ops.edgewise_mlp import edgewise_mlp
from ..ops.fold import fold
from ..reference.edge_mlp import EdgeMlp
from ..reference.edgewise_mlp import EdgewiseMlp
from ..reference.fold import Fold, Folded, unit_vectors
from ..reference.segment_sum import ROWS_TO_EDGES
from .segment_sum import segment_sum

Weights = tuple[Any, ...]


def edge_mlp(
    x: Tensor,
    edge_index: Edges,
    edge_vectors: Tensor,
    weight_a: Tensor,
    bias_a: Tensor,
    weight_b: Tensor,
    bias_b: Tensor,
    *,
    edge_type: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
) -> Tensor:
    """`m_e = x_u + W_B celu(W_A layer_norm([x_u; a_e]) + b_A) + b_B` for each edge `u -> v`.

    Deterministic. Edges that share a source and a type are computed once.

    Args:
        x: `[N, D]`.
        edge_index: `[2, E]`, or a `Graph`.
        edge_vectors: `[R, A]` if the edges have types, else `[E, A]`.
        weight_a, bias_a, weight_b, bias_b: `[D, D + A]`, `[D]`, `[D, D]`, `[D]`.
        norm_weight, norm_bias: `[D + A]` each. Without them there is no norm.

    Returns:
        `[E, D]`, in the caller's edge order.
    """
    check_features("x", x, ("N", "D"))
    check_features("edge_vectors", edge_vectors, ("R or E", "A"), x)
    (nodes, width), edge_dim = x.shape, edge_vectors.size(1)
    if not width or not edge_dim:
        raise ValueError(f"x and edge_vectors need columns, got {width} and {edge_dim}")
    check_features("weight_a", weight_a, (width, width + edge_dim), x)
    check_features("bias_a", bias_a, (width,), x)
    check_features("weight_b", weight_b, (width, width), x)
    check_features("bias_b", bias_b, (width,), x)
    if norm_weight is not None or norm_bias is not None:
        check_features("norm_weight", norm_weight, (width + edge_dim,), x)
        check_features("norm_bias", norm_bias, (width + edge_dim,), x)

    edges = edge_index.graph if isinstance(edge_index, HoldsGraph) else edge_index
    typed = bool(edges.view.typed) if isinstance(edges, Graph) else edge_type is not None
    targets = edges.num_targets if isinstance(edges, Graph) else nodes
    relations = edge_vectors.size(0) if typed else None
    graph = as_graph(edges, edge_type, (nodes, targets), x.device, relations)
    if not typed:
        check_features("edge_vectors", edge_vectors, (graph.num_edges, edge_dim))

    backend = backend_of(x)
    dtype = working_dtype(x, backend)
    states = cast(x, state_dtype(x.dtype, dtype))
    first, second = (weight_a, bias_a, norm_weight, norm_bias), (weight_b, bias_b)
    if typed:
        view = graph.view.reading(PER_ROW)
        out = messages_by_row(states, first, second, edge_vectors, None, graph, view, dtype)
    else:
        view, vectors = graph.view.reading(PER_EDGE), (None, edge_vectors, None)
        out = messages_by_edge(states, first, second, vectors, graph, view, dtype)[0]
    return cast(out, x.dtype)


# Both take `first` as `Fold` does, and `second` as (`W_B`, `b_B`). They give a line for each edge.


def _folded(x: Tensor, inputs: Fold, projects: bool) -> tuple[Folded, Any]:
    """And `W_x x`."""
    folded = Folded(*fold(inputs, backend_of(x)))
    with without_autocast(x.device):
        return folded, linear(cast(x, inputs.dtype), folded.node_weight) if projects else None


def messages_by_row(
    x: Tensor,
    first: Weights,
    second: Weights,
    table: Tensor,
    self_vector: Tensor | None,
    graph: Graph,
    view: View,
    dtype: torch.dtype,
    residual: bool = True,
) -> Tensor:
    folded, projected = _folded(x, Fold(*first, None, None, table, self_vector, dtype), True)  # type: ignore[call-arg]
    hidden = projected, folded.edge_hidden, folded.edge_moments, folded.bias
    mlp = EdgeMlp(x, *hidden, *second, graph.buffer, view, table.shape[1], residual)  # type: ignore[call-arg]
    return segment_sum(op.edge_mlp(mlp)[0], graph, ROWS_TO_EDGES, view)


def messages_by_edge(
    x: Tensor,
    first: Weights,
    second: Weights,
    vectors: Weights,
    graph: Graph,
    view: View,
    dtype: torch.dtype,
    seed: Tensor | None = None,
    input_dropout: float = 0.0,
    dropout: float = 0.0,
    return_vectors: bool = False,
) -> tuple[Tensor, ...]:
    """`vectors` are the table, `edge_attr` and the self vector."""
    inputs = Fold(*first, None, None, unit_vectors(first[0]), None, dtype)  # type: ignore[call-arg]
    folded, projected = _folded(x, inputs, not input_dropout)
    hidden = projected, folded.node_weight if input_dropout else None, folded.edge_hidden
    options = view, first[2] is not None, input_dropout, dropout, return_vectors
    tensors = x, *hidden, folded.bias, *second, *vectors, graph.buffer, seed
    return edgewise_mlp(EdgewiseMlp._make((*tensors, *options)))

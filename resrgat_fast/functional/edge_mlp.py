"""The residual edge MLP: ResRGAT's message function."""

from torch import Tensor

from ..backends import backend_of
from ..core.arguments import check_features
from ..core.layout import PER_EDGE, PER_ROW
from ..core.precision import cast, linear, state_dtype, without_autocast, working_dtype
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..ops import edge_mlp as op
from ..ops.fold import fold
from ..reference.edge_mlp import EdgeMlp
from ..reference.fold import Fold, Folded
from ..reference.segment_sum import ROWS_TO_EDGES
from .segment_sum import segment_sum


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

    backend, norm = backend_of(x), (norm_weight, norm_bias)
    dtype, view = working_dtype(x, backend), graph.view.reading(PER_ROW if typed else PER_EDGE)
    inputs = Fold(weight_a, bias_a, *norm, None, None, edge_vectors, None, not typed, dtype)
    folded = Folded(*fold(inputs, backend))
    with without_autocast(x.device):
        node_hidden = linear(cast(x, dtype), folded.node_weight)
    states = cast(x, state_dtype(x.dtype, dtype))
    first = node_hidden, folded.edge_hidden, folded.edge_moments, folded.bias
    mlp = EdgeMlp(states, *first, weight_b, bias_b, graph.buffer, view, edge_dim, True)
    (out,) = op.edge_mlp(mlp, backend)
    return cast(segment_sum(out, graph, ROWS_TO_EDGES) if typed else out, x.dtype)

"""The residual edge MLP: ResRGAT's message function."""

import torch.nn.functional as F
from torch import Tensor

from ..backends import backend_for
from ..checks import check_features
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..layout import PER_EDGE, PER_ROW, num_lines
from ..precision import cast, state_dtype, without_autocast, working_dtype
from ..reference.edge_mlp import edge_mlp as reference
from ..signatures import EDGES, ROWS, EdgeMlp, Fold
from .fold import fold
from .primitive import Primitive
from .route import route

messages = Primitive(
    EdgeMlp,
    reference,
    lambda inputs: (inputs.x.new_empty(num_lines(inputs.view), inputs.x.size(1)),),
)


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

    dtype = working_dtype(x)
    with without_autocast(x.device):
        unused = weight_a.new_zeros(width, width)  # the query and key weights of a layer
        inputs = Fold(weight_a, bias_a, norm_weight, norm_bias, unused, unused, edge_vectors, None)
        folded = fold(inputs, not typed, backend_for(x.device))
        (out,) = messages(
            EdgeMlp(
                x=cast(x, state_dtype(x.dtype, dtype)),
                node_hidden=F.linear(cast(x, dtype), cast(folded.node_weight[:width], dtype)),
                edge_hidden=folded.edge_hidden,
                edge_moments=None if norm_weight is None else folded.edge_moments,
                bias_a=folded.bias,
                weight_b=weight_b,
                bias_b=bias_b,
                graph=graph.buffer,
                view=graph.view.reading(PER_ROW if typed else PER_EDGE),
                edge_dim=edge_dim,
                residual=True,
            ),
        )
    return cast(route(out, graph, ROWS, EDGES) if typed else out, x.dtype)

"""k-hop propagation of edge values: ADMPE's aggregation."""

from torch import Tensor

from ..core.arguments import check_device, check_features, check_range
from ..core.precision import accumulator, cast
from ..hop_index import HopIndex
from ..ops import khop as ops
from ..reference.khop import KHop, KHopTypes
from ..reference.segment_sum import EDGES_TO_ROWS, TYPES_TO_EDGES
from .segment_sum import segment_sum


def _check(name: str, values: Tensor, hop_weight: Tensor, hop_index: HopIndex) -> None:
    if not isinstance(hop_index, HopIndex):
        raise TypeError(f"hop_index must be a HopIndex, got {type(hop_index).__name__}")
    check_features(name, values, ("lines", "C"))
    check_features("hop_weight", hop_weight, None, values)
    check_device("hop_index", hop_index.hops.counts, values.device)
    if hop_weight.dim() != 2 or hop_weight.size(1) != hop_index.max_hops:
        raise ValueError(
            f"hop_weight must have shape [R, max_hops], and the index has max_hops="
            f"{hop_index.max_hops}, got {list(hop_weight.shape)}"
        )
    view, relations = hop_index.graph.view, hop_weight.size(0)
    if not view.typed and relations != 1:
        raise ValueError(f"hop_weight has {relations} rows, but the index has no edge_type")
    check_range("the edge_type of hop_index", "type", 0, view.num_types - 1, relations)


def khop_propagate(edge_values: Tensor, hop_weight: Tensor, hop_index: HopIndex) -> Tensor:
    """`out[i] = sum over edges e of hop_weight[type(e), hop(e, i) - 1] * edge_values[e]`.

    `hop(e, i)` is 1 plus the length of the shortest directed path from the target of `e` to `i`.
    Edges beyond `max_hops` are left out. Deterministic; halves are summed in float32.

    Args:
        edge_values: `[E, C]`, in the caller's edge order.
        hop_weight: `[R, max_hops]`.
        hop_index: built with `pairs=True`.

    Returns:
        `[N, C]`, in the dtype of `edge_values`.
    """
    _check("edge_values", edge_values, hop_weight, hop_index)
    check_features("edge_values", edge_values, (hop_index.graph.num_edges, "C"))
    graph, dtype = hop_index.require_pairs("khop_propagate"), accumulator(edge_values.dtype)
    _, ptr, node, distance = hop_index.hops
    inputs = KHop(
        values=segment_sum(cast(edge_values, dtype), graph, EDGES_TO_ROWS),
        weight=cast(hop_weight, dtype),
        ptr=ptr,
        node=node,
        distance=distance,
        graph=graph.buffer,
        view=graph.view,
        max_hops=hop_index.max_hops,
        longest=hop_index.longest,
    )
    return cast(ops.khop_propagate(inputs)[0], edge_values.dtype)


def khop_propagate_types(type_values: Tensor, hop_weight: Tensor, hop_index: HopIndex) -> Tensor:
    """`khop_propagate(type_values[edge_type], ...)`, from the counts if the index keeps them.

    Args:
        type_values: `[R, C]`.
        hop_weight: `[R, max_hops]`.
        hop_index: built with or without pairs.

    Returns:
        `[N, C]`, in the dtype of `type_values`.
    """
    _check("type_values", type_values, hop_weight, hop_index)
    check_features("type_values", type_values, (hop_weight.size(0), "C"))
    dtype = accumulator(type_values.dtype)
    values, weight = cast(type_values, dtype), cast(hop_weight, dtype)
    if not hop_index.has_counts:
        values = segment_sum(
            values, hop_index.require_pairs("khop_propagate_types"), TYPES_TO_EDGES
        )
        return cast(khop_propagate(values, weight, hop_index), type_values.dtype)
    inputs = KHopTypes(values, weight, hop_index.counts)
    return cast(ops.khop_propagate_types(inputs)[0], type_values.dtype)

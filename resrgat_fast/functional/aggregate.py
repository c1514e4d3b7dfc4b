"""A sum by target of weighted, rectified or gated messages."""

from torch import Tensor

from ..core.arguments import check_count, check_features
from ..core.layout import PER_SOURCE
from ..graph import Edges, Graph, HoldsGraph, as_graph
from ..ops.aggregate import sum_messages, weighted_sum
from ..reference.aggregate import MEAN, SUM, GatedSum, RectifiedSum, WeightedSum

_OPTIONS = {
    "weighted": ("edge_weight", "mean"),
    "rectified": ("edge_attr", "edge_map", "edge_bias"),
    "gated": ("source_gate", "target_gate", "edge_attr", "edge_map"),
}


def aggregate(
    values: Tensor,
    edge_index: Edges,
    message: str = "weighted",
    *,
    num_targets: int | None = None,
    edge_weight: Tensor | None = None,
    mean: bool = False,
    edge_attr: Tensor | None = None,
    edge_map: Tensor | None = None,
    edge_bias: Tensor | None = None,
    source_gate: Tensor | None = None,
    target_gate: Tensor | None = None,
) -> Tensor:
    """Sums a message over the edges `e` from `j` into each target `i`. Deterministic.

    - `"weighted"`: `edge_weight[e] * values[j]`.
    - `"rectified"`: `relu(values[j] + edge_map @ edge_attr[e] + edge_bias)`.
    - `"gated"`: `sigmoid(target_gate[i] + source_gate[j] + a) * (values[j] + b)`, where `a` and
      `b` are the halves of `edge_map @ edge_attr[e]`, or 0 without `edge_attr`.

    Args:
        values: `[sources, C]`.
        edge_index: `[2, E]`, or a `Graph`.
        num_targets: by default that of the `Graph` or of `target_gate`, or else `sources`.
        edge_weight: `[E]`; 1 by default.
        mean: divides a weighted sum by the number of its edges.
        edge_attr: `[E, D]`.
        edge_map: `[C, D]`, or `[2 C, D]` with gates. By default `edge_attr` is added as it is.
        edge_bias: `[C]`.
        source_gate, target_gate: `[sources, C]` and `[targets, C]`.

    Returns:
        `[targets, C]` in the dtype of `values`, zero where there is no edge.
    """
    if message not in _OPTIONS:
        raise ValueError(f"message must be one of {tuple(_OPTIONS)}, got {message!r}")
    given = {"edge_weight": edge_weight, "mean": mean or None, "edge_attr": edge_attr}
    given |= {"edge_map": edge_map, "edge_bias": edge_bias}
    given |= {"source_gate": source_gate, "target_gate": target_gate}
    for name, option in given.items():
        if option is not None and name not in _OPTIONS[message]:
            raise ValueError(f"{name} was passed, but a {message} message has none")
    check_features("values", values, ("sources", "C"))
    sources, width = values.shape
    edges = edge_index.graph if isinstance(edge_index, HoldsGraph) else edge_index
    if num_targets is not None:
        targets = check_count("num_targets", num_targets)
    elif isinstance(edges, Graph):
        targets = edges.num_targets
    else:
        targets = target_gate.shape[0] if isinstance(target_gate, Tensor) else sources
    graph = as_graph(edges, None, (sources, targets), values.device)
    view = graph.view.reading(PER_SOURCE)

    if message == "weighted":
        if edge_weight is not None:
            check_features("edge_weight", edge_weight, (view.num_edges,), values)
            edge_weight = edge_weight.unsqueeze(1)
        norm = MEAN if mean else SUM
        return weighted_sum(WeightedSum(values, edge_weight, graph.buffer, view, norm))[0]
    depth = wide = 2 * width if message == "gated" else width
    if edge_map is not None:
        check_features("edge_map", edge_map, (wide, "D"), values)
        depth = edge_map.shape[1]
    if edge_attr is not None or edge_map is not None or message == "rectified":
        check_features("edge_attr", edge_attr, (view.num_edges, depth), values)
    if message == "rectified":
        if edge_bias is not None:
            check_features("edge_bias", edge_bias, (width,), values)
        tensors = values, edge_attr, edge_map, edge_bias
        return sum_messages(RectifiedSum(*tensors, graph.buffer, view))  # type: ignore[arg-type]
    check_features("source_gate", source_gate, (sources, width), values)
    check_features("target_gate", target_gate, (targets, width), values)
    gated = values, source_gate, target_gate, edge_attr, edge_map
    return sum_messages(GatedSum(*gated, graph.buffer, view))  # type: ignore[arg-type]

"""The search behind `HopIndex`: in C++ where it can be, and never past the size limit."""

import torch
from torch import Tensor

from .. import cpu
from ..backends import backend_of, why_unavailable
from ..core.layout import View
from ..core.private import is_compiling, needs_standard_ops, of_all_graphs
from ..reference import hops as reference
from ..reference.hops import Hops
from .op import is_symbolic


def _search(graph: Tensor, view: View, max_hops: int, pairs: bool, max_entries: int) -> Hops:
    num_counts = view.num_targets * max(view.num_types, 1) * max_hops
    if num_counts > max_entries:
        raise ValueError(
            f"max_hops={max_hops} on {view.num_targets} nodes and {view.num_types} edge types "
            f"needs {num_counts} counts, above max_entries={max_entries}: lower max_hops, or "
            "raise max_entries"
        )
    # An index built under inference_mode must still be one that backward may save.
    with torch.inference_mode(False):
        if backend_of(graph) == "reference" or why_unavailable("cpu"):
            hops = reference.search_hops(graph, view, max_hops, pairs, max_entries)
        else:
            hops = cpu.Launchers.hops.search_hops(graph.cpu(), view, max_hops, pairs, max_entries)
        if hops is None:
            raise ValueError(
                f"max_hops={max_hops} joins more than max_entries={max_entries} pairs of nodes: "
                "lower max_hops, raise max_entries, or use pairs=False"
            )
        return Hops(*(part.to(graph.device) for part in hops))


def _empty(graph: Tensor, view: View, max_hops: int, pairs: bool, num_pairs: int) -> Hops:
    counts = graph.new_empty(view.num_targets, view.num_types, max_hops)
    if not pairs:
        return reference.without_pairs(counts)
    ptr, node = graph.new_empty(2, view.num_targets + 1), graph.new_empty(2, num_pairs)
    return Hops(counts, ptr, node, graph.new_empty(2, num_pairs, dtype=torch.uint8))


@torch.library.custom_op(
    "resrgat_fast::search_hops", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _search_op(
    graph: Tensor, view: list[int], max_hops: int, pairs: bool, max_entries: int
) -> list[Tensor]:
    counts, *lists = _search(graph, View(*view), max_hops, pairs, max_entries)
    # Whether the graph is symmetric must not show in the shapes.
    return [counts, *(part.repeat(2, 1) if len(part) == 1 else part for part in lists)]


@_search_op.register_fake
def _(graph: Tensor, view: list[int], max_hops: int, pairs: bool, max_entries: int) -> list[Tensor]:
    num_pairs = torch.library.get_ctx().new_dynamic_size() if pairs else 0
    return list(_empty(graph, View(*view), max_hops, pairs, num_pairs))  # type: ignore[arg-type]


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, max_entries: int
) -> tuple[Hops, int]:
    """Also returns an upper bound on the length of a list."""
    nodes = view.num_targets
    if graph.is_meta:
        return _empty(graph, view, max_hops, pairs, nodes), nodes
    if needs_standard_ops() and (is_compiling() or torch.jit.is_tracing()):
        return reference.search_hops(graph, view, max_hops, pairs, max_entries), nodes  # type: ignore[return-value]
    if is_symbolic(graph) and not needs_standard_ops():
        return Hops(*_search_op(graph, list(view), max_hops, pairs, max_entries)), nodes
    if of_all_graphs(graph).ndim > graph.ndim:
        raise ValueError(
            "vmap cannot search the hops of a stack of graphs, whose results differ in size: join "
            "them in one graph, as PyG's Batch does"
        )
    hops = _search(graph, view, max_hops, pairs, max_entries)
    return hops, int(hops.ptr.diff().max()) if pairs and nodes else 0

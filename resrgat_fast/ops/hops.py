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


class TooManyEntries(ValueError):
    """An index would hold more pairs or counts than it may."""


def is_readable(tensor: Tensor) -> bool:
    """Whether a call may depend on the tensor's values, and leave something for the next call."""
    return not (is_symbolic(tensor) or needs_standard_ops())


def _in_cpp(graph: Tensor) -> bool:
    return backend_of(graph) != "reference" and not why_unavailable("cpu")


def _check_counts(view: View, max_hops: int, max_entries: int) -> None:
    num_counts = view.num_targets * max(view.num_types, 1) * max_hops
    if num_counts > max_entries:
        raise TooManyEntries(
            f"max_hops={max_hops} on {view.num_targets} nodes and {view.num_types} edge types "
            f"needs {num_counts} counts, above max_entries={max_entries}: lower max_hops, or "
            "raise max_entries"
        )


def _search(
    graph: Tensor, view: View, max_hops: int, pairs: bool, counts: bool, max_entries: int
) -> Hops:
    if counts:
        _check_counts(view, max_hops, max_entries)
    # An index built under inference_mode must still be one that backward may save.
    with torch.inference_mode(False):
        options = view, max_hops, pairs, counts, max_entries
        if _in_cpp(graph):
            hops = cpu.Launchers.hops.search_hops(graph.cpu(), *options)
        else:
            hops = reference.search_hops(graph, *options)
        if hops is None:
            raise TooManyEntries(
                f"max_hops={max_hops} joins more than max_entries={max_entries} pairs of nodes: "
                "lower max_hops, raise max_entries, or use pairs=False"
            )
        return Hops(*(part.to(graph.device) for part in hops))


def _empty(
    graph: Tensor, view: View, max_hops: int, pairs: bool, counts: bool, num_pairs: int
) -> Hops:
    table = graph.new_empty(view.num_targets if counts else 0, view.num_types, max_hops)
    if not pairs:
        return reference.without_pairs(table)
    ptr, node = graph.new_empty(2, view.num_targets + 1), graph.new_empty(2, num_pairs)
    return Hops(table, ptr, node, graph.new_empty(2, num_pairs, dtype=torch.uint8))


@torch.library.custom_op(
    "resrgat_fast::search_hops", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _search_op(
    graph: Tensor, view: list[int], max_hops: int, pairs: bool, counts: bool, max_entries: int
) -> list[Tensor]:
    table, *lists = _search(graph, View(*view), max_hops, pairs, counts, max_entries)
    # Whether the graph is symmetric must not show in the shapes.
    return [table, *(part.repeat(2, 1) if len(part) == 1 else part for part in lists)]


@_search_op.register_fake
def _(
    graph: Tensor, view: list[int], max_hops: int, pairs: bool, counts: bool, max_entries: int
) -> list[Tensor]:
    num_pairs = torch.library.get_ctx().new_dynamic_size() if pairs else 0
    return list(_empty(graph, View(*view), max_hops, pairs, counts, num_pairs))  # type: ignore[arg-type]


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, counts: bool, max_entries: int
) -> tuple[Hops, int]:
    """Keeps the pairs, the counts or both. Also returns an upper bound on the length of a list."""
    nodes, options = view.num_targets, (max_hops, pairs, counts, max_entries)
    if graph.is_meta:
        return _empty(graph, view, max_hops, pairs, counts, nodes), nodes
    if needs_standard_ops() and (is_compiling() or torch.jit.is_tracing()):
        return reference.search_hops(graph, view, *options), nodes  # type: ignore[return-value]
    if is_symbolic(graph) and not needs_standard_ops():
        return Hops(*_search_op(graph, list(view), *options)), nodes
    if of_all_graphs(graph).ndim > graph.ndim:
        raise ValueError(
            "vmap cannot search the hops of a stack of graphs, whose results differ in size: join "
            "them in one graph, as PyG's Batch does"
        )
    hops = _search(graph, view, *options)
    return hops, reference.longest_list(hops)


def count_hops(graph: Tensor, view: View, hops: Hops, max_entries: int) -> Tensor:
    """The counts of a search that kept only its pairs."""
    max_hops = hops.counts.size(2)
    if not (is_readable(graph) and _in_cpp(graph)):
        return search_hops(graph, view, max_hops, False, True, max_entries)[0].counts
    _check_counts(view, max_hops, max_entries)
    with torch.inference_mode(False):
        lists = [part[0].cpu() for part in hops[1:]]
        return cpu.Launchers.hops.count_hops(graph.cpu(), view, max_hops, lists).to(graph.device)

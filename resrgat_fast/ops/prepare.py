"""Graph preparation: checks the ids, and sorts on the tensors' own device."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_of, launchers, why_unavailable
from ..core.layout import MAX_ITEMS, MAX_TYPES, View, starts, unpack
from ..core.private import is_compiling, needs_standard_ops, of_all_graphs, transforms_are_active
from ..reference import prepare as reference
from ..reference.prepare import Prepared, RawEdges
from .op import READS_VALUES, is_symbolic


class _Recent(NamedTuple):
    """The last graph that a layer prepared. It goes when the caller's tensor goes."""

    edge_index: "weakref.ref[Tensor]"
    use: tuple[Any, ...]  # all but the ids that another call must share
    prepared: Prepared


_recent: _Recent | None = None


def forget_recent() -> None:
    global _recent
    _recent = None


def _forget(edge_index: "weakref.ref[Tensor]") -> None:
    if (recent := _recent) is not None and recent.edge_index is edge_index:
        forget_recent()


def _sort(raw: RawEdges, backend: str, previous: Prepared | None = None) -> Prepared:
    """Returns `previous` if it holds the same ids."""
    if torch.is_inference_mode_enabled():  # the graph must be one that backward may save
        with torch.inference_mode(False):
            return _sort(raw, backend, previous)
    if backend == "reference":
        return reference.prepare(raw)
    return launchers(backend).prepare.prepare(raw, previous)


def _sort_or_reuse(raw: RawEdges, backend: str) -> Prepared:
    """A model passes one tensor to each of its layers. No edit to it shows, except in its ids."""
    global _recent
    ids, recent = raw.edge_index, _recent
    stream = torch.cuda.current_stream(ids.device) if ids.is_cuda else None
    use = ids.shape, ids.device, stream, raw.edge_type is None, raw[2:]
    known = recent is not None and recent.edge_index() is ids and recent.use == use
    previous = recent.prepared if recent is not None and known else None
    prepared = _sort(raw, backend, previous)
    if prepared is not previous:
        _recent = _Recent(weakref.ref(ids, _forget), use, prepared)
    return prepared


def is_as_rebuilt(graph: Tensor, view: View) -> bool:
    """Whether a buffer on the CPU is what its own edges give. It trusts neither argument."""
    if graph.dtype is not torch.int32 or graph.shape != (starts(view)[-1],) or min(view) < 0:
        return False
    arrays = unpack(graph, view)
    ids = torch.stack(arrays[:2]), arrays.edge_type if view.typed else None
    raw = RawEdges(*ids, *view[:2], max(view.num_types, 1), view.num_types > 0, False)  # type: ignore[call-arg]
    raw = raw._replace(padded=view == raw.padded_view())
    rebuilt, rebuilt_view = _sort(raw, "reference" if why_unavailable("cpu") else "cpu")
    return rebuilt_view == view and torch.equal(rebuilt, graph)


@torch.library.custom_op("resrgat_fast::prepare", mutates_args=(), tags=READS_VALUES)
def _prepare_padded(
    edge_index: Tensor, edge_type: Tensor | None, limits: list[int], rows: bool, backend: str
) -> Tensor:
    return _sort(RawEdges(edge_index, edge_type, *limits, rows, True), backend)[0]  # type: ignore[call-arg,arg-type]


@_prepare_padded.register_fake
def _(
    edge_index: Tensor, edge_type: Tensor | None, limits: list[int], rows: bool, backend: str
) -> Tensor:
    view = RawEdges(edge_index, edge_type, *limits, rows, True).padded_view()  # type: ignore[call-arg,arg-type]
    return edge_index.new_empty(starts(view)[-1], dtype=torch.int32)


def _unsorted(raw: RawEdges) -> Prepared:
    edges = raw.stacked()
    if transforms_are_active() and not is_compiling() and edges.size(1):
        ends = [of_all_graphs(ids).aminmax() for ids in edges.unbind()]
        raw.check(torch.stack([pair[at] for at in (0, 1) for pair in ends]).tolist())
    # An exported program has no checks of ours: a bad id becomes one that any gather refuses.
    limits = zip(edges.unbind(), (raw.sources, raw.targets, raw.types), strict=True)
    checked = [ids.where((ids >= 0) & (ids < limit), MAX_ITEMS) for ids, limit in limits]
    return torch.stack(checked), raw.padded_view()


def prepare(
    edge_index: Tensor,
    edge_type: Tensor | None,
    sources: int,
    targets: int,
    types: int | None,
    rows: bool,
    reuse: bool,
) -> Prepared:
    """Where ids cannot be read, as while compiling, sizes are bounds that follow from shapes."""
    backend = backend_of(edge_index)
    standard = backend == "reference" and needs_standard_ops()
    if edge_type is None:
        types = 1
    if not standard and not is_symbolic(edge_index):
        raw = RawEdges(edge_index, edge_type, sources, targets, types or MAX_TYPES, rows, False)
        return (_sort_or_reuse if reuse and backend != "reference" else _sort)(raw, backend)
    if types is None and (standard or is_compiling()):
        raise ValueError("a typed Graph that is built while tracing needs num_relations=")
    raw = RawEdges(edge_index, edge_type, sources, targets, types or 1, rows, True)
    if standard:
        return _unsorted(raw)
    limits = [sources, targets, raw.types]
    return _prepare_padded(edge_index, edge_type, limits, rows, backend), raw.padded_view()

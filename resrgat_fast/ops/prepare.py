"""Graph preparation: checks the ids, and sorts on the tensors' own device."""

import torch
from torch import Tensor

from ..backends import backend_for, kernels, needs_plain_pytorch
from ..layout import MAX_ITEMS, MAX_TYPES, View, buffer_size
from ..reference import prepare as reference
from .primitive import READS_VALUES, is_symbolic


def uses_cpp(device: torch.device) -> bool:
    """Whether index structures for `device` are built in C++."""
    return device.type == "cpu" and backend_for(device) == "cpu"


def _sort(
    edge_index: Tensor,
    edge_type: Tensor | None,
    sources: int,
    targets: int,
    types: int,
    padded: bool,
) -> tuple[Tensor, View]:
    backend = kernels("cpu") if uses_cpp(edge_index.device) else reference
    # A graph built under inference_mode must still be one that backward may save.
    with torch.inference_mode(False):
        return backend.prepare(edge_index, edge_type, sources, targets, types, padded)


@torch.library.custom_op("resrgat_fast::prepare", mutates_args=(), tags=READS_VALUES)
def _prepare_padded(
    edge_index: Tensor, edge_type: Tensor | None, sources: int, targets: int, types: int
) -> Tensor:
    return _sort(edge_index, edge_type, sources, targets, types, True)[0]


@_prepare_padded.register_fake
def _(
    edge_index: Tensor, edge_type: Tensor | None, sources: int, targets: int, types: int
) -> Tensor:
    typed = int(edge_type is not None)
    view = reference.padded_view(sources, targets, edge_index.size(1), types, typed)
    return edge_index.new_empty(buffer_size(view), dtype=torch.int32)


def prepare(
    edge_index: Tensor, edge_type: Tensor | None, sources: int, targets: int, types: int | None
) -> tuple[Tensor, View]:
    """Where ids cannot be read, as while compiling, sizes are bounds that follow from shapes."""
    if edge_type is None:
        types = 1
    plain = needs_plain_pytorch()
    if not plain and not is_symbolic(edge_index):
        return _sort(edge_index, edge_type, sources, targets, types or MAX_TYPES, False)
    if types is None and (plain or torch.compiler.is_compiling()):
        raise ValueError("a typed Graph that is built while tracing needs num_relations=")
    types = types or 1
    typed = int(edge_type is not None)
    view = reference.padded_view(sources, targets, edge_index.size(1), types, typed)
    if not plain:
        return _prepare_padded(edge_index, edge_type, sources, targets, types), view
    edges = reference.stack_edges(edge_index, edge_type)
    if torch._C._are_functorch_transforms_active() and edges.size(1):
        reference.check_edges(torch.cat(edges.aminmax(dim=1)).tolist(), sources, targets, types)
    # An exported program has no checks of ours: a bad id becomes one that any gather refuses.
    limits = zip(edges.unbind(), (sources, targets, types), strict=True)
    return torch.stack([ids.where((ids >= 0) & (ids < n), MAX_ITEMS) for ids, n in limits]), view

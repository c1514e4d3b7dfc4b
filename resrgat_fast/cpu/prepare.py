import torch
from torch import Tensor

from ..layout import View, buffer_size
from ..reference.prepare import check_edges, padded_view
from .launch import launch
from .memory import empty


def prepare(
    edge_index: Tensor,
    edge_type: Tensor | None,
    sources: int,
    targets: int,
    types: int,
    padded: bool,
) -> tuple[Tensor, View]:
    """As `reference.prepare.prepare`, in linear time."""
    edges, typed = edge_index.size(1), int(edge_type is not None)
    ids = {
        "edge_index": edge_index.long().contiguous(),
        "edge_type": None if edge_type is None else edge_type.long().contiguous(),
    }
    facts, num_types = empty((6,), torch.int64), 0
    if edges:
        launch("extremes", torch.int64, out=facts, **ids)
        extremes = facts.tolist()
        check_edges(extremes, sources, targets, types)
        num_types = extremes[5] + 1
    view = padded_view(sources, targets, edges, types if padded else num_types, typed)
    graph = empty((buffer_size(view),), torch.int32)
    launch("prepare", torch.int64, graph=graph, view=view, padded=padded, facts=facts, **ids)
    if padded:
        return graph, view
    rows, max_in, max_out = facts.tolist()[:3]
    view = View(sources, targets, edges, rows, num_types, typed, max_in, max_out)
    size = buffer_size(view)
    return empty((size,), torch.int32).copy_(graph[:size]), view


def group(index: Tensor, ids: int, segments: int) -> tuple[Tensor, Tensor]:
    """`ptr` and `members` of an int64 `index` whose values are below `ids`."""
    ptr, members = empty((segments + 1,), torch.int32), empty(index.shape, torch.int32)
    launch("group", torch.int64, index=index, ids=ids, ptr=ptr, members=members)
    return ptr, members

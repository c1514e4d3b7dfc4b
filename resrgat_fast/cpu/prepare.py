import torch
from torch import Tensor

from ..core.arguments import check_range
from ..core.layout import Groups, starts
from ..reference.prepare import Prepared, RawEdges, group_by_sorting
from .launch import launch


def prepare(raw: RawEdges, previous: Prepared | None) -> Prepared:
    """As the reference, in linear time. Returns `previous` if it holds the same ids."""
    edge_index = raw.edge_index.long().contiguous()
    edge_type = None if raw.edge_type is None else raw.edge_type.long().contiguous()
    ids = {"edge_index": edge_index, "edge_type": edge_type, "facts": edge_index.new_empty(6)}
    facts = ids["facts"]
    assert facts is not None
    if previous is not None:
        launch("compare_edges", graph=previous[0], view=previous[1], **ids)
        if facts.tolist()[0]:
            return previous
    launch("extremes", **ids)
    raw.check(extremes := facts.tolist())
    view = raw.view(edge_index.shape[1], extremes[5], 0, 0)  # with room for a row per edge
    graph = edge_index.new_empty(starts(view)[-1], dtype=torch.int32)
    launch("prepare", graph=graph, view=view, rows=raw.rows, padded=raw.padded, **ids)
    rows, max_in, max_out = facts.tolist()[:3]
    view = raw.view(rows, extremes[5], max_in, max_out)
    return _first(graph, starts(view)[-1]), view


def _first(graph: Tensor, size: int) -> Tensor:
    """With a storage of that size, which is what gets saved. A copy must free enough to pay."""
    if size == len(graph):
        return graph
    if size > 2**18 and 5 * size > 4 * len(graph):
        return torch.from_dlpack(graph[:size])
    return graph[:size].clone()


def group(index: Tensor, limit: int, segments: int) -> Groups:
    index, highest = index.long().contiguous(), -1
    if len(index):
        lowest, highest = torch.stack(index.aminmax()).tolist()
        check_range("index", "id", lowest, highest, limit)
    if highest >= 8 * len(index):
        return group_by_sorting(index, segments)
    ptr, members = (index.new_empty(n, dtype=torch.int32) for n in (segments + 1, len(index)))
    launch("group", index=index, ids=highest + 1, ptr=ptr, members=members)
    return Groups(ptr, members, len(index))

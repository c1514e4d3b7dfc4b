from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.layout import View
from ..reference.hops import Hops, without_pairs
from .launch import launch

_SPOOL_SHARE = 8  # of the limit; only the part that is used takes memory


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _search(graph: Tensor, view: View, max_hops: int) -> dict[str, Any]:
    return {"graph": graph, "view": view, "max_hops": max_hops, "by_origin": 0}


def _lists(search: dict[str, Any], nodes: int, max_pairs: int) -> tuple[Tensor, ...] | None:
    """The lists are measured before they are allocated."""
    symmetric = _empty((1,), torch.bool)
    launch("is_symmetric", out=symmetric, **search)
    lines, capacity = 1 if symmetric else 2, min(max_pairs // _SPOOL_SHARE, nodes**2)
    ptr = _empty((lines, nodes + 1), torch.int32)
    fields = search | {
        "spool_start": _empty((nodes,), torch.int32),
        "spool_node": _empty((capacity,), torch.int32),
        "spool_distance": _empty((capacity,), torch.uint8),
    }
    for line in range(lines):
        fields |= {"by_origin": line, "ptr": ptr[line]}
        launch("measure_hops", max_pairs=max_pairs, **fields)
        if line == 0:
            if (size := int(ptr[0, -1])) < 0:
                return None
            node, distance = _empty((lines, size), torch.int32), _empty((lines, size), torch.uint8)
        launch("list_hops", node=node[line], distance=distance[line], **fields)
    return ptr, node, distance


def count_hops(graph: Tensor, view: View, max_hops: int, lists: Sequence[Tensor]) -> Tensor:
    """From the receivers' lists, or with none by searching."""
    counts = _empty((view.num_targets, view.num_types, max_hops), torch.int32)
    ptr, node, distance = lists or (None, None, None)
    search = _search(graph, view, max_hops)
    launch("count_hops", counts=counts, ptr=ptr, node=node, distance=distance, **search)
    return counts


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, counts: bool, max_pairs: int
) -> Hops | None:
    """As `reference.hops.search_hops`."""
    lists = _lists(_search(graph, view, max_hops), view.num_targets, max_pairs) if pairs else ()
    if lists is None:
        return None
    if not counts:
        return Hops(_empty((0, view.num_types, max_hops), torch.int32), *lists)
    table = count_hops(graph, view, max_hops, lists)
    return Hops(table, *lists) if pairs else without_pairs(table)

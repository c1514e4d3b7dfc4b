import functools

import torch
from torch import Tensor

from ..layout import View
from ..reference.hops import Hops, without_pairs
from .launch import launch
from .memory import empty

_SPOOL_SHARE = 8  # of the limit


def _spool(nodes: int, capacity: int) -> dict[str, Tensor]:
    """Only the part that is used takes memory."""
    return {
        "spool_start": empty((nodes,), torch.int32),
        "spool_node": empty((capacity,), torch.int32),
        "spool_distance": empty((capacity,), torch.uint8),
    }


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, max_pairs: int
) -> Hops | None:
    """As `reference.hops.search_hops`. The lists are measured before they are allocated."""
    nodes = view.num_targets
    shape = (nodes, view.num_types, max_hops)
    spool = _spool(nodes, min(max_pairs // _SPOOL_SHARE, nodes**2)) if pairs else _spool(0, 0)
    shared = {"graph": graph, "view": view, "max_hops": max_hops, **spool}
    run = functools.partial(launch, dtype=torch.int32, **shared)
    if not pairs:
        counts = empty(shape, torch.int32)
        run("list_hops", by_origin=False, counts=counts, ptr=None, node=None, distance=None)
        return without_pairs(counts)

    symmetric = empty((1,), torch.bool)
    run("is_symmetric", out=symmetric)
    lines = 1 if symmetric else 2
    ptr = empty((lines, nodes + 1), torch.int32)
    run("measure_hops", by_origin=False, ptr=ptr[0], max_pairs=max_pairs)
    if (size := int(ptr[0, -1])) < 0:
        return None
    counts = empty(shape, torch.int32)
    node, distance = empty((lines, size), torch.int32), empty((lines, size), torch.uint8)
    run("list_hops", by_origin=False, counts=counts, ptr=ptr[0], node=node[0], distance=distance[0])
    if not symmetric:
        run("measure_hops", by_origin=True, ptr=ptr[1], max_pairs=max_pairs)
        run(
            "list_hops", by_origin=True, counts=None, ptr=ptr[1], node=node[1], distance=distance[1]
        )
    return Hops(counts, ptr, node, distance)

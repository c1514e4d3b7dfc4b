import functools

import torch
from torch import Tensor

from ..layout import View
from ..reference.hops import Hops, without_pairs
from .launch import launch
from .memory import empty


def search_hops(
    graph: Tensor, view: View, max_hops: int, pairs: bool, max_pairs: int
) -> Hops | None:
    """As `reference.hops.search_hops`. A first search only measures, so a refusal costs little."""
    run = functools.partial(launch, dtype=torch.int32, graph=graph, view=view, max_hops=max_hops)
    shape = (view.num_targets, view.num_types, max_hops)
    if not pairs:
        counts = empty(shape, torch.int32)
        run("list_hops", by_origin=False, counts=counts, ptr=None, node=None, distance=None)
        return without_pairs(counts)

    symmetric = empty((1,), torch.bool)
    run("is_symmetric", out=symmetric)
    lines = 1 if symmetric else 2
    ptr = empty((lines, view.num_targets + 1), torch.int32)
    for line in range(lines):
        run("measure_hops", by_origin=line, ptr=ptr[line], max_pairs=max_pairs)
        if (size := int(ptr[line, -1])) < 0:
            return None
    counts = empty(shape, torch.int32)
    node, distance = empty((lines, size), torch.int32), empty((lines, size), torch.uint8)
    for line in range(lines):
        lists = {"ptr": ptr[line], "node": node[line], "distance": distance[line]}
        run("list_hops", by_origin=line, counts=None if line else counts, **lists)
    return Hops(counts, ptr, node, distance)

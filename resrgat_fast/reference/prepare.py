"""Sorts a graph with PyTorch ops, on any device, with one host synchronisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_range
from ..layout import MAX_TYPES, Arrays, View, pack


def check_edges(extremes: list[int], sources: int, targets: int, types: int) -> None:
    """`extremes` holds the lowest source, target and type, then the highest of each."""
    check_range("edge_index", "source id", extremes[0], extremes[3], sources)
    check_range("edge_index", "target id", extremes[1], extremes[4], targets)
    check_range("edge_type", "type", extremes[2], extremes[5], types)


def stack_edges(edge_index: Tensor, edge_type: Tensor | None) -> Tensor:
    types = torch.zeros_like(edge_index[0]) if edge_type is None else edge_type
    return torch.cat([edge_index.long(), types.long().unsqueeze(0)])


def pointers(ids: Tensor, size: int) -> Tensor:
    """Where each of `0..size` starts in sorted `ids`."""
    return torch.searchsorted(ids, torch.arange(size + 1, device=ids.device))


def prepare(
    edge_index: Tensor,
    edge_type: Tensor | None,
    sources: int,
    targets: int,
    types: int,
    padded: bool,
) -> tuple[Tensor, View]:
    """`padded` makes room for one row per edge and all `types`, so that shapes fix the size."""
    edges = stack_edges(edge_index, edge_type)
    source, target, kind = edges
    num_edges = len(source)
    # Until the check below, ids are only compared: a bad one cannot reach memory.
    target_of_slot, edge_of_slot = target.sort(stable=True)
    source_of_slot = source[edge_of_slot]
    pair, slot_by_source = (source_of_slot * MAX_TYPES + kind[edge_of_slot]).sort(stable=True)
    row = (pair.diff(prepend=pair[:1]) != 0).cumsum(0)
    target_ptr, source_ptr = pointers(target_of_slot, targets), pointers(pair // MAX_TYPES, sources)

    rows = num_types = max_in = max_out = 0
    if num_edges:
        degrees = [F.pad(ptr.diff(), (0, 1)).amax(0, True) for ptr in (target_ptr, source_ptr)]
        facts = torch.cat([*edges.aminmax(dim=1), row[-1:] + 1, *degrees]).tolist()
        check_edges(facts, sources, targets, types)
        num_types, (rows, max_in, max_out) = facts[5] + 1, facts[6:]
    typed = int(edge_type is not None)
    view = View(sources, targets, num_edges, rows, num_types, typed, max_in, max_out)
    if padded:
        view = padded_view(sources, targets, num_edges, types, typed)

    row_ptr = pointers(row, view.num_rows)
    pair_of_row = pair[row_ptr[:rows]]
    source_of_row, type_of_row = pair_of_row // MAX_TYPES, pair_of_row % MAX_TYPES
    sorted_types, rows_by_type = type_of_row.sort(stable=True)
    room = (0, view.num_rows - rows)
    arrays = Arrays(
        source=source,
        target=target,
        edge_type=kind[: num_edges * typed],
        target_ptr=target_ptr,
        edge_of_slot=edge_of_slot,
        source_of_slot=source_of_slot,
        row_of_slot=torch.empty_like(row).scatter_(0, slot_by_source, row),
        source_ptr=source_ptr,
        slot_by_source=slot_by_source,
        target_by_source=target_of_slot[slot_by_source],
        row_ptr=row_ptr,
        source_of_row=F.pad(source_of_row, room),
        type_of_row=F.pad(type_of_row, room),
        source_row_ptr=pointers(source_of_row, sources),
        type_ptr=pointers(sorted_types, view.num_types),
        rows_by_type=F.pad(rows_by_type, room),
    )
    return pack(arrays), view


def padded_view(sources: int, targets: int, edges: int, types: int, typed: int) -> View:
    return View(sources, targets, edges, edges, types, typed, edges, edges)

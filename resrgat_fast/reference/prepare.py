"""Checks and sorts edges with PyTorch ops, on any device, with one wait for it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.arguments import check_range
from ..core.layout import MAX_TYPES, Arrays, Groups, View, starts, unpack
from ..core.replay import repeated

Prepared = tuple[Tensor, View]


class RawEdges(NamedTuple):
    """A caller's ids, of any integer type, and their limits."""

    edge_index: Tensor
    edge_type: Tensor | None
    sources: int
    targets: int
    types: int
    rows: bool  # whether to find the rows; typed edges need them
    padded: bool  # makes room for one row per edge and all `types`, so that shapes fix the size

    def check(self, extremes: list[int]) -> None:
        """Takes the lowest source, target and type, then the highest of each."""
        if self.edge_index.shape[1]:
            check_range("edge_index", "source id", extremes[0], extremes[3], self.sources)
            check_range("edge_index", "target id", extremes[1], extremes[4], self.targets)
            check_range("edge_type", "type", extremes[2], extremes[5], self.types)

    def view(self, rows: int, highest_type: int, max_in: int, max_out: int) -> View:
        if self.padded:
            return self.padded_view()
        edges, typed = self.edge_index.shape[1], int(self.edge_type is not None)
        sizes = (rows, highest_type + 1) if self.rows and edges else (0, 0)
        return View(self.sources, self.targets, edges, *sizes, typed, max_in, max_out)

    def padded_view(self) -> View:
        edges, typed = self.edge_index.size(1), int(self.edge_type is not None)
        sizes = (edges, self.types) if self.rows else (0, 0)
        return View(self.sources, self.targets, edges, *sizes, typed, edges, edges)

    def stacked(self) -> Tensor:
        """`[3, E]` sources, targets and types."""
        types = torch.zeros_like(self.edge_index[0]) if self.edge_type is None else self.edge_type
        return torch.cat([self.edge_index.long(), types.long().unsqueeze(0)])


def pointers(ids: Tensor, size: int) -> Tensor:
    """Where each of `0..size` starts in sorted `ids`."""
    bounds = repeated(torch.arange, size + 1, dtype=ids.dtype, device=ids.device)
    return torch.searchsorted(ids, bounds, out_int32=True)


def narrow(ids: Tensor, limit: int) -> Tensor:
    """A radix sort takes a pass for each byte."""
    return ids.to(torch.int16 if limit < 2**15 else torch.int32 if limit < 2**31 else torch.int64)


def sort_edges(arrays: Arrays, view: View) -> Tensor:
    """Fills the four arrays that list slots. Returns keys that are equal within a row."""
    order = narrow(arrays.target, view.num_targets).argsort(stable=True)
    arrays.edge_of_slot.copy_(order)
    torch.index_select(arrays.source, 0, order, out=arrays.source_of_slot)
    types = view.num_types if view.typed else 1
    keys = narrow(arrays.source_of_slot, max(view.num_sources, 1) * types)
    if view.typed:
        keys = arrays.edge_type.index_select(0, order).to(keys.dtype).add_(keys, alpha=types)
    keys, slots = keys.sort(stable=True)
    arrays.slot_by_source.copy_(slots)
    torch.index_select(arrays.target, 0, order.index_select(0, slots), out=arrays.target_by_source)
    return keys


def sort_by_type(types: Tensor, ptr: Tensor, members: Tensor, num_types: int, lines: int) -> None:
    """Lists the first `lines` lines type by type in `members`, and bounds each type in `ptr`."""
    types, order = narrow(types[:lines], num_types).sort(stable=True)
    members[:lines].copy_(order)
    ptr.copy_(pointers(types, num_types))


def changes(keys: Tensor) -> Tensor:
    """Whether each of some sorted keys, none of them negative, is the first of its kind."""
    return keys.ne(F.pad(keys, (1, 0), value=-1)[:-1])


def _survey(raw: RawEdges) -> tuple[list[int], Tensor, Tensor]:
    """Ids are only compared here, so a bad one cannot reach memory."""
    edges = raw.stacked()
    pairs = (edges[0] * MAX_TYPES + edges[2]).sort().values
    target_ptr = pointers(edges[1].sort().values, raw.targets)
    source_ptr = pointers(pairs // MAX_TYPES, raw.sources)
    if not len(pairs):
        return [0] * 9, target_ptr, source_ptr
    degrees = [F.pad(ptr.diff(), (0, 1)).amax(0, True) for ptr in (target_ptr, source_ptr)]
    facts = torch.cat([*edges.aminmax(dim=1), changes(pairs).sum(0, True), *degrees])
    return facts.tolist(), target_ptr, source_ptr


def prepare(raw: RawEdges) -> Prepared:
    (*extremes, rows, max_in, max_out), target_ptr, source_ptr = _survey(raw)
    raw.check(extremes)
    view = raw.view(rows, extremes[5], max_in, max_out)
    graph = target_ptr.new_zeros(starts(view)[-1])
    arrays = unpack(graph, view)
    for array, ids in zip(arrays, (*raw.edge_index, raw.edge_type, target_ptr), strict=False):
        if ids is not None:
            array.copy_(ids)
    arrays.source_ptr.copy_(source_ptr)
    row = changes(sort_edges(arrays, view)).cumsum(0) - 1
    if raw.rows:
        arrays.row_of_slot.scatter_(0, arrays.slot_by_source.long(), row.int())
        arrays.row_ptr.copy_(pointers(row, view.num_rows))
        first_edges = arrays.edge_of_slot[arrays.slot_by_source[arrays.row_ptr[:rows]]]
        arrays.source_of_row[:rows] = arrays.source[first_edges]
        if view.typed:
            arrays.type_of_row[:rows] = arrays.edge_type[first_edges]
        arrays.source_row_ptr.copy_(pointers(arrays.source_of_row[:rows], raw.sources))
        sort_by_type(arrays.type_of_row, arrays.type_ptr, arrays.rows_by_type, view.num_types, rows)
    return graph, view


def group_by_sorting(index: Tensor, segments: int) -> Groups:
    """The ids that occur, in order, and then empty segments."""
    ids, members = index.long().sort(stable=True)
    return Groups(pointers(changes(ids).cumsum(0) - 1, segments), members.int(), len(index))


def group(index: Tensor, limit: int, segments: int) -> Groups:
    """Checks that ids are below `limit`, and lists the places of each. A segment may be empty."""
    if len(index):
        check_range("index", "id", *torch.stack(index.aminmax()).tolist(), limit)  # type: ignore[call-arg]
    return group_by_sorting(index, segments)

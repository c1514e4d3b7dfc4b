"""How a prepared graph is stored: one int32 buffer, and the host integers that describe it.

A *slot* is an edge's position once edges are sorted by target. A *row* is a distinct
(source, type) pair: all of its edges carry the same message. Self edges are never stored.
`csrc/graph.h` mirrors this file.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import is_exporting

MAX_ITEMS = 2**31 - 2  # edges plus nodes: ids are int32
MAX_TYPES = 2**24

# What one line of a message, key or value tensor stands for.
PER_ROW, PER_EDGE, PER_SOURCE = range(3)


class View(NamedTuple):
    """A graph's sizes, and how one layer reads it. Nothing here needs the device.

    Self edge `v < num_self` runs from source `v + self_offset` to target `v`, and has the edge id
    `num_edges + v`. Under `PER_ROW` and `PER_EDGE`, self messages follow the other lines.

    An *edge table* holds what depends on an edge's vector. Under `PER_ROW` it is indexed by type,
    and its last line serves the self edges. Otherwise it is indexed by `min(edge id, last line)`.
    """

    num_sources: int
    num_targets: int
    num_edges: int
    num_rows: int  # may include trailing rows that have no edge and belong to no source or type
    num_types: int  # above every edge type
    typed: int
    max_in_degree: int  # upper bounds
    max_out_degree: int
    lines: int = PER_ROW
    num_self: int = 0
    self_offset: int = 0
    drop_loops: int = 0  # ignore stored edges whose source equals their target

    def reading(
        self, lines: int, num_self: int = 0, self_offset: int = 0, drop_loops: bool = False
    ) -> "View":
        return View(*self[:8], lines, num_self, self_offset, int(drop_loops))  # type: ignore[call-arg]


class Arrays(NamedTuple):
    """The buffer's parts, in order. Every sort is stable."""

    source: Tensor  # [E], these three in the caller's order
    target: Tensor
    edge_type: Tensor  # empty if the graph has no types
    target_ptr: Tensor  # [targets + 1] into slots
    edge_of_slot: Tensor
    source_of_slot: Tensor
    row_of_slot: Tensor
    source_ptr: Tensor  # [sources + 1] into the next two: slots sorted by (source, type)
    slot_by_source: Tensor
    target_by_source: Tensor
    row_ptr: Tensor  # [rows + 1] into the same two
    source_of_row: Tensor
    type_of_row: Tensor
    source_row_ptr: Tensor  # [sources + 1] into rows
    type_ptr: Tensor  # [types + 1] into rows_by_type
    rows_by_type: Tensor


_NUM_PARTS = len(Arrays._fields)


class Groups(NamedTuple):
    """Segment `s` is `members[ptr[s]:ptr[s + 1]]`, or that range itself without `members`."""

    ptr: Tensor
    members: Tensor | None
    longest: int  # an upper bound


def _lengths(view: View) -> list[int]:
    edges, rows, sources = view.num_edges, view.num_rows, view.num_sources
    return [
        *(edges, edges, edges * view.typed),
        *(view.num_targets + 1, edges, edges, edges),
        *(sources + 1, edges, edges, rows + 1),
        *(rows, rows, sources + 1, view.num_types + 1, rows),
    ]


def _padding(length: int) -> int:
    return 3 - (length + 3) % 4  # every part starts on a 16-byte boundary


def buffer_size(view: View) -> int:
    return sum(length + _padding(length) for length in _lengths(view))


@torch.library.custom_op("resrgat_fast::graph_part", mutates_args=())
def _copy_part(graph: Tensor, view: list[int], part: int) -> Tensor:
    return _split(graph, View(*view))[part].clone()


@_copy_part.register_fake
def _(graph: Tensor, view: list[int], part: int) -> Tensor:
    return graph.new_empty(_lengths(View(*view))[part])


def unpack(graph: Tensor, view: View) -> Arrays:
    if torch.compiler.is_compiling() and not is_exporting():
        # Traced slices would specialise on the padding. The compiler drops the unused copies.
        return Arrays(*[_copy_part(graph, list(view), part) for part in range(_NUM_PARTS)])
    return _split(graph, view)


def _split(graph: Tensor, view: View) -> Arrays:
    sizes = [size for length in _lengths(view) for size in (length, _padding(length))]
    return Arrays(*graph.split_with_sizes(sizes)[::2])


def pack(arrays: Sequence[Tensor]) -> Tensor:
    zeros = arrays[0].new_zeros(3)
    parts = [part for array in arrays for part in (array, zeros[: _padding(len(array))])]
    return torch.cat(parts).int()


def num_lines(view: View) -> int:
    """The number of messages under `PER_ROW` or `PER_EDGE`."""
    return (view.num_rows if view.lines == PER_ROW else view.num_edges) + view.num_self


def row_of_edge(arrays: Arrays) -> Tensor:
    rows = arrays.row_of_slot
    return torch.empty_like(rows).scatter(0, arrays.edge_of_slot.long(), rows)

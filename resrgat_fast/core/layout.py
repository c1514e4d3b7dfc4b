"""How a prepared graph is stored: one int32 buffer, and the host integers that describe it.

A *slot* is an edge's position once edges are sorted by target. A *row* is a distinct
(source, type) pair: all of its edges carry the same message. A *line* is `tensor[i]` of any
matrix, whatever it stands for. Self edges are never stored. `csrc/graph.h` mirrors this file.
"""

import functools
import itertools
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from .private import is_compiling, is_exporting

MAX_ITEMS = 2**31 - 2  # edges plus nodes: ids are int32
MAX_TYPES = 2**24

# What one line of a message, key or value tensor stands for.
PER_ROW, PER_EDGE, PER_SOURCE = range(3)

Ids = Annotated[Tensor, "integers"]  # an op's input that has no gradient
Shape = tuple[int, ...]
# The tensors that backward fills, by the name of their input. The others are not wanted.
Gradients = dict[str, Tensor | None]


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
    # 0 if rows were not asked for. Trailing rows may have no edge, and no source or type.
    num_rows: int
    num_types: int  # above every edge type
    typed: int
    max_in_degree: int  # upper bounds
    max_out_degree: int
    lines: int = PER_ROW
    num_self: int = 0
    self_offset: int = 0
    drop_loops: int = 0  # ignore stored edges whose source equals their target

    def reading(
        self, lines: int, num_self: int = 0, self_offset: int = 0, drop_loops: int = 0
    ) -> "View":
        return View(*self[:8], lines, num_self, self_offset, drop_loops)  # type: ignore[call-arg]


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


class Groups(NamedTuple):
    """Segment `s` is `members[ptr[s]:ptr[s + 1]]`, or that range itself without `members`."""

    ptr: Tensor
    members: Tensor | None
    longest: int  # an upper bound


_PARTS = {name: at for at, name in enumerate(Arrays._fields)}


def _lengths(view: View) -> list[int]:
    edges, rows, sources = view.num_edges, view.num_rows, view.num_sources
    return [
        *(edges, edges, edges * view.typed),
        *(view.num_targets + 1, edges, edges, edges),
        *(sources + 1, edges, edges, rows + 1),
        *(rows, rows, sources + 1, view.num_types + 1, rows),
    ]


def starts(view: View) -> list[int]:
    """Where each part starts, on a 16-byte boundary; and last, the buffer's size."""
    return [0, *itertools.accumulate([(length + 3) // 4 * 4 for length in _lengths(view)])]


def _slices(view: View) -> list[slice]:
    return [slice(at, at + size) for at, size in zip(starts(view), _lengths(view), strict=False)]


_known_slices = functools.lru_cache(maxsize=64)(_slices)


@torch.library.custom_op("resrgat_fast::graph_part", mutates_args=())
def _copy_part(graph: Tensor, view: list[int], at: int) -> Tensor:
    return graph[_slices(View(*view))[at]].clone()


@_copy_part.register_fake
def _(graph: Tensor, view: list[int], at: int) -> Tensor:
    return graph.new_empty(_lengths(View(*view))[at])


def part(graph: Tensor, view: View, name: str) -> Tensor:
    """One field of `Arrays`."""
    if is_compiling() and not is_exporting():
        # A traced slice would specialise on the padding.
        return _copy_part(graph, list(view), _PARTS[name])
    hashable = type(graph) is Tensor and not torch.jit.is_tracing()
    return graph[(_known_slices if hashable else _slices)(view)[_PARTS[name]]]


def unpack(graph: Tensor, view: View) -> Arrays:
    return Arrays(*[graph[at] for at in _slices(view)])


def smaller(first: Any, second: Any) -> Any:
    """The minimum of two sizes, which may be symbolic, or tensors under `torch.jit.trace`."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return (first + second - abs(first - second)) // 2
    return torch.sym_min(first, second)


def num_nodes(view: View) -> int:
    """The lines of a tensor that covers the sources of all edges, self edges included."""
    return max(view.num_sources, view.self_offset + view.num_self)


def num_lines(view: View) -> int:
    """The number of messages under `PER_ROW` or `PER_EDGE`."""
    return (view.num_rows if view.lines == PER_ROW else view.num_edges) + view.num_self


def table_lines(view: View, table: Tensor | None) -> int:
    """The lines that an edge table must have, which are its own if they will do."""
    given = 0 if table is None else table.shape[0]
    if view.lines == PER_ROW:
        return max(given, view.num_types + (view.num_self > 0))
    return given if given == view.num_edges + 1 else view.num_edges + view.num_self

"""Checks and sorts edges with a few kernels and one wait.

A survey counts the degrees and the rows, and compares the ids with the last graph's. The host reads
its facts, and can then refuse bad ids and size the buffer. Where degrees are small, as in
molecules, an edge finds its place by counting those before it; otherwise PyTorch's sort runs.
Atomics only count and claim places that are then put in order, so the result is always the same.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.arguments import check_range
from ..core.layout import MAX_TYPES, Arrays, Groups, View, starts, unpack
from ..core.replay import Replay
from ..reference.prepare import (
    Prepared,
    RawEdges,
    changes,
    group_by_sorting,
    narrow,
    sort_by_type,
    sort_edges,
)
from .launch import Launch
from .tiles import block, cdiv, lookup, program_lines

SMALL_DEGREE = 256  # up to which an edge counts those before it
FEW_TYPES, FEW_ROWS = 64, 2**16  # up to which each type scans all the rows

# The survey's memory is these facts, the in-degrees, the out-degrees, and a hash set of the rows.
# The first six facts are as for `RawEdges.check`.
_ROWS, _MAX_IN, _MAX_OUT, _DIFFERS, _FACTS = (tl.constexpr(at) for at in range(6, 11))
_EDGES = tl.constexpr(256)  # in a program: no two threads may hold the same one
_RANKED, _DEPTH = tl.constexpr(32), tl.constexpr(8)  # the tile of `_rank`
_SCANNED = tl.constexpr(2048)
_MAX_TYPES = tl.constexpr(MAX_TYPES)


@triton.jit
def _read(op: tl.tuple, ids: tl.tensor, KIND: tl.constexpr, edge: tl.tensor) -> tl.tensor:
    """One of the three lists, whose extremes it notes."""
    found = lookup(ids, edge, edge < op.edges)
    tl.atomic_min(op.counts + KIND, tl.min(found), sem="relaxed")
    tl.atomic_max(op.counts + 3 + KIND, tl.max(found), sem="relaxed")
    return found


@triton.jit
def _tally(
    degrees: tl.tensor, longest: tl.tensor, node: tl.tensor, nodes: tl.tensor, live: tl.tensor
) -> None:
    valid = live & (node >= 0) & (node < nodes)
    before = tl.atomic_add(degrees + node, 1, valid, sem="relaxed")
    tl.atomic_max(longest, tl.max(tl.where(valid, before + 1, 0)), sem="relaxed")


@triton.jit
def claim(table: tl.tensor, size: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Puts keys into a hash set that is at most half full: their places, and which are new.

    0 is no key.
    """
    mixed = key.to(tl.uint64) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D
    at, new = (mixed >> 30).to(tl.int64) & (size - 1), key * 0
    while tl.max((key != 0).to(tl.int32)) > 0:
        held = tl.atomic_cas(table + at, key * 0, key, sem="relaxed")
        new += ((held == 0) & (key != 0)).to(tl.int64)
        key = tl.where((held == 0) | (held == key), 0, key)
        at = (at + (key != 0).to(tl.int64)) & (size - 1)
    return at, new


@triton.jit
def _survey(op: tl.tuple) -> None:
    """A bad id is noted, and reaches no memory. Any `op.graph` is compared with the ids."""
    edge, degrees = program_lines(_EDGES), op.counts + _FACTS
    live = edge < op.edges
    target = _read(op, op.ids + op.edges if op.paired else op.ids, 1, edge)
    _tally(degrees, op.counts + _MAX_IN, target, op.targets, live)
    if op.paired:
        source, kind = _read(op, op.ids, 0, edge), edge * 0
        _tally(degrees + op.targets, op.counts + _MAX_OUT, source, op.sources, live)
        if op.edge_type is not None:
            kind = _read(op, op.edge_type, 2, edge)
        if op.hashed > 0:
            table, pair = degrees + op.targets + op.sources, source * _MAX_TYPES + kind + 1
            _, new = claim(table, op.hashed, tl.where(live, pair, 0))
            tl.atomic_add(op.counts + _ROWS, tl.sum(new), sem="relaxed")
        if op.graph is not None:
            differs = source != lookup(op.graph.source, edge, live)
            differs |= target != lookup(op.graph.target, edge, live)
            if op.edge_type is not None:
                differs |= kind != lookup(op.graph.edge_type, edge, live)
            tl.atomic_max(op.counts + _DIFFERS, tl.max(differs.to(tl.int64)), sem="relaxed")


@triton.jit
def _lay_out(
    op: tl.tuple, ids: tl.tensor, copy: tl.tensor, ptr: tl.tensor, first: tl.tensor, size: tl.tensor
) -> None:
    """The targets or the sources, whose `size` degrees start at `first`."""
    at = program_lines(_EDGES)
    live = at < op.edges
    node = lookup(ids, at, live)
    if copy is not None:
        tl.store(copy + at, node.to(tl.int32), live)
    ends = op.ends + first
    bound = lookup(ends, at - 1, (at > 0) & (at <= size)) - lookup(ends, -1, first > 0)
    tl.store(ptr + at, tl.where(at > 0, bound, 0).to(tl.int32), at <= size)
    if op.unordered is not None:
        left = tl.atomic_add(op.counts + _FACTS + first + node, -1, live, sem="relaxed")
        tl.store(op.unordered + lookup(ends, node, live) - left, at.to(tl.int32), live)


@triton.jit
def _scatter(op: tl.tuple) -> None:
    """Copies the ids, writes the pointers, and lists each node's edges in no fixed order."""
    _lay_out(op, op.target, op.held_target, op.target_ptr, op.targets * 0, op.targets)
    if op.source is not None:
        _lay_out(op, op.source, op.held_source, op.source_ptr, op.targets, op.sources)
    if op.edge_type is not None:
        at = program_lines(_EDGES)
        live = at < op.edges
        tl.store(op.held_type + at, lookup(op.edge_type, at, live).to(tl.int32), live)


@triton.jit
def _kind(op: tl.tuple, edge: tl.tensor, live: tl.tensor) -> tl.tensor:
    kind = edge * 0
    if op.edge_type is not None:
        kind = lookup(op.edge_type, edge, live)
    return kind


@triton.jit
def _rank(op: tl.tuple) -> None:
    """An edge's place follows the edges of its node that sort before it."""
    edge, depth = program_lines(_RANKED)[:, None], tl.arange(0, _DEPTH)[None, :]
    live = edge < op.edges
    target = lookup(op.target, edge, live)
    start = lookup(op.target_ptr, target, live)
    degree = (lookup(op.target_ptr, target + 1, live) - start).to(tl.int32)
    before = tl.zeros((_RANKED, _DEPTH), tl.int32)
    for step in range(0, tl.max(degree), _DEPTH):
        found = step + depth < degree
        before += (found & (lookup(op.unordered, start + step + depth, found) < edge)).to(tl.int32)
    slot = start + tl.sum(before, 1, keep_dims=True)
    tl.store(op.edge_of_slot + slot, edge.to(tl.int32), live)
    if op.source is not None:
        source, kind = lookup(op.source, edge, live), _kind(op, edge, live)
        start = lookup(op.source_ptr, source, live)
        degree = (lookup(op.source_ptr, source + 1, live) - start).to(tl.int32)
        before = tl.zeros((_RANKED, _DEPTH), tl.int32)
        in_row = before
        for step in range(0, tl.max(degree), _DEPTH):
            found = step + depth < degree
            other = lookup(op.unordered + op.edges, start + step + depth, found)
            its_kind, its_target = _kind(op, other, found), lookup(op.target, other, found)
            earlier = (its_target < target) | ((its_target == target) & (other < edge))
            in_row += (found & (its_kind == kind) & earlier).to(tl.int32)
            before += (found & (its_kind < kind)).to(tl.int32)
        ahead = tl.sum(in_row, 1, keep_dims=True)
        place = start + tl.sum(before, 1, keep_dims=True) + ahead
        tl.store(op.source_of_slot + slot, source.to(tl.int32), live)
        tl.store(op.slot_by_source + place, slot.to(tl.int32), live)
        tl.store(op.target_by_source + place, target.to(tl.int32), live)
        if op.starts_row is not None:
            tl.store(op.starts_row + place, (ahead == 0).to(tl.int32), live)


@triton.jit
def _list_rows(op: tl.tuple) -> None:
    """`op.begun` counts the rows that have begun, at each place of the edges sorted by source."""
    graph, at = op.graph, program_lines(_EDGES)
    live = at < graph.num_edges
    row, slot = lookup(op.begun, at, live) - 1, lookup(graph.slot_by_source, at, live)
    tl.store(graph.row_of_slot + slot, row.to(tl.int32), live)
    first = live & (lookup(op.begun, at - 1, live & (at > 0)) == row)
    tl.store(graph.row_ptr + row, at.to(tl.int32), first)
    tl.store(graph.source_of_row + row, tl.load(graph.source_of_slot + slot, first), first)
    kind = _kind(op, lookup(graph.edge_of_slot, slot, first), first)
    tl.store(graph.type_of_row + row, kind.to(tl.int32), first)
    tl.store(graph.row_ptr + at, graph.num_edges, (at >= op.rows) & (at <= graph.num_rows))
    start = lookup(graph.source_ptr, at, at <= op.sources)
    earlier = lookup(op.begun, start - 1, start > 0)
    tl.store(graph.source_row_ptr + at, earlier.to(tl.int32), at <= op.sources)


@triton.jit
def _list_types(op: tl.tuple) -> None:
    """A program lists the rows of one type, after those of all lower types."""
    kind, lower = tl.program_id(0), tl.zeros((_SCANNED,), tl.int32)
    for first in range(0, op.rows, _SCANNED):
        row = first + tl.arange(0, _SCANNED)
        lower += (tl.load(op.type_of_row + row, row < op.rows, _MAX_TYPES) < kind).to(tl.int32)
    end = tl.sum(lower)
    for first in range(0, op.rows, _SCANNED):
        row = first + tl.arange(0, _SCANNED)
        own = (tl.load(op.type_of_row + row, row < op.rows, _MAX_TYPES) == kind).to(tl.int32)
        tl.store(op.rows_by_type + end + tl.cumsum(own) - 1, row.to(tl.int32), own > 0)
        end += tl.sum(own)
    tl.store(op.type_ptr + kind + 1, end)
    tl.store(op.type_ptr, 0, kind == 0)


_GIVEN = ("source", "target", "edge_type")
_HELD = ("held_source", "held_target", "held_type")
_SIZES = ("edges", "sources", "targets")
_POINTERS = ("target_ptr", "source_ptr", "unordered")
_SLOTS = ("edge_of_slot", "source_of_slot", "slot_by_source", "target_by_source", "starts_row")
_SURVEYS = [
    Launch(_survey, {}, ("ids", "edge_type", "counts"), (*_SIZES, "hashed"), {"paired": paired})
    for paired in (False, True)
]
_SCATTER = Launch(_scatter, {}, (*_GIVEN, *_HELD, *_POINTERS, "counts", "ends"), _SIZES)
_RANK = Launch(_rank, {}, (*_GIVEN, *_POINTERS, *_SLOTS), _SIZES)
_LIST_ROWS = Launch(_list_rows, {}, ("begun", "edge_type"), ("rows", "sources"))
_LIST_TYPES = Launch(_list_types, {}, ("type_of_row", "type_ptr", "rows_by_type"), ("rows",))

_Lists = tuple[Tensor | None, ...]
_NONE: _Lists = (None, None, None)


@Replay
def _take_survey(
    ids: Tensor, edge_type: Tensor | None, previous: Any, sources: int, targets: int, hashed: int
) -> tuple[Tensor, Tensor]:
    """Of `[2, E]` edges, or `[E]` targets alone. Returns its memory, and the facts in it."""
    counts = ids.new_zeros(_FACTS.value + targets + sources + hashed, dtype=torch.int64)
    launch, sizes = _SURVEYS[len(ids.shape) - 1], (ids.shape[-1], sources, targets, hashed)
    launch(cdiv(sizes[0], _EDGES.value), 1, (), (ids, edge_type, counts), sizes, *previous or ())
    return counts, counts[: _FACTS.value]


def _lay_out_all(
    given: _Lists, held: _Lists, pointers: _Lists, counts: Tensor, sizes: tuple[int, int, int]
) -> None:
    ends = counts[_FACTS.value : _FACTS.value + sizes[1] + sizes[2]].cumsum(0)
    grid = cdiv(sum(sizes) + 1, _EDGES.value), 1
    _SCATTER(*grid, (), (*given, *held, *pointers, counts, ends), sizes)


def _list_all_rows(
    graph: Tensor, view: View, arrays: Arrays, starts_row: Tensor, rows: int
) -> None:
    ids = starts_row.cumsum(0, dtype=torch.int32), arrays.edge_type if view.typed else None
    grid = cdiv(view.num_edges + view.num_sources + 1, _EDGES.value), 1
    _LIST_ROWS(*grid, (), ids, (rows, view.num_sources), graph, view)
    list_by_type(arrays.type_of_row, arrays.type_ptr, arrays.rows_by_type, view.num_types, rows)


def list_by_type(types: Tensor, ptr: Tensor, members: Tensor, num_types: int, lines: int) -> None:
    """As `sort_by_type`. Without a type, `ptr` is left as it is."""
    if num_types > FEW_TYPES or lines > FEW_ROWS:
        return sort_by_type(types, ptr, members, num_types, lines)
    _LIST_TYPES(num_types, 1, (), (types, ptr, members), (lines,))


@Replay
def _build(ids: Any, counts: Tensor, view: View, rows: int | None, small: bool) -> tuple[Tensor]:
    given, edges = (*ids[0].unbind(), ids[1]), view.num_edges
    graph = counts.new_zeros(starts(view)[-1], dtype=torch.int32)
    arrays, sizes = unpack(graph, view), (edges, view.num_sources, view.num_targets)
    pointers = arrays.target_ptr, arrays.source_ptr, graph.new_empty(2 * edges) if small else None
    _lay_out_all(given, arrays[:3], pointers, counts, sizes)
    if small:
        starts_row = None if rows is None else graph.new_empty(edges)
        slots = *[getattr(arrays, name) for name in _SLOTS[:4]], starts_row
        _RANK(cdiv(edges, _RANKED.value), 1, (), (*given, *pointers, *slots), sizes)
    else:
        keys = sort_edges(arrays, view)
        starts_row = None if rows is None else changes(keys)
    if starts_row is not None and rows is not None:
        _list_all_rows(graph, view, arrays, starts_row, rows)
    return (graph,)


def prepare(raw: RawEdges, previous: Prepared | None) -> Prepared:
    """As the reference. Returns `previous` if it holds the same ids."""
    edge_index, edge_type, sources, targets = raw[:4]
    ids = edge_index.contiguous(), None if edge_type is None else edge_type.contiguous()
    hashed = block(2 * edge_index.shape[1], 2**32) if raw.rows else 0
    counts, facts = _take_survey(previous is None, *ids, previous, sources, targets, hashed)
    *extremes, rows, max_in, max_out, differs = facts.tolist()
    if previous is not None and not differs:
        return previous
    raw.check(extremes)
    view, small = raw.view(rows, extremes[5], max_in, max_out), max(max_in, max_out) <= SMALL_DEGREE
    (buffer,) = _build(raw.rows, ids, counts, view, rows if raw.rows else None, small)
    return buffer, view


@Replay
def _build_groups(index: Tensor, counts: Tensor, segments: int, small: bool) -> tuple[Tensor, ...]:
    given, sizes = (None, index, None), (index.shape[0], 0, segments)
    ptr = counts.new_empty(segments + 1, dtype=torch.int32)
    pointers = ptr, None, ptr.new_empty(sizes[0]) if small else None
    _lay_out_all(given, _NONE, pointers, counts, sizes)
    if not small:
        return ptr, narrow(index, segments).argsort(stable=True).int()
    slots = (members := ptr.new_empty(sizes[0])), None, None, None, None
    _RANK(cdiv(sizes[0], _RANKED.value), 1, (), (*given, *pointers, *slots), sizes)
    return ptr, members


def group(index: Tensor, limit: int, segments: int) -> Groups:
    """The targets' half of `prepare`."""
    index = index.contiguous()
    counts, facts = _take_survey(None, index, None, None, 0, segments, 0)
    _, lowest, _, _, highest, _, _, longest, _, _ = facts.tolist()
    if index.shape[0]:
        check_range("index", "id", lowest, highest, limit)
    if highest >= segments:
        return group_by_sorting(index, segments)
    return Groups(*_build_groups(None, index, counts, segments, longest <= SMALL_DEGREE), longest)  # type: ignore[call-arg]

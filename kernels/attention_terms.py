"""What each variant of attention reads of an edge, and the score that it makes of that.

Whatever meets a query or joins a sum has up to three *parts*, which are just more chunks:

- a head's slice of a line;
- *wide*, the whole message. `<q^h, (W k)^h>` is `<W_h^T q^h, k>`, so no key is formed;
- *narrow*, the edge's own features, whose map to the full width moves to the query in the same way.

The target's side of the last two has line `h * targets + v` for head `h` and target `v`.
"""

import triton
import triton.language as tl

from .dropout import drop
from .edges import Edge
from .launch import Matrix
from .slices import (
    Tile,
    added,
    column_of,
    inner,
    load_slice,
    load_whole,
    store_slice,
    store_whole,
    window,
)


@triton.jit
def load_parts(
    op: tl.tuple, parts: tl.tuple, target: tl.tensor, tile: Tile, live: tl.tensor
) -> tl.tuple:
    line = tile.head * op.segments + target
    chunks = load_slice(op, parts[0], target, tile, live)
    return chunks + load_whole(parts[1], line, tile, live) + load_whole(parts[2], line, tile, live)


@triton.jit
def store_parts(
    op: tl.tuple, parts: tl.tuple, target: tl.tensor, tile: Tile, live: tl.tensor, chunks: tl.tuple
) -> None:
    line = tile.head * op.segments + target
    size: tl.constexpr = tile.channel.shape[1]
    narrow: tl.constexpr = len(chunks) - (
        0 if parts[2] is None else (parts[2].width - 1) // size + 1
    )
    wide: tl.constexpr = narrow - (0 if parts[1] is None else (parts[1].width - 1) // size + 1)
    store_slice(op, parts[0], target, tile, live, chunks[:wide])
    store_whole(parts[1], line, tile, live, chunks[wide:narrow])
    store_whole(parts[2], line, tile, live, chunks[narrow:])


@triton.jit
def _read(
    op: tl.tuple, src: Matrix, line: tl.tensor, tile: Tile, live: tl.tensor, WIDE: tl.constexpr
) -> tl.tuple:
    return load_whole(src, line, tile, live) if WIDE else load_slice(op, src, line, tile, live)


@triton.jit
def _message(op: tl.tuple, edge: Edge, tile: Tile, live: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    """The edge's line of `key`, after dropout and with its residual."""
    key = _read(op, op.key, edge.line, tile, live, WIDE)
    if op.residual is not None:
        kept: tl.tuple = ()
        for chunk in tl.static_range(len(key)):
            if WIDE:
                column = column_of(tile, chunk)
            else:
                column, _, _ = window(op, tile, op.key.width, chunk)
            kept += (drop(key[chunk], op.seed, op.message_mask, edge.id, column),)
        key = added(kept, _read(op, op.residual, edge.source, tile, live, WIDE))
    return key


@triton.jit
def keys_of(op: tl.tuple, edge: Edge, tile: Tile, live: tl.tensor) -> tl.tuple:
    chunks = _message(op, edge, tile, live, op.projected)
    if op.edge_key is not None:
        table = load_slice(op, op.edge_key, edge.table, tile, live)
        chunks = table + chunks if op.projected else added(table, chunks)
    return chunks + load_whole(op.features, edge.table, tile, live)


@triton.jit
def values_of(op: tl.tuple, edge: Edge, tile: Tile, live: tl.tensor) -> tl.tuple:
    if op.value is None:
        chunks = _message(op, edge, tile, live, op.wide_values)
    else:
        chunks = load_slice(op, op.value, edge.line, tile, live)
    if op.edge_in_value:
        if op.edge_key is not None:
            chunks = added(chunks, load_slice(op, op.edge_key, edge.table, tile, live))
        chunks += load_whole(op.features, edge.table, tile, live)
    return chunks


@triton.jit
def leaky_slope(joined: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    return tl.where(joined > 0, 1.0, tl.full((), SLOPE, joined.dtype))


@triton.jit
def score_of(
    op: tl.tuple, query: tl.tuple, weight: tl.tuple, keys: tl.tuple
) -> tuple[tl.tensor, tl.tuple]:
    """The score, and its *slopes*: its derivatives by the query, then by GATv2's vector `weight`.

    The first leave out their constant factor, the scale or that vector.
    """
    if op.additive:
        slopes: tl.tuple = ()
        joined, active = added(query, keys), slopes
        for chunk in tl.static_range(len(keys)):
            slopes += (leaky_slope(joined[chunk], op.slope),)
            active += (joined[chunk] * slopes[chunk],)
        if op.score_weight is None:
            score = active[0]
        else:
            score, slopes = inner(weight, active), slopes + active
    else:
        score, slopes = inner(query, keys) * op.scale, keys
    return score, slopes

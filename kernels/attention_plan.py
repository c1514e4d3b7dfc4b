"""The tiles, constants and matrices of attention's launches, for each variant and width."""

from typing import Any, NamedTuple

import torch

from ..core.precision import accumulator
from ..reference.dropout import ATTENTION_STREAM, MESSAGE_STREAM
from ..reference.segment_attention import ADDITIVE, PROJECTED
from .attention_by_line import attention_by_line
from .attention_walk import SCALARS, attend
from .dropout import mask_of
from .edges import reading
from .launch import Columns, plan
from .message_sums import Layout, MessageSums
from .segments import Walk
from .slices import Tiling, tiling
from .tiles import cdiv, options


class Shape(NamedTuple):
    """All that a plan depends on."""

    score: int
    heads: int
    width: int
    value: bool  # whether there is one beside the key
    value_width: int
    features: int  # of a narrow table, else 0
    table: bool  # whether there is one of full width
    score_weight: bool
    wide_values: bool
    edge_in_value: bool
    strides: tuple[int, ...]  # of the query, the key and the value, and then of their gradients
    lines: int
    drop_loops: int
    dtype: torch.dtype
    scale: float
    slope: float
    dropout: float
    message_dropout: float


class Step(NamedTuple):
    launch: Walk
    scratch: int  # its width


class Plan(NamedTuple):
    forward: Step
    by_target: Step
    by_line: Step
    by_projected_line: Step  # stops at the keys `W k`, so it reads no wide query
    sums: MessageSums
    stretch: int  # keeps the scratch, which has a line for each head, in proportion to the edges


@plan
def plan_for(shape: Shape) -> Plan:
    heads, width, features, strides = shape.heads, shape.width, shape.features, shape.strides
    projected, additive = shape.score == PROJECTED, shape.score == ADDITIVE
    logits = additive and not shape.score_weight  # GAT's keys: one number for each head
    constants: dict[str, Any] = {
        **reading(shape.lines, shape.drop_loops),
        **{name: getattr(shape, name) for name in ("scale", "slope", "wide_values", "value_width")},
        "additive": additive,
        "projected": projected,
        "edge_in_value": shape.edge_in_value,
        "weight_mask": mask_of(shape.dropout, ATTENTION_STREAM),
        "message_mask": mask_of(shape.message_dropout, MESSAGE_STREAM),
    }

    def parts(name: str, sliced: int | Columns) -> dict[str, int | Columns]:
        return {name: sliced, f"wide_{name}": width, f"narrow_{name}": features}

    common: dict[str, int | Columns] = {
        "key": Columns(width, strides[1]),
        "value": Columns(shape.value_width, strides[2]),
        "edge_key": width,
        "features": features,
        "residual": width,
        "score_weight": width,
        **parts("query", Columns(width, strides[0])),
        **parts("grad", shape.value_width),
        "terms": 2 * heads,
    }

    def statistics(stride: int) -> dict[str, int | Columns]:
        names = enumerate(("peak", "inverse_sum", "mean"))
        return {name: Columns(heads, stride, at * heads % stride) for at, name in names}

    def tiled(tiles: Tiling) -> dict[str, Any]:
        return {**constants, **tiles._asdict(), "key_block": 1 if logits else tiles.block}

    # The widths of the three parts.
    keys = width * (shape.table or not projected), width * projected, features
    wide, narrow = width * shape.wide_values, features * shape.edge_in_value
    values = shape.value_width * (not wide), wide, narrow
    tiles = tiling(heads, shape.dtype, *[keys, values][logits:])

    def over_targets(backward: bool, slopes: int, sums: int) -> Step:
        scratch = SCALARS + (2 * slopes + sums) * (1 if logits and backward else tiles.block)
        matrices = common | statistics(3 * heads if backward else heads)
        matrices |= parts("out", shape.value_width) | parts("d_query", Columns(width, strides[3]))
        matrices |= {"shares": width, "grad_weights": heads, "scores": heads, "scratch": scratch}
        fixed = tiled(tiles) | {"backward": backward, "slopes": slopes, "sums": sums}
        names = matrices, ["seed"], ["last_table"], fixed
        return Step(Walk(attend, tiles.lines, 1, *names, heads, **options(tiles.warps)), scratch)

    slopes = 1 if logits else tiles.chunks(*keys) * (1 + shape.score_weight)
    forward = over_targets(False, 0, tiles.chunks(*values))
    by_target = over_targets(True, slopes, tiles.chunks(0, wide, narrow))

    sliced = [(width,), (shape.value_width,)][logits:]
    tiles = tiling(heads, shape.dtype, *sliced, apart=True)
    chunks = max(tiles.chunks(*widths) for widths in sliced)
    count, table = max(heads * chunks, cdiv(features, tiles.block)), features or width
    matrices = common | statistics(3 * heads)
    matrices |= {"d_key": Columns(width, strides[4]), "to_residual": width}
    matrices |= {"to_table": table, "own_table": table}
    matrices |= {
        "d_value": Columns(shape.value_width, strides[5]),
        "scratch": 3 * count * tiles.block,
    }
    sizes = ["listed", "first_self", "own_lines", "targets"]

    def over_lines(by_product: bool) -> Step:
        fixed = tiled(tiles) | {"parts": count, "chunks": chunks}
        fixed |= {"projected": projected and not by_product, "own_value": shape.value or by_product}
        stand_ins = {"d_key": width, "d_value": matrices["d_value" if shape.value else "d_key"]}
        names = matrices | stand_ins if by_product else matrices, ["seed"], sizes, fixed
        walk = Walk(attention_by_line, tiles.lines, 1, *names, count, **options(1))
        return Step(walk, 3 * count * tiles.block)

    by_source, by_table = (Layout(Columns(size, size), size) for size in (width, table))
    sums = MessageSums(shape.lines, accumulator(shape.dtype), by_source, by_table)
    stretch = cdiv(heads, 4) if projected else 1
    return Plan(forward, by_target, over_lines(False), over_lines(True), sums, stretch)

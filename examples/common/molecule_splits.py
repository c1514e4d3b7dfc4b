"""Splits a table's rows so that no molecule is in two splits."""

import random
from argparse import Namespace
from collections.abc import Callable, Hashable

from common.datasets import SPLITS
from common.smiles_table import LeftOut, Row
from common.training import Splits

Parts = list[list[Row]]  # train, valid and test


def split_rows(
    rows: list[Row], args: Namespace, group: Callable[[Row], Hashable] = lambda row: row.identity
) -> Parts:
    if args.split_column:
        return [[row for row in rows if row.split == split] for split in SPLITS]
    # In the order of their SMILES, so that the order of the rows does not matter.
    groups = list(dict.fromkeys(map(group, sorted(rows, key=lambda row: row.smiles))))
    if len(groups) < 10:
        raise SystemExit(f"{len(groups)} different molecules are too few to hold any out")
    random.Random(args.seed).shuffle(groups)
    parts = [set(part) for part in Splits.cut(groups, held_out=0.1)]
    return [[row for row in rows if group(row) in part] for part in parts]


def repeats_across_splits(parts: Parts) -> list[list[LeftOut]]:
    """For each split, the rows whose molecule is in an earlier one."""
    first: dict[bytes, tuple[str, int]] = {}
    repeats: list[list[LeftOut]] = []
    for split, part in zip(SPLITS, parts, strict=True):
        repeats.append([])
        for row in part:
            home, number = first.setdefault(row.identity, (split, row.number))
            if home != split:
                reason = f"in {split}, but the same molecule is in {home} (row {number})"
                repeats[-1].append(LeftOut(row.number, row.written, reason))
    return repeats


def without(rows: list[Row], left_out: list[LeftOut]) -> list[Row]:
    numbers = {row.number for row in left_out}
    return [row for row in rows if row.number not in numbers]

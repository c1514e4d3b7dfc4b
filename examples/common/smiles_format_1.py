"""Rebuilds the rows and the split of a smiles.py run that began in checkpoint format 1.

Read and split like a new run, such a run would be tested on molecules that it has trained on.
"""

import math
from argparse import Namespace

import pandas as pd
import torch

from common.molecule_splits import Parts, repeats_across_splits, split_rows, without
from common.run_folders import CannotResume, Checkpoint
from common.smiles_table import LeftOut, Row, Table, read_table
from common.targets import Targets

NOT_IN_RUN = "this run began without its CXSMILES rows"


def _plain_numbers(cells: dict[int, str], args: Namespace) -> Targets:
    texts = (text.replace(args.decimal, ".").replace("−", "-") for text in cells.values())
    numbers = zip(cells, (float(pd.to_numeric(text, "coerce")) for text in texts), strict=True)
    return Targets({row: value for row, value in numbers if math.isfinite(value)}, False)


def _can_be_scored(part: list[Row], binary: bool) -> bool:
    return len({row.target for row in part}) >= (2 if binary else 1)


def _fits_the_files(checkpoint: Checkpoint, parts: Parts, binary: bool) -> bool:
    """Format 1 has no digest of its data, but these traces of it."""
    weights = checkpoint.state["model"]
    if binary == ("mean" in weights) or not all(_can_be_scored(part, binary) for part in parts):
        return False
    if not binary:
        targets = torch.tensor([row.target for row in parts[0]])
        found = torch.stack([targets.mean(), targets.std(correction=0)])
        stored = torch.stack([weights["mean"], weights["std"]])
        if not (found - stored).abs().max() <= 1e-6 * stored.abs().max():
            return False
    results, path = checkpoint.results(), checkpoint.folder / "test_predictions.csv"
    if results is None or not path.exists():
        return True
    tested = pd.read_csv(path, keep_default_na=False, float_precision="round_trip")
    same_test = tested[["smiles", "target"]].values.tolist() == [[*row[1:3]] for row in parts[2]]
    return same_test and results.get("molecules") == sum(map(len, parts))


def rebuild(checkpoint: Checkpoint, args: Namespace) -> tuple[Table, Parts]:
    rows, left_out, _ = read_table(args, _plain_numbers)
    left_out += [LeftOut(r.number, r.written, NOT_IN_RUN) for r in rows if r.written.split()[1:]]
    rows = without(rows, left_out)
    binary = all(row.target in (0, 1) for row in rows)
    parts = split_rows(rows, args, group=lambda row: row.smiles)
    if "data" not in checkpoint.state and not _fits_the_files(checkpoint, parts, binary):
        raise CannotResume(checkpoint.folder, "the data changed")

    # The validation rows must stay, or the epochs' scores could not be compared.
    _, in_valid, in_test = repeats_across_splits(parts)
    if in_valid or in_test:
        print(
            f"In this run's split, {len(in_valid):,} validation and {len(in_test):,} test rows "
            "repeat a molecule of an earlier split, which flatters its scores. A new run has none."
        )
    if not _can_be_scored(without(parts[2], in_test), binary):
        print("Too few test rows would remain without the repeats, so the test score counts them.")
        in_test = []
    table = Table(without(rows, in_test), sorted(left_out + in_test), binary)
    return table, [without(part, in_test) for part in parts]

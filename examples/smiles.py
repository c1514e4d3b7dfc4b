"""Trains ResRGAT on your own CSV file of SMILES strings and targets.

Then `smiles.py NEW.csv --predict RUN` predicts another file; add --help for its options.
"""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from common import smiles_format_1
from common.csv_files import write_csv
from common.datasets import SPLITS
from common.encoders import add_model_options
from common.molecule_splits import Parts, repeats_across_splits, split_rows, without
from common.objectives import BinaryClassification, Objective, Regression
from common.options import make_parser, parse
from common.run_folders import LEFT_OUT, find_checkpoint, next_folder
from common.smiles_model import Rescaled, build_model, predictions
from common.smiles_prediction import SHOWN_ROWS, predict, prediction_parser
from common.smiles_table import Table, add_table_options, read_table
from common.training import Results, Splits, fit, make_loaders, write_results


def read_without_leaks(args: Namespace) -> Table:
    """A molecule that --split-column puts in several splits stays in the first."""
    table = read_table(args)
    if not args.split_column:
        return table
    repeats = [row for part in repeats_across_splits(split_rows(table.rows, args)) for row in part]
    return Table(without(table.rows, repeats), sorted(table.left_out + repeats), table.binary)


def describe(table: Table) -> None:
    print(f"Read {len(table.rows):,} molecules; {len(table.left_out):,} rows are left out.")
    for row in table.left_out[:SHOWN_ROWS]:
        print(f"  row {row.number}: {row.reason}: {row.smiles[:60]}")
    if not table.rows:
        raise SystemExit("The file has no readable row")
    targets = pd.Series([row.target for row in table.rows])
    print(
        f"{'Classification' if table.binary else 'Regression'}: targets from {targets.min():g} "
        f"to {targets.max():g}, mean {targets.mean():g}."
    )
    if not table.binary and targets.nunique() == 2:
        print(f"If these two values are classes, pass --positive={targets.max():g}.")


def list_left_out(table: Table, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / LEFT_OUT, ["row", "smiles", "reason"], table.left_out)
    if table.left_out:
        print(f"The rows that are left out are listed in {folder / LEFT_OUT}")


def check_parts(parts: Parts, binary: bool) -> None:
    for split, part in zip(SPLITS, parts, strict=True):
        if not part:
            raise SystemExit(
                f"The {split} split has no readable row with a molecule that the others lack"
            )
        if (binary or split == "train") and len({row.target for row in part}) < 2:
            raise SystemExit(
                f"Every target in the {split} split is {part[0].target:g}, but it needs two "
                "different ones. Add rows, change --seed or give a --split-column."
            )
    targets = torch.tensor([row.target for part in parts for row in part], dtype=torch.float64)
    spread, rounding = targets.std(), (targets.float() - targets).abs().max()
    if not (1e-30 < spread < 1e30 and rounding < 0.01 * spread):
        raise SystemExit(
            f"Targets from {targets.min():.12g} to {targets.max():.12g} do not fit float32. "
            "Subtract a constant, change their unit or take their logarithm."
        )


def train(name: str, table: Table, parts: Parts, args: Namespace, rescale_loss: bool) -> Results:
    splits = Splits(*([row.graph for row in part] for part in parts))
    loaders = make_loaders(splits, args.batch_size)
    model = build_model(args)
    objective: Objective = BinaryClassification()
    if not table.binary:
        targets = torch.tensor([row.target for row in parts[0]], dtype=torch.float64)
        model = Rescaled(model, targets)
        objective = Regression(unit=model.std.item() if rescale_loss else 1.0)

    def list_test(folder: Path, results: Results) -> None:
        values = predictions(model, loaders.test, args.device)
        rows = ((*row[:3], value) for row, value in zip(parts[2], values, strict=True))
        write_csv(folder / "test_predictions.csv", ["row", "smiles", "target", "prediction"], rows)
        results.update(counts(table))

    return fit(name, model, loaders, objective, args, partial(list_left_out, table), list_test)


def counts(table: Table) -> Results:
    return {"molecules": len(table.rows), "unreadable": len(table.left_out)}


def main(argv: list[str] | None = None) -> Results:
    argv = sys.argv[1:] if argv is None else argv
    if any(word.partition("=")[0] == "--predict" for word in argv):
        return predict(parse(prediction_parser(), argv))
    parser = make_parser(__doc__)
    add_table_options(parser)
    add_model_options(parser)
    parser.add_argument("--check", action="store_true", help="only read the file and report")
    parser.set_defaults(width=64, heads=8, layers=4, batch_size=64, epochs=30, lr=2e-3)
    args = parse(parser, argv)

    name = f"smiles-{args.file.name.partition('.')[0]}"
    checkpoint = None if args.check else find_checkpoint(name, args)
    if checkpoint and checkpoint.begun_in_format == 1:
        table, parts = smiles_format_1.rebuild(checkpoint, args)
        describe(table)
        return train(name, table, parts, args, rescale_loss=False)

    table = read_without_leaks(args)
    try:
        describe(table)
        if not args.check:
            parts = split_rows(table.rows, args)
            check_parts(parts, table.binary)
    except SystemExit:
        list_left_out(table, next_folder(name, args))  # these rows may be the cause
        raise
    if not args.check:
        return train(name, table, parts, args, rescale_loss=True)
    list_left_out(table, next_folder(name, args))
    write_results(counts(table), args.results)
    return counts(table)


if __name__ == "__main__":
    main()

"""Trains ResRGAT on your own CSV file of SMILES strings and targets."""

import random
from argparse import Namespace
from pathlib import Path

import pandas as pd
import torch
from common.datasets import SPLITS
from common.encoders import add_model_options, build_encoder
from common.molecule_model import MoleculeModel
from common.objectives import BinaryClassification, Regression
from common.options import make_parser, parse
from common.smiles_table import Row, Unreadable, add_table_options, read_table
from common.training import Results, Splits, fit, make_loaders, run_folder, write_results
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.utils.smiles import e_map, x_map

SHOWN_ROWS = 10


class Rescaled(nn.Module):
    """Lets the network work near 0 and 1 whatever the unit of the targets."""

    def __init__(self, model: nn.Module, targets: Tensor) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = nn.Buffer(targets.mean()), nn.Buffer(targets.std(correction=0))

    def forward(self, batch: Batch) -> Tensor:
        return self.mean + self.std * self.model(batch)


def report_unreadable(unreadable: list[Unreadable], path: Path) -> None:
    for row in unreadable[:SHOWN_ROWS]:
        print(f"  row {row.number}: {row.reason}: {row.smiles[:60]}")
    if len(unreadable) > SHOWN_ROWS:
        print(f"  ... all are listed in {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(unreadable, columns=["row", "smiles", "reason"]).to_csv(path, index=False)


def split_rows(rows: list[Row], args: Namespace) -> list[list[Row]]:
    if args.split_column:
        return [[row for row in rows if row.split == split] for split in SPLITS]
    # By molecule, so that a repeated one is never both trained and tested on.
    molecules = sorted({row.smiles for row in rows})
    random.Random(args.seed).shuffle(molecules)
    parts = [set(part) for part in Splits.cut(molecules, held_out=0.1)]
    return [[row for row in rows if row.smiles in part] for part in parts]


def check_parts(parts: list[list[Row]], binary: bool) -> None:
    for split, part in zip(SPLITS, parts, strict=True):
        if not part:
            raise SystemExit(f"No readable row is in the {split} split")
        if binary and len({row.target for row in part}) < 2:
            raise SystemExit(
                f"Every target in the {split} split is {part[0].target:g}, but classification "
                "needs both classes. Add rows, change --seed or give a --split-column."
            )


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_table_options(parser)
    add_model_options(parser)
    parser.add_argument("--check", action="store_true", help="only read the file and report")
    parser.set_defaults(width=64, heads=8, layers=4, batch_size=64, epochs=30, lr=2e-3)
    args = parse(parser, argv)

    name = f"smiles-{args.file.name.partition('.')[0]}"
    folder = run_folder(name, args)
    rows, unreadable = read_table(args)
    print(f"Read {len(rows):,} molecules; {len(unreadable):,} rows could not be read.")
    report_unreadable(unreadable, folder / "unreadable.csv")
    if not rows:
        raise SystemExit(f"{args.file} has no readable row")
    targets = pd.Series([row.target for row in rows])
    binary = bool(targets.isin([0, 1]).all())
    print(
        f"{'Classification' if binary else 'Regression'}: targets from {targets.min():g} "
        f"to {targets.max():g}, mean {targets.mean():g}."
    )
    counts = {"molecules": len(rows), "unreadable": len(unreadable)}
    if args.check:
        write_results(counts, args.results)
        return counts

    parts = split_rows(rows, args)
    check_parts(parts, binary)
    splits = Splits(*([row.graph for row in part] for part in parts))
    loaders = make_loaders(splits, args.batch_size)
    encoder = build_encoder(args, len(e_map["bond_type"]), repeats=1)
    model: nn.Module = MoleculeModel([len(kinds) for kinds in x_map.values()], args.width, encoder)
    if not binary:
        model = Rescaled(model, torch.tensor([row.target for row in parts[0]]))
    results = fit(name, model, loaders, BinaryClassification() if binary else Regression(), args)
    write_results(results | counts, folder / "results.json", args.results)

    with torch.no_grad():
        output = torch.cat([model(batch.to(args.device)) for batch in loaders.test])
    table = pd.DataFrame([row[:3] for row in parts[2]], columns=["row", "smiles", "target"])
    table["prediction"] = (output.sigmoid() if binary else output).tolist()
    table.to_csv(folder / "test_predictions.csv", index=False)
    return results | counts


if __name__ == "__main__":
    main()

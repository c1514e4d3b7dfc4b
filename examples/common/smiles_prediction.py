"""Predicts the molecules of a CSV file with a finished run of smiles.py.

The result has the file's rows and columns in their order, with `row`, `prediction` and `problem`.
"""

import itertools
import json
import pickle
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import resrgat_fast as rf
from common.csv_files import add_csv_options, column, read_cells, write_csv
from common.options import positive_int, typed_text
from common.run_folders import CHECKPOINT, MODEL, RESULTS
from common.smiles_model import Rescaled, build_model, predictions
from common.smiles_table import read_molecule
from common.training import Results

SHOWN_ROWS = 10


def prediction_parser() -> ArgumentParser:
    parser = ArgumentParser(description=__doc__)
    add_csv_options(parser)
    add = parser.add_argument
    add("--predict", type=Path, required=True, metavar="RUN", help="a finished run's folder")
    add("--predictions", type=Path, help="a new file (default: NAME-predictions.csv, here)")
    add("--smiles-column", type=typed_text, help="column of SMILES strings (default: the run's)")
    add("--device", default="cpu", help="cpu, cuda, cuda:1, ...")
    add("--batch-size", type=positive_int, default=256, help="molecules at a time")
    parser.set_defaults(seed=0, results=None)  # which `parse` reads
    return parser


def load_run(folder: Path) -> tuple[nn.Module, Namespace]:
    """The model and its settings. These two files are the same in every format."""
    if not (folder / MODEL).is_file() or not (folder / RESULTS).is_file():
        if (folder / CHECKPOINT).is_file():
            raise SystemExit(
                f"{folder} has not finished. Add --resume to the command that began it."
            )
        raise SystemExit(f"--predict {folder} is not a run's folder, with {MODEL} and {RESULTS}")
    try:
        settings = Namespace(**json.loads((folder / RESULTS).read_bytes())["settings"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"{folder / RESULTS} is damaged ({error!r})") from None
    if "smiles_column" not in settings:
        raise SystemExit(f"{folder} is not a run of smiles.py")
    model = build_model(settings)
    try:
        weights = torch.load(folder / MODEL, map_location="cpu", weights_only=True)
        if "mean" in weights:
            model = Rescaled(model, torch.zeros(1))
        model.load_state_dict(weights)
    except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError):
        raise SystemExit(f"{folder / MODEL} is damaged, or is not this run's model") from None
    return model.eval(), settings


def _output_path(args: Namespace) -> Path:
    path = args.predictions or Path(f"{args.file.name.partition('.')[0]}-predictions.csv")
    if path.exists():
        raise SystemExit(
            f"{path} exists already. Remove it, or name a new file with --predictions."
        )
    if not path.parent.is_dir():
        raise SystemExit(f"--predictions {path}: there is no folder {path.parent}")
    return path


def _new_name(name: str, header: list[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in map(str.casefold, header))


def predict(args: Namespace) -> Results:
    model, settings = load_run(args.predict)
    model.to(args.device)
    name = args.smiles_column or settings.smiles_column
    cells, path = read_cells(args, name), _output_path(args)
    smiles = column(cells, name, "--smiles-column")

    values: dict[int, float] = {}
    problems: dict[int, str] = {}
    for start in tqdm(range(0, len(smiles), args.batch_size), "predicting", unit="batch"):
        graphs = {}
        for number, written in smiles.iloc[start : start + args.batch_size].items():
            try:
                graphs[number] = read_molecule(written)[1]
            except ValueError as error:
                problems[number] = str(error)
        if graphs:
            batch = rf.Collate()(list(graphs.values()))
            values.update(zip(graphs, predictions(model, [batch], args.device), strict=True))

    for number, problem in itertools.islice(problems.items(), SHOWN_ROWS):
        print(f"  row {number}: {problem}: {smiles[number][:60]}")
    if not values:
        raise SystemExit("The file has no readable row")
    header = cells.iloc[0].tolist()
    first, *last = (_new_name(name, header) for name in ("row", "prediction", "problem"))
    rows = cells.iloc[1:].itertuples(name=None)
    try:
        write_csv(
            path,
            [first, *header, *last],
            ((*row, values.get(row[0], ""), problems.get(row[0], "")) for row in rows),
        )
    except OSError as error:
        raise SystemExit(f"Cannot write {path}: {error.strerror}") from None
    meaning = "" if isinstance(model, Rescaled) else "the probability of class 1 of "
    print(
        f"Predicted {meaning}{settings.target} for {len(values):,} molecules; {len(problems):,} "
        f"rows are unreadable. All rows are in {path}"
    )
    return {"molecules": len(values), "unreadable": len(problems), "file": str(path)}

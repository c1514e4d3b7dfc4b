"""Reads a CSV file of SMILES strings and targets."""

import csv
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from rdkit import Chem, rdBase
from torch_geometric.data import Data
from torch_geometric.utils.smiles import from_rdmol

from common.datasets import SPLITS, molecule

SPLIT_NAMES = {name: name for name in SPLITS} | {"val": "valid", "validation": "valid"}
LAYOUT_HINT = "If the header is not the first row, pass --skip-rows; see also --separator."


class Row(NamedTuple):
    number: int  # as a spreadsheet counts rows, from 1
    smiles: str  # canonical
    target: float
    split: str
    graph: Data


class Unreadable(NamedTuple):
    number: int
    smiles: str
    reason: str


def add_table_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("table").add_argument
    add("file", type=Path, help="CSV with a header row; may be compressed (.gz, .zip, ...)")
    add("--target", required=True, help="column of numbers; only 0 and 1 means classification")
    add("--smiles-column", default="smiles", help="column of SMILES strings")
    add("--split-column", help="column of train, valid and test; without it, 80/10/10 at random")
    add("--separator", help="between fields; without it, taken from the header")
    add("--decimal", choices=[".", ","], default=".", help="decimal mark of the targets")
    add("--skip-rows", type=int, default=0, help="rows above the header")
    add("--encoding", default="utf-8-sig", help="of the file")


def _read_cells(args: Namespace) -> pd.DataFrame:
    """Every cell as stripped text, the header included, indexed by row number."""
    try:
        cells = pd.read_csv(
            args.file,
            sep=args.separator,
            engine="python",
            encoding=args.encoding,
            skiprows=args.skip_rows,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except UnicodeError as error:
        raise SystemExit(f"{args.file}: {error}. Name its encoding with --encoding.") from None
    except (OSError, EOFError, LookupError) as error:
        raise SystemExit(f"Cannot read {args.file}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise SystemExit(f"{args.file} is not a regular table: {error}. {LAYOUT_HINT}") from None
    cells.index += args.skip_rows + 1
    cells = cells.fillna("").map(str.strip)
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise SystemExit(f"{args.file} is empty")
    return cells


def _column(cells: pd.DataFrame, name: str, option: str) -> pd.Series:
    header = cells.iloc[0]
    matches = header.index[header == name]
    if len(matches) == 0:
        matches = header.index[header.str.casefold() == name.casefold()]
    if len(matches) != 1:
        raise SystemExit(
            f"{option} needs one column named {name!r}, but row {header.name} has "
            f"{header.tolist()}. {LAYOUT_HINT}"
        )
    return cells[matches[0]].iloc[1:]


def _parse_target(text: str, number: int, decimal: str) -> float:
    other_mark = "," if decimal == "." else "."
    if other_mark in text and any(map(str.isdigit, text)):
        # Leaving such rows out would keep only the whole numbers, so this stops the run.
        raise SystemExit(
            f"Row {number}: the target {text!r} has a {other_mark!r}. If that is its decimal "
            f"mark, pass --decimal {other_mark}; if it groups digits, remove it."
        )
    value = pd.to_numeric(text.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"), "coerce")
    if not math.isfinite(value):
        raise ValueError(f"the target {text!r} is not a number" if text else "no target")
    return float(value)


def _parse_smiles(text: str) -> Chem.Mol:
    if not text:
        raise ValueError("no SMILES")
    # RDKit would drop what follows a space, and some other characters, without a word.
    if not text.isascii() or len(text.split()) > 1:
        raise ValueError("the SMILES has a space or a character outside ASCII")
    if text.startswith("**") and text.endswith("**"):
        raise ValueError("the SMILES is wrapped in **, which would be read as four wildcard atoms")
    with rdBase.BlockLogs():
        if (mol := Chem.MolFromSmiles(text)) is not None:
            return mol
        if (mol := Chem.MolFromSmiles(text, sanitize=False)) is not None:
            Chem.SanitizeMol(mol)  # raises a ValueError that gives the chemical reason
    raise ValueError("not valid SMILES")


def _to_graph(mol: Chem.Mol, target: float) -> Data:
    try:
        graph = from_rdmol(mol)
    except ValueError as error:
        raise ValueError(f"an atom or bond has a feature that PyG lacks ({error})") from None
    return molecule(graph.x, graph.edge_index, graph.edge_attr, torch.tensor(target))


def read_table(args: Namespace) -> tuple[list[Row], list[Unreadable]]:
    cells = _read_cells(args)
    columns = pd.DataFrame(
        {
            "smiles": _column(cells, args.smiles_column, "--smiles-column"),
            "target": _column(cells, args.target, "--target"),
            "split": args.split_column and _column(cells, args.split_column, "--split-column"),
        }
    )
    rows, unreadable = [], []
    for number, smiles, text, split in columns.fillna("").itertuples():
        try:
            mol = _parse_smiles(smiles)
            target = _parse_target(text, number, args.decimal)
            if args.split_column and split.lower() not in SPLIT_NAMES:
                raise ValueError(f"the split {split!r} is not train, valid or test")
            split = SPLIT_NAMES.get(split.lower(), "")
            rows.append(Row(number, Chem.MolToSmiles(mol), target, split, _to_graph(mol, target)))
        except ValueError as error:
            unreadable.append(Unreadable(number, smiles, str(error)))
    return rows, unreadable

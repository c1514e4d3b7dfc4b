"""Reads a table of SMILES strings and targets."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import NamedTuple

import torch
from rdkit import Chem, rdBase
from torch_geometric.data import Data
from torch_geometric.utils.smiles import from_rdmol

from common.csv_files import add_csv_options, column, read_cells
from common.datasets import SPLITS, molecule
from common.molecule_identity import identity
from common.options import typed_text
from common.targets import Targets, add_target_options, read_targets

SPLIT_NAMES = {name: name for name in SPLITS} | {"val": "valid", "validation": "valid"}
SMILES = re.compile(r"([!-~]+)(?:\s+(\|[ -~]*\|))?")  # and CXSMILES's extension


class Row(NamedTuple):
    number: int  # as a spreadsheet counts rows, from 1
    smiles: str  # canonical
    target: float
    split: str
    graph: Data
    written: str  # the SMILES in the file
    identity: bytes


class LeftOut(NamedTuple):
    number: int
    smiles: str
    reason: str


class Table(NamedTuple):
    rows: list[Row]
    left_out: list[LeftOut]
    binary: bool


def add_table_options(parser: ArgumentParser) -> None:
    add_csv_options(parser)
    add_target_options(parser)
    add = parser.add_argument_group("molecules").add_argument
    add("--smiles-column", type=typed_text, default="smiles", help="column of SMILES strings")
    add("--split-column", type=typed_text, help="column of train, valid and test; else 80/10/10")


def _parse_smiles(text: str) -> Chem.Mol:
    if not text:
        raise ValueError("no SMILES")
    # RDKit would drop what follows a space, and some other characters, without a word.
    if not (match := SMILES.fullmatch(text)):
        raise ValueError("the SMILES has a space or a character outside ASCII")
    if text.startswith("**") and text.endswith("**"):
        raise ValueError("the SMILES is wrapped in **, which would be read as four wildcard atoms")
    text = " ".join(filter(None, match.groups()))
    with rdBase.BlockLogs():
        if (mol := Chem.MolFromSmiles(text)) is not None:
            return mol
        if (mol := Chem.MolFromSmiles(text, sanitize=False)) is not None:
            Chem.SanitizeMol(mol)  # raises a ValueError that gives the chemical reason
    raise ValueError("not valid SMILES")


def read_molecule(text: str) -> tuple[Chem.Mol, Data]:
    """The graph's target is 0. A `ValueError` says why the text cannot be read."""
    mol = _parse_smiles(text)
    try:
        graph = from_rdmol(mol)
    except ValueError as error:
        raise ValueError(f"an atom or bond has a feature that PyG lacks ({error})") from None
    return mol, molecule(graph.x, graph.edge_index, graph.edge_attr, torch.zeros(1))


def read_table(
    args: Namespace, read_targets: Callable[[dict[int, str], Namespace], Targets] = read_targets
) -> Table:
    cells = read_cells(args, args.smiles_column)
    smiles = column(cells, args.smiles_column, "--smiles-column").to_dict()
    texts = column(cells, args.target, "--target").to_dict()
    splits = column(cells, args.split_column, "--split-column") if args.split_column else {}

    molecules, left_out = {}, []
    for number, written in smiles.items():
        try:
            mol, graph = read_molecule(written)
            if args.split_column and splits[number].lower() not in SPLIT_NAMES:
                raise ValueError(f"the split {splits[number]!r} is not train, valid or test")
            molecules[number] = Chem.MolToSmiles(mol), graph, identity(mol)
        except ValueError as error:
            left_out.append(LeftOut(number, written, str(error)))

    # Only rows with a molecule count here, so that a footer cannot change the task.
    targets = read_targets({number: texts[number] for number in molecules}, args)
    rows = []
    for number, (canonical, graph, key) in molecules.items():
        if (target := targets.values.get(number)) is None:
            text = texts[number]
            reason = f"the target {text!r} is not a number or a label" if text else "no target"
            left_out.append(LeftOut(number, smiles[number], reason))
            continue
        graph.y = torch.tensor([target], dtype=torch.float32)
        split = SPLIT_NAMES.get(splits.get(number, "").lower(), "")
        rows.append(Row(number, canonical, target, split, graph, smiles[number], key))
    return Table(rows, sorted(left_out), targets.binary)

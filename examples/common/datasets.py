"""ZINC, MolHIV and Cora, from a folder of NumPy archives or through PyG and OGB."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import datasets
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from common.objectives import UNLABELLED, BinaryClassification, Objective, Regression
from common.training import Splits

SPLITS = ("train", "valid", "test")


class Molecules(NamedTuple):
    """Graphs with categorical `x` and `edge_attr`, whose first column is `edge_type`."""

    splits: Splits
    atom_sizes: list[int]  # number of categories in each column
    bond_sizes: list[int]
    bond_names: dict[int, str]  # the types that occur
    objective: Objective


def add_data_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, help="folder of .npz archives, in place of a download")
    add("--root", type=Path, default=Path("data"), help="where PyG and OGB keep their downloads")


def read_arrays(path: Path, *required: str) -> dict[str, Tensor]:
    if not path.is_file():
        raise SystemExit(f"--data must be a folder with {path.name}, but {path} does not exist")
    with np.load(path) as archive:
        if missing := {"edge_index", "edge_type", "node_ptr", *required} - set(archive):
            raise SystemExit(f"{path} lacks the arrays {', '.join(sorted(missing))}")
        arrays = {name: torch.from_numpy(array) for name, array in archive.items()}
    # Archives use narrow integers, which would overflow when graphs are batched.
    return {name: a.float() if a.is_floating_point() else a.long() for name, a in arrays.items()}


def read_labelled(path: Path, required: Sequence[str] = ("x", "edge_ptr")) -> dict[str, Tensor]:
    """An archive with targets, and their splits."""
    arrays = read_arrays(path, "y", *SPLITS, *required)
    listed = torch.cat([arrays[split].unique() for split in SPLITS]) % len(arrays["y"])
    indices, counts = listed.unique(return_counts=True)
    if repeated := indices[counts > 1].tolist():
        raise SystemExit(f"{path} has the index {repeated[0]} in two of train, valid and test")
    return arrays


def molecule(x: Tensor, edge_index: Tensor, edge_attr: Tensor, y: Tensor) -> Data:
    edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
    return Data(x, edge_index, edge_attr, y.float().view(1), edge_type=edge_attr[:, 0])


def _archived_molecules(path: Path) -> Splits:
    arrays = read_labelled(path)
    nodes, edges = (arrays[name].diff().tolist() for name in ("node_ptr", "edge_ptr"))
    graphs = list(
        map(
            molecule,
            arrays["x"].split(nodes),
            arrays["edge_index"].split(edges, dim=1),
            arrays.get("edge_attr", arrays["edge_type"]).split(edges),
            arrays["y"],
        )
    )
    return Splits(*([graphs[i] for i in arrays[split].tolist()] for split in SPLITS))


def _library_molecules(*parts: Any) -> Splits:
    return Splits(*([molecule(g.x, g.edge_index, g.edge_attr, g.y) for g in p] for p in parts))


def ogb_dataset(name: str, root: Path) -> Any:
    # Importing ogb asks PyPI for its newest version, unless this import fails.
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    from ogb.graphproppred import PygGraphPropPredDataset

    # OGB reads its own cache with torch.load, which refuses classes that are not listed.
    with torch.serialization.safe_globals([Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]):
        return PygGraphPropPredDataset(name, str(root))


def load_zinc(args: Namespace) -> Molecules:
    if args.data:
        splits = _archived_molecules(args.data / "zinc12k.npz")
    else:
        root = str(args.root / "ZINC")
        parts = (datasets.ZINC(root, subset=True, split=s) for s in ("train", "val", "test"))
        splits = _library_molecules(*parts)
    return Molecules(splits, [28], [4], {1: "single", 2: "double", 3: "triple"}, Regression())


def load_molhiv(args: Namespace) -> Molecules:
    if args.data:
        splits = _archived_molecules(args.data / "molhiv.npz")
    else:
        dataset = ogb_dataset("ogbg-molhiv", args.root)
        indices = dataset.get_idx_split()
        splits = _library_molecules(*(dataset[indices[split]] for split in SPLITS))
    atom_sizes = [119, 5, 12, 12, 10, 6, 6, 2, 2]
    names = dict(enumerate(["single", "double", "triple", "aromatic"]))
    return Molecules(splits, atom_sizes, [5, 6, 2], names, BinaryClassification())


def load_cora(args: Namespace) -> list[Data]:
    """The graph once for each split, with the labels of the other splits hidden."""
    if args.data:
        arrays = read_labelled(args.data / "cora.npz")
        graph = Data(arrays["x"].float(), arrays["edge_index"], y=arrays["y"])
        splits = [arrays[split] for split in SPLITS]
    else:
        graph = datasets.Planetoid(str(args.root), "Cora")[0]
        splits = [graph.train_mask, graph.val_mask, graph.test_mask]
    hidden = torch.full_like(graph.y, UNLABELLED)
    return [
        Data(graph.x, graph.edge_index, y=hidden.index_put((nodes,), graph.y[nodes]))
        for nodes in splits
    ]

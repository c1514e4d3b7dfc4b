"""AIFB and FB15k-237, from a folder of NumPy archives or through PyG."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import datasets
from torch_geometric.data import Data

from common.datasets import read_arrays, read_labelled
from common.link_prediction import LinkPrediction, MaskedTriples, as_edges, as_queries
from common.objectives import Classification, Objective
from common.training import Loaders

HELD_OUT = 5  # where AIFB has no validation split, one in so many training labels becomes it


class Task(NamedTuple):
    loaders: Loaders
    objective: Objective
    num_nodes: int
    num_relations: int  # inverses included
    num_classes: int | None  # None for link prediction


def _check(path: Path, name: str, ids: Tensor, limit: int) -> None:
    if len(bad := ids[(ids < 0) | (ids >= limit)]):
        raise SystemExit(f"{path} has {int(bad[0])} in {name}, which is outside [0, {limit})")


def _archived_triples(path: Path, arrays: dict[str, Tensor], *others: str) -> list[Tensor]:
    """The graph's edges as `[T, 3]` heads, relations and tails, then the arrays `others`."""
    index, types = arrays["edge_index"], arrays["edge_type"]
    if types.ndim != 1 or index.shape != (2, len(types)):
        raise SystemExit(f"{path} needs an edge_index of [2, edges] and an edge_type of [edges]")
    found = {"the edges": torch.stack([index[0], types, index[1]], 1)}
    found |= {name: arrays[name] for name in others}
    for name, triples in found.items():
        if triples.shape[1:] != (3,) or not len(triples) or triples.is_floating_point():
            raise SystemExit(f"{path} needs integer heads, relations and tails in {name}")
        _check(path, f"the nodes of {name}", triples[:, ::2], int(arrays["node_ptr"][-1]))
        _check(path, f"the relations of {name}", triples[:, 1], int(types.max()) + 1)
    return list(found.values())


def load_aifb(args: Namespace) -> Task:
    if args.data:
        arrays = read_labelled(path := args.data / "aifb.npz", ())
        (triples,), nodes = _archived_triples(path, arrays), int(arrays["node_ptr"][-1])
        edge_index, edge_type = as_edges(triples, int(triples[:, 1].max()) + 1)
        labels, train, valid, test = (arrays[name] for name in ("y", "train", "valid", "test"))
        _check(
            path, "the splits", listed := torch.cat([train, valid, test]), min(nodes, len(labels))
        )
        _check(path, "the labels of the splits", labels[listed], nodes)
    else:
        data = datasets.Entities(str(args.root), "AIFB")[0]
        edge_index, edge_type, nodes = data.edge_index, data.edge_type, data.num_nodes
        train, valid, test = data.train_idx, data.train_idx[:0], data.test_idx
        labels = train.new_zeros(nodes)
        labels[train], labels[test] = data.train_y, data.test_y
    if not len(valid):
        train = train[torch.randperm(len(train))]
        valid, train = train.tensor_split([len(train) // HELD_OUT])
    if not (len(train) and len(valid) and len(test)):
        raise SystemExit("There are too few labels to train, validate and test")
    graphs = [
        Data(edge_index=edge_index, edge_type=edge_type, query_index=split, y=labels[split])
        for split in (train, valid, test)
    ]
    loaders, classes = Loaders(*([g] for g in graphs)), max(int(g.y.max()) for g in graphs) + 1
    return Task(loaders, Classification(), nodes, int(edge_type.max()) + 1, classes)


def load_fb15k237(args: Namespace) -> Task:
    if args.data:
        names = "valid_triples", "test_triples"
        arrays = read_arrays(path := args.data / "fb15k237.npz", *names)
        splits, nodes = _archived_triples(path, arrays, *names), int(arrays["node_ptr"][-1])
    else:
        data = datasets.RelLinkPredDataset(str(args.root / "RelLinkPred"), "FB15k-237")[0]
        ends = [
            (data[f"{s}_edge_index"], data[f"{s}_edge_type"]) for s in ("train", "valid", "test")
        ]
        splits = [torch.stack([index[0], types, index[1]], 1) for index, types in ends]
        nodes = data.num_nodes
    known, counts = torch.cat([s.unique(dim=0) for s in splits]).unique(dim=0, return_counts=True)
    if repeated := known[counts > 1].tolist():
        raise SystemExit(f"The triple {repeated[0]} is in two of train, valid and test")

    (train, valid, test), relations = splits, int(known[:, 1].max()) + 1
    valid = valid[torch.randperm(len(valid))[: args.valid_triples]]
    loaders = Loaders(
        MaskedTriples(train, relations, args.batch_size),
        *([as_queries(split, train, relations)] for split in (valid, test)),
    )
    objective = LinkPrediction(known, nodes, relations, args.negatives)
    return Task(loaders, objective, nodes, 2 * relations, None)


LOADERS = {"aifb": load_aifb, "fb15k237": load_fb15k237}

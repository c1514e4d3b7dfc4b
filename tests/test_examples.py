"""Runs every example for a few steps on tiny generated data. Nothing is downloaded."""

import ast
import json
import math
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from example_runs import EXAMPLES, RECALL, SMALL, interrupt, offline_in_scratch_folder, run  # noqa: F401
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GatedGraphConv

import resrgat_fast as rf

# isort: split

import admpe
import code2
import conditional_recall
import cora
import quickstart
import tree_max
import zinc
from common import baselines, datasets, encoders, graph_mixer, syntax_trees
from common.objectives import Regression
from common.optimizer import Optimizer

SPLIT = {"train": range(12), "valid": range(12, 16), "test": range(16, 20)}


def make_chains(atom_columns=1, bond_columns=1):
    """Twenty chains of 3 to 22 nodes, with features and targets of 0 and 1."""
    rng = np.random.default_rng(0)
    for size in range(3, 23):
        links = np.stack([np.arange(size - 1), np.arange(1, size)], axis=1)
        bonds = rng.integers(0, 2, (size - 1, bond_columns))
        yield Namespace(
            x=rng.integers(0, 2, (size, atom_columns)), links=links, bonds=bonds, y=size % 2
        )


def write_archive(name, chains):
    edges = [np.stack([c.links, c.links[:, ::-1]], axis=1).reshape(-1, 2) for c in chains]
    bonds = np.concatenate([c.bonds.repeat(2, axis=0) for c in chains]).astype(np.int8)
    np.savez(
        name,
        x=np.concatenate([c.x for c in chains]).astype(np.int8),
        edge_index=np.concatenate(edges).T.astype(np.int8),
        edge_type=bonds[:, 0] + (name == "zinc12k"),
        node_ptr=np.cumsum([0, *(len(c.x) for c in chains)]),
        edge_ptr=np.cumsum([0, *map(len, edges)]),
        y=np.array([c.y for c in chains], dtype=np.int8),
        **({"edge_attr": bonds} if name == "molhiv" else {}),
        **SPLIT,
    )


@pytest.fixture
def archives():
    write_archive("zinc12k", list(make_chains()))
    write_archive("molhiv", list(make_chains(9, 3)))


def write_ogb_folder(name, split, chains, **tables):
    """The raw files of an OGB download, so that OGB's own loader runs."""
    tables |= {
        "edge": np.concatenate([c.links for c in chains]),
        "node-feat": np.concatenate([c.x for c in chains]),
        "num-node-list": [len(c.x) for c in chains],
        "num-edge-list": [len(c.links) for c in chains],
    }
    files = {f"raw/{key}": table for key, table in tables.items()}
    files |= {f"split/{split}/{key}": indices for key, indices in SPLIT.items()}
    for file, table in files.items():
        path = Path("data", name, f"{file}.csv.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_csv(path, header=False, index=False)
    Path("data", name, "RELEASE_v1.txt").touch()


@pytest.fixture
def sources():
    Path("code").mkdir()
    for number in range(40):
        Path(f"code/module{number}.py").write_text(
            f"def get_size(self):\n    return self.size + {number}\n"
            "class Box:\n    def clear(self):\n        while self.items:\n            del self[0]\n"
        )


# The shared loop


def test_training_learns_and_keeps_the_best_validation_epoch():
    options = "--length 2 --per-class 8 --width 32 --layers 1 --batch-size 50 --lr 0.02 --epochs 8"
    results = run(conditional_recall, options)
    assert results["test"] > 0.7  # chance is 1 in 61
    assert results["valid"] == max(epoch["valid"] for epoch in results["history"])
    folder = Path("runs/recall-N2-resrgat-L1-seed0")
    assert (folder / "curve.png").stat().st_size > 1000
    best = torch.load(folder / "checkpoint.pt")["best"]
    assert best["epoch"] == results["best_epoch"]
    torch.testing.assert_close(torch.load(folder / "model.pt"), best["weights"], rtol=0, atol=0)


def test_each_weight_has_one_optimiser_and_all_follow_the_schedule():
    model = torch.nn.Sequential(rf.ADMPEConv(4, 2), torch.nn.Linear(4, 1))
    settings = {"lr": 0.1, "weight_decay": 0.5, "clip": 1.0, "schedule": "cosine"}
    optimizer = Optimizer(model, Namespace(muon=True, reach_boost=3.0, **settings))
    optimizer.step(sum(parameter.sum() for parameter in model.parameters()), progress=0.5)
    adamw, muon, reach = (o.param_groups[0] for o in (optimizer.adamw, *optimizer.others.values()))
    assert [group["lr"] for group in (adamw, muon, reach)] == pytest.approx([0.05, 0.05, 0.15])
    assert (reach["params"], reach["weight_decay"]) == ([model[0].reach], 0)
    assert len(muon["params"]) == 4
    trained = [id(p) for group in (adamw, muon, reach) for p in group["params"]]
    assert sorted(trained) == sorted(map(id, model.parameters()))


def test_the_huber_term_changes_the_loss_and_not_the_score():
    output, batch = torch.zeros(2), Data(y=torch.tensor([1.0, -5.0]))
    assert Regression().loss(output, batch) == 3
    assert Regression(2.0).loss(output, batch) == 3 + (0.5 + 10.5)
    assert Regression(2.0).scores([(output, batch)]) == {"mae": 3}


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (conditional_recall, "--length 1", "at least 2"),
        (conditional_recall, "--heads 3", "does not divide"),
        (conditional_recall, "--model rgcn --sgru", "do not apply to rgcn"),
        (conditional_recall, f"{RECALL} --lr 1e30", "Lower --lr"),
        (tree_max, "--trees 3", "too few"),
        (zinc, "--data nowhere", "zinc12k.npz does not exist"),
        (code2, "--source nowhere", "too few Python files"),
    ],
)
def test_bad_options_name_their_cause(example, options, message):
    with pytest.raises(SystemExit, match=message):
        run(example, options)


def test_distributed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = f"{RECALL} --epochs 3 --embedding-dropout 0 --batch-size 100 --lr 0.05"
    script = [EXAMPLES / "distributed.py", *options.split(), "--results", "two.json"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, *launch.split(), *script], env=environment, check=True)
    losses = [epoch["loss"] for epoch in json.loads(Path("two.json").read_text())["history"]]
    assert len(losses) == 3
    assert losses[-1] < losses[0]


# The synthetic tasks


def test_recall_strings_follow_the_rules():
    splits = conditional_recall.make_splits(length=6, per_class=20, seed=0)
    assert [len(split) for split in splits] == [976, 122, 122]
    for graph in splits.train:
        text = [conditional_recall.ALPHABET[token] for token in graph.x]
        answer = [*filter(str.isdigit, text), *filter(str.isupper, text), *text][0]
        assert conditional_recall.ALPHABET[graph.y] == answer


def test_tree_labels_are_subtree_maxima_far_from_their_node():
    rng = random.Random(0)
    for graph in (tree_max.make_tree(rng) for _ in range(20)):
        tree = nx.DiGraph(graph.edge_index[:, graph.edge_type < 3].T.tolist())
        assert nx.is_arborescence(tree)
        assert {degree for _, degree in tree.out_degree} <= {0, 2, 3}
        assert 5 <= nx.dag_longest_path_length(tree) + 1 <= 17
        values = graph.x.tolist()
        best = {
            node: max((values[other], -hops) for other, hops in below.items())
            for node, below in nx.all_pairs_shortest_path_length(tree)
        }
        nearest = min(4, max(-hops for _, hops in best.values()) / 2)
        far = {node for node, (_, hops) in best.items() if -hops >= nearest}
        assert set(graph.query_index.tolist()) <= far
        assert len(graph.y) == math.ceil(len(far) / 2)
        assert graph.y.tolist() == [best[node][0] for node in graph.query_index.tolist()]


def test_a_tree_is_right_only_if_all_its_labels_are():
    tree = Data(num_nodes=3, query_index=torch.tensor([0, 2]), y=torch.tensor([0, 1]))
    logits = torch.eye(2)[[0, 1, 0, 0]]
    scores = tree_max.TreeAccuracy().scores([(logits, Batch.from_data_list([tree, tree]))])
    assert scores == {"node_accuracy": 0.75, "graph_accuracy": 0.5}


@pytest.mark.parametrize("model", encoders.BASELINES)
def test_baselines(model):
    results = run(tree_max, f"{SMALL} --trees 8 --model {model} --epochs 2 --lr 0.01")
    assert results["history"][1]["loss"] < results["history"][0]["loss"]


def test_each_variant_changes_the_model():
    flags = ["", "--sgru", "--skip-attention", "--value-transform", "--no-edge-in-key"]
    sizes = {run(conditional_recall, f"{RECALL} {flag}")["parameters"] for flag in flags}
    assert len(sizes) == len(flags)


def test_ggnn_with_one_relation_is_pygs():
    ours, theirs = baselines.GGNN(4, heads=1, num_relations=1), GatedGraphConv(4, num_layers=1)
    theirs.weight, theirs.rnn = ours.conv.weight, ours.gru
    x, edge_index = torch.randn(5, 4), torch.randint(5, (2, 12))
    torch.testing.assert_close(ours(x, edge_index, edge_index[0] * 0), theirs(x, edge_index))


@pytest.mark.parametrize(
    ("model", "unbroken"),
    [
        ("rgcn", [4.266535, 4.162812]),
        ("rgat", [4.18294, 4.142965]),
        ("gatedgcn", [4.22862, 3.96012]),
    ],
)
def test_a_run_on_pygs_layers_goes_on_with_the_drop_ins(model, unbroken):
    shutil.copytree(Path(__file__).parent / "fixtures/runs_of_baselines", "runs")
    stored = torch.load(f"runs/recall-N3-{model}-L2-seed0/checkpoint.pt")["history"]
    options = f"{RECALL} --width 4 --schedule constant --lr 0.01 --epochs 2 --resume"
    results = run(conditional_recall, f"{options} --model {model}")
    assert results["history"][:1] == stored
    assert [epoch["loss"] for epoch in results["history"]] == pytest.approx(unbroken, rel=1e-5)


# Molecules and Cora


@pytest.mark.parametrize(
    ("options", "in_paper"),
    [("", 105e3), ("--sgru", 99e3), ("--deep", 489e3), ("--deep --sgru", 483e3)],
)
def test_zinc_has_the_papers_sizes(archives, options, in_paper):
    assert run(zinc, f"--data . {options}")["parameters"] == pytest.approx(in_paper, rel=0.03)


def test_an_archive_with_a_molecule_in_two_splits_is_refused(archives):
    np.savez("zinc12k", **{**np.load("zinc12k.npz"), "test": [3, 17]})
    with pytest.raises(SystemExit, match="index 3 in two of"):
        run(zinc, "--data .")


@pytest.mark.parametrize("array", ["x", "y", "edge_type", "train"])
def test_a_changed_archive_is_not_resumed(archives, array):
    run(zinc, f"{SMALL} --data .")
    arrays = dict(np.load("zinc12k.npz"))
    arrays[array][:40] = arrays[array][:40][::-1]
    np.savez("zinc12k", **arrays)
    with pytest.raises(SystemExit, match="the data changed"):
        run(zinc, f"{SMALL} --data . --resume --epochs 2")


def assert_same_molecules(load):
    archived, downloaded = (
        load(Namespace(data=data, root=Path("data"))).splits for data in (Path(), None)
    )
    for ours, theirs in zip(archived, downloaded, strict=True):
        expected = Batch.from_data_list(ours).to_dict()
        torch.testing.assert_close(Batch.from_data_list(theirs).to_dict(), expected)


def test_zinc_through_pyg(archives):
    molecules = []
    for chain in make_chains():
        bonds = torch.diag(torch.tensor(chain.bonds[:, 0]) + 1, 1)
        molecules.append(
            {
                "atom_type": torch.tensor(chain.x),
                "bond_type": bonds + bonds.T,
                "logP_SA_cycle_normalized": torch.tensor([chain.y]),
            }
        )
    raw = Path("data/ZINC/raw")
    raw.mkdir(parents=True)
    for name, indices in zip(["train", "val", "test"], SPLIT.values(), strict=True):
        (raw / f"{name}.pickle").write_bytes(pickle.dumps(molecules))
        (raw / f"{name}.index").write_text(",".join(map(str, indices)) + "\n")
    assert_same_molecules(datasets.load_zinc)


def test_molhiv_through_ogb(archives):
    chains = list(make_chains(9, 3))
    tables = {
        "edge-feat": np.concatenate([c.bonds for c in chains]),
        "graph-label": [c.y for c in chains],
    }
    write_ogb_folder("ogbg_molhiv", "scaffold", chains, **tables)
    assert_same_molecules(datasets.load_molhiv)


@pytest.mark.parametrize("model", ["gps", "mixer", "resrgat"])
def test_admpe(archives, model):
    options = f"{SMALL} --data . --model {model} --patches 4 --batch-size 4"
    without = run(admpe, f"{options} --no-admpe")
    assert (without["metric"], "reach" in without) == ("mae", False)
    results = run(admpe, f"{options} --dataset molhiv")
    assert results["metric"] == "roc_auc"
    assert results["reach"]["single"] != results["initial_reach"]["single"]
    assert Path(f"runs/admpe-molhiv-{model}-with-seed0/reach.png").stat().st_size > 1000


def test_patches_are_shuffled_in_training_alone(archives):
    data = datasets.load_zinc(Namespace(data=Path()))
    batch = Batch.from_data_list([graph_mixer.add_patches(g, 4) for g in data.splits.train])
    sizes = {"width": 64, "layers": 1, "patches": 4, "dropout": 0.0}
    args = Namespace(**sizes, admpe=False, pool="sum", shuffle_patches=True)
    model = graph_mixer.GraphMixer(data.atom_sizes, data.bond_sizes, args)
    assert not model(batch).allclose(model(batch))
    model.mixer[0].mix_patches = torch.nn.Identity()  # all that depends on the order
    torch.testing.assert_close(model(batch), model(batch))
    model = graph_mixer.GraphMixer(data.atom_sizes, data.bond_sizes, args).eval()
    assert model(batch).equal(model(batch))


def test_patches_hold_their_atoms_bonds_after_batching(archives):
    graphs = datasets.load_zinc(Namespace(data=Path())).splits.train
    batch = Batch.from_data_list([graph_mixer.add_patches(graph, 4) for graph in graphs])
    assert batch.copy_node[batch.copy_edge_index].equal(batch.edge_index[:, batch.copy_bond])
    assert torch.equal(*batch.copy_patch[batch.copy_edge_index])
    assert (batch.copy_patch // 4).equal(batch.batch[batch.copy_node])
    assert len(batch.copy_bond.unique()) == batch.num_edges


@pytest.fixture
def citations():
    rng = np.random.default_rng(0)
    x, edges = rng.integers(0, 2, (20, 6)), rng.integers(0, 20, (2, 60))
    arrays = {"x": x, "edge_index": edges, "y": x[:, 0]}
    np.savez("cora", edge_type=edges[0] * 0, node_ptr=[0, 20], edge_ptr=[0, 60], **arrays, **SPLIT)
    return x, edges


def test_cora_resumes_a_rerun_that_stopped_before_its_second_training(citations):
    run(cora, "--data .")
    interrupt(cora, "--data . --lr 0.1 --epochs 2")
    results = run(cora, "--data . --lr 0.1 --epochs 2 --resume")
    assert Path(results["pyg"]["folder"]).name == "cora-pyg-seed0-run2"
    assert Path(results["folder"]).name == "cora-accelerated-seed0-run2"


def test_cora_is_the_same_with_accelerate(citations, monkeypatch):
    x, edges = citations
    results = run(cora, "--data . --dropout 0 --epochs 4")
    losses = [epoch["loss"] for epoch in results["history"]]
    assert losses == pytest.approx([epoch["loss"] for epoch in results["pyg"]["history"]], rel=1e-4)
    assert results["test"] == results["pyg"]["test"] == results["pyg_weights_accelerated"]

    graph = Data(torch.tensor(x).float(), torch.tensor(edges), y=torch.tensor(x[:, 0]))
    for name, nodes in zip(["train", "val", "test"], SPLIT.values(), strict=True):
        graph[f"{name}_mask"] = torch.tensor([node in nodes for node in range(20)])
    monkeypatch.setattr(datasets.datasets, "Planetoid", lambda root, name: [graph])
    assert [epoch["loss"] for epoch in run(cora, "--dropout 0 --epochs 4")["history"]] == losses


# Syntax trees


def test_quickstart(sources, capsys):
    results = run(quickstart, "--source code --width 16 --layers 1 --batch-size 8 --epochs 6")
    assert results["test"] > results["baseline"] > 0
    assert results["backend"] == rf.backend_for("cpu")
    assert f"{results['speedup']:.1f}x over the plain layer" in capsys.readouterr().out


def test_code2_from_source_and_through_ogb(sources):
    assert run(code2, f"{SMALL} --source code")["metric"] == "f1"
    chains = list(make_chains(2))
    depth = np.concatenate([np.arange(len(c.x)) for c in chains])
    tables = {"node_depth": depth, "node_dfs_order": depth, "node_is_attributed": depth % 2}
    write_ogb_folder("ogbg_code2", "project", chains, **tables, **{"graph-label": ["get x"] * 20})
    assert run(code2, f"{SMALL} --ogb data --lr 0.05 --batch-size 2 --epochs 2")["test"] == 1


def test_changed_source_files_are_not_resumed(sources):
    run(code2, f"{SMALL} --source code")
    for path in Path("code").iterdir():
        path.write_text(path.read_text().replace("clear", "empty"))
    with pytest.raises(SystemExit, match="the data changed"):
        run(code2, f"{SMALL} --source code --resume --epochs 2")


def test_a_tree_does_not_show_its_name():
    function = ast.parse("def readHTTPLine(self): return self.readHTTPLine(readHTTPLine)").body[0]
    attributes = [node.attribute for node in syntax_trees.flatten(function)]
    assert set(attributes) == {"", "self", syntax_trees.MASK}
    assert syntax_trees.split_name(function.name) == ["read", "http", "line"]
    assert code2.f1(["read", "read", "file"], ["read", "http", "line"]) == pytest.approx(0.4)


def test_node_budget():
    sizes = [4, 6, 1, 30, 1, 1, 1, 1]
    in_order = code2.NodeBudgetSampler(sizes, max_nodes=10, max_graphs=3, shuffle=False)
    assert list(in_order) == [[0, 1], [2], [3], [4, 5, 6], [7]]
    shuffled = code2.NodeBudgetSampler(sizes, max_nodes=10, max_graphs=3, shuffle=True)
    assert sorted(graph for batch in shuffled for graph in batch) == list(range(8))

"""The knowledge-graph example, on tiny generated graphs. Nothing is downloaded."""

from pathlib import Path

import numpy as np
import pytest
import torch
from example_runs import interrupt, offline_in_scratch_folder, run  # noqa: F401
from torch_geometric.data import Data

# isort: split

import knowledge_graph
from common import knowledge_graphs
from common.link_prediction import LinkPrediction, MaskedTriples, as_queries

NODES, GROUPS = 40, 4
LINKS = "--dataset fb15k237 --width 8 --blocks 2 --heads 2 --batch-size 64"


def make_triples():
    """Relation `r` leads from each group of nodes to the one `r` further on."""
    head, tail = np.indices((NODES, NODES)).reshape(2, -1)
    triples = np.stack([head, (tail - head) % GROUPS, tail], 1)
    triples = np.random.default_rng(0).permutation(triples[triples[:, 1] < 2])
    return triples[:500], triples[500:530], triples[530:560]


def write_archives(**changed):
    train, valid, test = (split.astype(np.int8) for split in make_triples())
    graph = {"edge_index": train[:, ::2].T, "edge_type": train[:, 1], "node_ptr": [0, NODES]}
    splits = {"train": range(30), "valid": np.zeros(0, int), "test": range(30, NODES)}
    np.savez("aifb", **graph | splits | {"y": np.arange(NODES) % GROUPS} | changed)
    np.savez("fb15k237", **graph | {"valid_triples": valid, "test_triples": test} | changed)


def losses(results):
    return [epoch["loss"] for epoch in results["history"]]


@pytest.mark.parametrize("model", ["rgcn", "rgat", "resrgat"])
def test_each_encoder_learns_both_tasks(model):
    write_archives()
    classes = run(knowledge_graph, f"--data . --model {model} --epochs 20 --lr 0.05")
    assert classes["metric"] == "accuracy" and classes["test"] >= 0.8
    links = run(knowledge_graph, f"--data . {LINKS} --model {model} --epochs 12")
    assert links["metric"] == "mrr" and links["test"] > 0.3  # 0.12 by chance


@pytest.mark.parametrize("model", ["rgcn", "rgat"])
def test_accelerate_changes_no_loss(model):
    write_archives()
    options = f"--data . {LINKS} --model {model} --epochs 2 --lr 0.003"
    ours, pygs = (run(knowledge_graph, f"{options} {flag}") for flag in ("", "--no-accelerate"))
    assert losses(ours) == pytest.approx(losses(pygs), rel=1e-4)


def test_timing_runs_both_forms_and_leaves_no_run(monkeypatch):
    write_archives()
    timed, time_step = [], knowledge_graph.time_step
    monkeypatch.setattr(
        knowledge_graph, "time_step", lambda m, *args: timed.append(m) or time_step(m, *args)
    )
    assert min(knowledge_graph.main(["--data", ".", "--time"]).values()) > 0
    packages = [type(model.layers[0]).__module__.split(".")[0] for model in timed]
    assert packages == ["resrgat_fast", "torch_geometric"] and not Path("runs").exists()


def test_a_resumed_run_is_the_unbroken_one_unless_the_triples_changed():
    write_archives()
    options = f"--data . {LINKS} --epochs 2"
    unbroken = run(knowledge_graph, f"{options} --output unbroken")
    interrupt(knowledge_graph, options)
    write_archives(test_triples=make_triples()[2][1:])
    with pytest.raises(SystemExit, match="the data changed"):
        run(knowledge_graph, f"{options} --resume")
    write_archives()
    assert losses(run(knowledge_graph, f"{options} --resume")) == losses(unbroken)


def test_filtered_ranks_are_those_of_the_definition(monkeypatch):
    monkeypatch.setattr("common.link_prediction.SCORES", 7 * NODES)
    train, _, test = map(torch.from_numpy, make_triples())
    batch, known = as_queries(test, train, 2), torch.cat([train, test])
    queries, entities = torch.randint(3, (60, 2)).float(), torch.randint(3, (NODES, 2)).float()
    facts = {(h, r, t) for h, r, t in known.tolist()} | {
        (t, r + 2, h) for h, r, t in known.tolist()
    }
    expected = []
    for scores, (entity, relation), answer in zip(
        queries @ entities.T, batch.query_index.T.tolist(), batch.y, strict=True
    ):
        rivals = scores[[n for n in range(NODES) if (entity, relation, n) not in facts]]
        expected.append(1 + (rivals > scores[answer]).sum() + (rivals == scores[answer]).sum() / 2)
    found = LinkPrediction(known, NODES, 2, 1).ranks(queries, entities, batch)
    assert torch.equal(found, torch.stack(expected))


def test_an_epoch_asks_each_triple_once_and_never_shows_its_answer():
    train, asked = torch.from_numpy(make_triples()[0]), []
    for batch in MaskedTriples(train, 2, 64):
        queries = torch.cat([batch.query_index, batch.y[None]]).T.tolist()
        shown = torch.stack([batch.edge_index[0], batch.edge_type, batch.edge_index[1]], 1).tolist()
        assert len({*map(tuple, queries + shown)}) == len(queries + shown) == 2 * len(train)
        asked += [query for query in queries if query[1] < 2]
    assert sorted(asked) == sorted(train.tolist())


@pytest.mark.parametrize(
    ("dataset", "changed", "message"),
    [
        ("fb15k237", {"test_triples": make_triples()[0][:1]}, "in two of train, valid and test"),
        ("fb15k237", {"test_triples": [[0, 0, -1]]}, "-1 in the nodes of test_triples"),
        ("fb15k237", {"valid_triples": [[0, 2, 1]]}, "2 in the relations of valid_triples"),
        ("fb15k237", {"valid_triples": [[0, 1]]}, "heads, relations and tails in valid_triples"),
        ("aifb", {"y": np.full(NODES, -1)}, "-1 in the labels"),
        ("aifb", {"train": [0, 1]}, "too few labels"),
    ],
)
def test_bad_archives_are_refused(dataset, changed, message):
    write_archives(**changed)
    with pytest.raises(SystemExit, match=message):
        run(knowledge_graph, f"--data . --dataset {dataset}")


def test_fb15k237_through_pyg_is_as_from_an_archive():
    write_archives()
    (raw := Path("data/RelLinkPred/FB15k-237/raw")).mkdir(parents=True)
    for name, count in (("entities", NODES), ("relations", 2)):
        (raw / f"{name}.dict").write_text("".join(f"{i}\t{i}\n" for i in range(count)))
    for name, triples in zip(("train", "valid", "test"), make_triples(), strict=True):
        np.savetxt(raw / f"{name}.txt", triples, "%d", "\t")
    assert run(knowledge_graph, LINKS)["test"] == run(knowledge_graph, f"{LINKS} --data .")["test"]


def test_aifb_through_pyg_is_as_from_an_archive(monkeypatch):
    write_archives()
    edges, ids = knowledge_graphs.as_edges(torch.from_numpy(make_triples()[0]), 2), torch.arange(40)
    splits = {"train_idx": ids[:30], "test_idx": ids[30:]}
    labels = {"train_y": ids[:30] % GROUPS, "test_y": ids[30:] % GROUPS}
    graph = Data(edge_index=edges[0], edge_type=edges[1], num_nodes=NODES, **splits, **labels)
    monkeypatch.setattr(knowledge_graphs.datasets, "Entities", lambda root, name: [graph])
    assert losses(run(knowledge_graph, "")) == losses(run(knowledge_graph, "--data ."))

"""`bench --graph`: what it reads, and the one line that it says of the rest."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

from resrgat_fast.bench import __main__ as entry
from resrgat_fast.bench.graph_file import BadGraph, read_graph

INDEX = torch.tensor([[0, 1, 2], [1, 2, 4]])
TYPES = torch.tensor([2, 0, 1])


def write(folder, content, suffix=".pt"):
    path = folder / f"graph{suffix}"
    np.savez(path, **content) if suffix == ".npz" else torch.save(content, path)
    return path


def facts(edges):
    sizes = edges.num_nodes, edges.num_relations, edges.edge_dim
    return edges.index.tolist(), edges.type.tolist(), *sizes


@pytest.mark.parametrize(
    ("content", "types", "nodes", "edge_dim"),
    [
        ({"edge_index": INDEX, "note": "any"}, [0, 0, 0], 5, None),
        ({"edge_index": INDEX.T, "edge_type": TYPES[:, None], "num_nodes": 9}, [2, 0, 1], 9, None),
        ({"edge_index": INDEX.tolist(), "edge_attr": torch.ones(3)}, [0, 0, 0], 5, 1),
        ({"edge_index": EdgeIndex(INDEX), "edge_type": None}, [0, 0, 0], 5, None),
        (Data(torch.ones(7, 2), INDEX, TYPES), [2, 0, 1], 7, None),
        (Data(None, INDEX, torch.ones(3, 4), edge_type=TYPES, num_nodes=6), [2, 0, 1], 6, 4),
    ],
)
def test_reads_a_pt(tmp_path, content, types, nodes, edge_dim):
    expected = INDEX.tolist(), types, nodes, max(types) + 1, edge_dim
    assert facts(read_graph(write(tmp_path, content))) == expected


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(dtype=st.sampled_from(["i1", "u2", ">i4", "u8"]), graphs=st.integers(1, 40))
def test_joins_the_graphs_of_an_archive(tmp_path_factory, dtype, graphs):
    content = {"edge_index": INDEX.repeat(1, graphs).numpy().astype(dtype)}
    content |= {"node_ptr": np.arange(graphs + 1) * 6, "edge_ptr": np.arange(graphs + 1) * 3}
    edges = read_graph(write(tmp_path_factory.mktemp("npz"), content, ".npz"))
    batch = Batch.from_data_list([Data(edge_index=INDEX, num_nodes=6)] * graphs)
    assert (edges.index.tolist(), edges.num_nodes) == (batch.edge_index.tolist(), batch.num_nodes)


@pytest.mark.parametrize("suffix", [".pt", ".npz"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"edges": INDEX}, r"no edge_index; its keys are \['edges'\]"),
        ({"edge_index": INDEX[0]}, r"shape \[3\]"),
        ({"edge_index": INDEX[:, :0]}, "no edges"),
        ({"edge_index": INDEX.float()}, "floats in edge_index"),
        ({"edge_index": INDEX - 1}, "-1 in edge_index"),
        ({"edge_index": INDEX, "x": torch.ones(4, 1)}, "node 4 .* x gives 4 nodes"),
        ({"edge_index": INDEX, "edge_type": TYPES[1:]}, "3 edges, but an edge_type"),
        ({"edge_index": INDEX, "edge_type": ["a", "b", "c"]}, "edge_type that is not"),
        ({"edge_index": INDEX, "edge_attr": torch.ones(2, 3)}, "3 edges, but an edge_attr"),
    ],
)
def test_names_what_is_wrong(tmp_path, content, message, suffix):
    with pytest.raises(BadGraph, match=message):
        read_graph(write(tmp_path, content, suffix))


@pytest.mark.parametrize("suffix", [".pt", ".npz"])
def test_runs_no_code_of_the_file(tmp_path, suffix):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(BadGraph, match="not safe to load|not numbers"):
        read_graph(write(tmp_path, {"edge_index": Touches()}, suffix))
    assert not (tmp_path / "ran").exists()


def test_each_refusal_is_one_line(tmp_path):
    def refusal(path):
        with pytest.raises(SystemExit) as raised:
            entry.main(["--graph", str(path), "--out", str(tmp_path / "out")])
        assert "\n" not in raised.value.code and not (tmp_path / "out").exists()
        return raised.value.code

    assert "does not exist" in refusal(tmp_path / "none.pt")
    assert "HeteroData" in refusal(write(tmp_path, HeteroData()))
    assert "lower --width" in refusal(write(tmp_path, {"edge_index": INDEX * 5 * 10**8}))
    for suffix in (".pt", ".npz"):
        path = write(tmp_path, {"edge_index": INDEX}, suffix)
        path.write_bytes(path.read_bytes()[:-30])
        assert "damaged" in refusal(path) or "not a whole" in refusal(path)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(SystemExit, match=r"need scipy: pip install 'resrgat-fast\[bench\]'"):
        entry.main([])


def test_the_packages_command_times_a_users_graph(tmp_path):
    path = write(tmp_path, Data(torch.ones(7, 2), INDEX, torch.ones(3, 4), edge_type=TYPES))
    command = ["-m", "resrgat_fast", "bench", "--graph", path, "--seconds", "0", "--out", tmp_path]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len(results) == done.stderr.count("[1/1] common") > 1
    for result in results:
        assert (result["sizes"]["nodes"], result["sizes"]["edge features"]) == (7, 4)
        assert result["speedups"] and result["case"] in done.stdout.partition("## Summary")[2]

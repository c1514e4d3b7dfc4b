"""`Graph`: its copies, and its stored form."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from cases import random_edges

import resrgat_fast as rf

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_graph_cannot_be_changed_through_its_properties():
    edges = random_edges()
    graph = rf.Graph(edges.index, edges.type, edges.nodes)
    graph.edge_index.fill_(99)
    graph.edge_type.fill_(99)
    assert torch.equal(graph.edge_index, edges.index)
    assert torch.equal(graph.edge_type, edges.type)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), saved_and_loaded]
)
def test_copies(clone):
    edges = random_edges()
    graph = rf.Graph(edges.index, edges.type, (6, 9))
    assert clone(graph).view == graph.view
    assert torch.equal(clone(graph).buffer, graph.buffer)


def test_a_later_format_is_refused():
    state = rf.Graph(random_edges().index, None, 6).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="format version 99"):
        rf.Graph.__new__(rf.Graph).__setstate__(state)


def test_the_files_of_release_0_1_still_load(backend):
    """Never regenerate these: users hold files like them."""
    state = torch.load(FIXTURES / "resrgat_0_1.pt")
    call = torch.load(FIXTURES / "graph_0_1.pt", map_location=backend.device)
    model = rf.ResRGAT(**call["options"]).double()
    model.load_state_dict(state)
    out = model.to(backend.device)(call["x"], call["graph"])
    torch.testing.assert_close(out, call["out"], rtol=0, atol=1e-9)


def test_a_model_pickled_by_release_0_1_still_loads(backend):
    saved = torch.load(FIXTURES / "model_0_1.pt", backend.device, weights_only=False)
    found = {name: layer(**saved["calls"][name]) for name, layer in saved["layers"].items()}
    torch.testing.assert_close(found, saved["outs"], rtol=0, atol=1e-9)
    assert saved["collate"] == rf.Collate(3)
    assert repr(saved["transform"]) == repr(rf.AddDistanceEdges(3))

"""`Graph`: its builders, and its stored form."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from cases import random_edges
from hypothesis import given, settings
from hypothesis import strategies as st

import resrgat_fast as rf
from resrgat_fast.backends import kernels
from resrgat_fast.layout import unpack
from resrgat_fast.reference.prepare import prepare

FIXTURES = Path(__file__).parent / "fixtures"


@st.composite
def graphs(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    sizes = [draw(st.sampled_from([1, 2, 7, 100, 5000])) for _ in range(3)]
    count = draw(st.sampled_from([0, 1, 2, 5, 60, 3000, 40000]))
    *ends, kind = (torch.randint(size, (count,)) for size in sizes)
    edge_index = torch.stack(ends)
    if draw(st.booleans()):
        edge_index = edge_index[:, ends[draw(st.integers(0, 1))].argsort()]
    if draw(st.booleans()):
        edge_index = edge_index.T.contiguous().T.int()
    if draw(st.booleans()):
        kind, sizes[2] = None, 1
    return edge_index, kind, *sizes


SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@SEEDED
@given(graphs(), st.booleans())
def test_the_cpp_builder_is_bit_equal_to_the_pytorch_one(graph, padded):
    (found, view), (expected, expected_view) = (
        build(*graph, padded) for build in (kernels("cpu").prepare, prepare)
    )
    assert view == expected_view
    torch.testing.assert_close(unpack(found, view)._asdict(), unpack(expected, view)._asdict())
    assert torch.equal(found, expected)


@settings(SEEDED, max_examples=30)
@given(graphs())
def test_a_graph_holds_the_callers_edges_and_one_row_for_each_pair(problem):
    edge_index, edge_type, sources, targets, _ = problem
    graph = rf.Graph(edge_index, edge_type, (sources, targets))
    assert graph.edge_index.tolist() == edge_index.tolist()
    assert graph.edge_type is None if edge_type is None else torch.equal(graph.edge_type, edge_type)
    kinds = [0] * graph.num_edges if edge_type is None else edge_type.tolist()
    assert graph.view.num_rows == len(set(zip(edge_index[0].tolist(), kinds, strict=True)))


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

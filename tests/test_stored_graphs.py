"""A stored `Graph` or `HopIndex` is verified when it is loaded."""

import copy
import io
import pickle
import random
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from cases import on, random_edges

import resrgat_fast as rf
from resrgat_fast import stored
from resrgat_fast.graph import as_graph
from resrgat_fast.ops.prepare import prepare

KINDS = {
    "Graph": rf.Graph,
    "HopIndex": lambda *edges: rf.HopIndex(*edges, 3),
    "counts": lambda *edges: rf.HopIndex(*edges, 3, pairs=False),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, nodes=6, count=13):
    edges = random_edges(nodes, count)
    return KINDS[kind](edges.index, edges.type, nodes)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


def tensors(value):
    if isinstance(value, rf.Graph):
        return [value.buffer]
    graphs = [graph.buffer for graph in (value.graph, value.reversed) if graph is not None]
    return [*graphs, *(part for part in value.hops if part.numel())]


def assert_same(found, expected):
    assert found._contents()[0] == expected._contents()[0]
    torch.testing.assert_close(tensors(found), tensors(expected), rtol=0, atol=0)


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


@pytest.fixture(params=[1, 2], ids="format {}".format)
def version(request, monkeypatch):
    if request.param == 1:
        monkeypatch.setattr(stored.Stored, "__getstate__", lambda s: {"version": 1, **s._state()})


@each_kind
@pytest.mark.parametrize("save, load", [(saved, loaded), (pickle.dumps, pickle.loads)])
@pytest.mark.parametrize("size", [(6, 13), (300, 900)], ids=str)
def test_a_flipped_bit_in_any_tensor_is_an_error(kind, save, load, size, version):
    value, draw = build(kind, *size), random.Random(0)
    data = save(value)
    assert_same(load(data), value)
    for tensor in tensors(value):
        start, bits = 8 * data.index(tensor.numpy().tobytes()), 8 * tensor.nbytes
        for bit in (0, bits - 1, *draw.sample(range(bits), 6)):
            with pytest.raises(ValueError, match="damaged"):
                load(flipped(data, start + bit))


@pytest.mark.parametrize("bit", [0, 1, 20])
def test_a_flipped_bit_in_a_size_is_an_error(bit, version):
    index = build("HopIndex")
    for field, size in zip(index.graph.view._fields[:8], index.graph.view, strict=False):
        graph = copy.copy(index.graph)
        state = graph.__getstate__()
        state["sizes"] = list(graph.view._replace(**{field: size ^ 1 << bit})[:8])
        with pytest.raises(ValueError, match="damaged"):
            graph.__setstate__(state)
    state = index.__getstate__() | {"longest": index.longest ^ 8 << bit}
    with pytest.raises(ValueError, match="damaged"):
        index.__setstate__(state)


@on("reference", "cpu")
@pytest.mark.no_kernel
@pytest.mark.parametrize("size", [(0, 0), (4, 0), (9, 20)], ids=str)
def test_all_that_can_be_built_loads(backend, size, version):
    nodes, edges = size[0], random_edges(*size)
    both_ways, padded = torch.cat([edges.index, edges.index.flip(0)], 1), build("Graph")
    padded.view = prepare(edges.index.to("meta"), edges.type, nodes, nodes, 5, True, False)[1]
    limits = [nodes, nodes, 5]
    padded.buffer = torch.ops.resrgat_fast.prepare(edges.index, edges.type, limits, True, "cpu")
    with rf.use_backend("reference" if backend.name == "cpu" else "cpu"):
        values = [build(kind, *size) for kind in KINDS]
        values += [rf.HopIndex(both_ways, None, nodes, 3), rf.HopIndex(both_ways, None, nodes, 1)]
        values += [rf.Graph(edges.index, None, (nodes, nodes + 2)), padded]
        values += [as_graph(edges.index, None, (nodes, nodes), backend.device)]
    for value in values:
        assert_same(loaded(saved(value)), value)


@each_kind
def test_the_meta_device_has_nothing_to_verify(kind):
    assert loaded(saved(build(kind)), map_location="meta").device.type == "meta"
    assert loaded(saved(build(kind).to("meta"))).device.type == "meta"


@each_kind
def test_torchs_legacy_format_is_verified_on_first_use(kind, version):
    value = build(kind)
    data = saved(value, _use_new_zipfile_serialization=False)
    assert_same(twin := loaded(data), value)
    assert type(twin) is type(value)
    assert_same(pickle.loads(pickle.dumps(loaded(data))), value)
    damaged = loaded(flipped(data, 8 * data.index(tensors(value)[0].numpy().tobytes())))
    for _ in range(2):
        with pytest.raises(ValueError, match="damaged"):
            tensors(damaged)


@each_kind
def test_a_hand_over_between_processes_takes_no_checksum(kind, monkeypatch):
    value = build(kind)
    monkeypatch.delattr(stored, "_checksum")
    assert_same(pickle.loads(ForkingPickler.dumps(value)), value)
    assert_same(copy.deepcopy(value), value)


def test_an_index_of_format_2_keeps_the_counts_that_a_new_one_leaves_out():
    old = torch.load(Path(__file__).parent / "fixtures" / "hop_index_format_2.pt")
    new = rf.HopIndex(old["edge_index"], old["edge_type"], 7, 3, pairs=False)
    assert not new.has_counts
    assert_same(loaded(saved(new)), new)
    values, weight = torch.randn(40, 2), torch.randn(40, 3)
    expected = rf.khop_propagate_types(values, weight, new)
    for index, pairs in zip(old["indices"], (True, False), strict=True):
        assert (index.has_counts, index.has_pairs) == (True, pairs)
        assert torch.equal(index.counts, new.counts)
        torch.testing.assert_close(rf.khop_propagate_types(values, weight, index), expected)

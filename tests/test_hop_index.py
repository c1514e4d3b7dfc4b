import copy
import io
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import torch
from cases import on, random_edges
from hop_cases import graphs, threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import resrgat_fast as rf
from resrgat_fast.reference import hops as reference

pytestmark = pytest.mark.no_kernel  # the fixture counts propagation, not the search
ALL = list(HealthCheck)


def lengths(edge_index, nodes):
    """`[from, to]`, by SciPy."""
    adjacency = sparse.csr_matrix((np.ones(edge_index.size(1)), edge_index.numpy()), (nodes, nodes))
    return torch.from_numpy(shortest_path(adjacency, unweighted=True) if nodes else np.ones((0, 0)))


def verify(index, edge_index, edge_type):
    nodes, max_hops = index.num_nodes, index.max_hops
    expected = lengths(edge_index, nodes)
    counts = torch.zeros(index.counts.shape, dtype=torch.int32)
    edge, node = (expected[edge_index[1]] < max_hops).nonzero().T
    cell = (node, edge_type[edge], expected[edge_index[1, edge], node].long())
    counts.index_put_(cell, counts.new_ones(()), accumulate=True)
    assert torch.equal(index.counts, counts)
    if not index.has_pairs:
        assert index.num_pairs == 0
        return
    assert index.num_pairs == (expected < max_hops).sum()
    for line, table in ((0, expected.T), (-1, expected)):
        ptr, node, distance = (part[line].long() for part in index.hops[1:])
        owner = torch.repeat_interleave(ptr.diff())
        found = torch.full_like(table, torch.inf).index_put_((owner, node), distance.double())
        assert torch.equal(found, table.where(table < max_hops, torch.inf))
        assert ((owner * max_hops + distance).diff() >= 0).all()
    assert all(index.longest >= ptr.diff().max() for ptr in index.hops.ptr if nodes)


def star(leaves):
    spokes = torch.stack([torch.arange(1, leaves + 1), torch.zeros(leaves, dtype=torch.long)])
    return torch.cat([spokes, spokes.flip(0)], 1)


@pytest.mark.parametrize("name", sorted({"reference", rf.backend_for("cpu")}))
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(edges=graphs(), max_hops=st.integers(1, 7), pairs=st.booleans())
def test_agrees_with_scipy(name, edges, max_hops, pairs):
    with rf.use_backend(name):
        index = rf.HopIndex(edges.index, edges.type, edges.nodes, max_hops, pairs=pairs)
    verify(index, edges.index, edges.type)


@on("reference", "cpu")
@pytest.mark.parametrize(("types", "symmetric"), [(1, True), (22, False), (48, True), (70, False)])
def test_larger_graphs_in_several_blocks_and_threads(backend, types, symmetric, monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_EDGES", 20_000)
    edge_index = torch.randint(700, (2, 1000))
    if symmetric:
        edge_index = torch.cat([edge_index, edge_index.flip(0)], 1)
    edge_type = torch.randint(types, (edge_index.size(1),))
    with threads(3):
        index = rf.HopIndex(edge_index, edge_type, 700, 12)
        # With so little to spare, most lists miss the C++ search's scratch space.
        tight = rf.HopIndex(index, None, 700, 12, max_entries=max(index.num_pairs, 8400 * types))
    verify(index, edge_index, edge_type)
    verify(tight, edge_index, edge_type)


@on("cpu")
@settings(
    max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=ALL
)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 9, 23, 40, 63, 64, 65, 90]), min_size=1, max_size=8),
    ways=st.sampled_from([(0,), (1,), (0, 1)]),
    extra=st.sampled_from([0, 1, 40]),
    max_hops=st.sampled_from([1, 2, 8, 70]),
)
def test_a_batch_of_small_graphs(backend, sizes, ways, extra, max_hops):
    """Up to 64 consecutive nodes are searched together, if no path leaves them."""
    torch.manual_seed(sum(sizes))
    parts, nodes = [], 0
    for size in sizes:
        chain = torch.stack([torch.arange(size - 1), torch.arange(1, size)])
        parts.append(nodes + torch.cat([chain, torch.randint(size, (2, extra * size // 8))], 1))
        nodes += size
    edges = torch.cat(parts, 1)
    edges = torch.cat([edges.flip(0) if way else edges for way in ways], 1)
    types = torch.randint(3, edges.shape[1:])
    for pairs in (True, False):
        verify(rf.HopIndex(edges, types, nodes, max_hops, pairs=pairs), edges, types)


@on("reference", "cpu")
@pytest.mark.parametrize(
    ("types", "max_hops", "options", "has_pairs", "has_counts"),
    [
        (32, 2, {"pairs": False}, False, True),
        (40, 2, {"pairs": False}, True, False),  # 148 pairs
        (40, 3, {"pairs": False}, False, True),  # 2,500 pairs, and 2,000 lines of counts
        (40, 2, {}, True, False),
        (40, 3, {}, True, True),
        (40, 3, {"pairs": False, "max_entries": 2500}, True, False),
        (3, 3, {"counts": False}, True, False),
    ],
)
def test_pairs_stand_in_for_many_counts(backend, types, max_hops, options, has_pairs, has_counts):
    edge_type = torch.arange(98) % types
    index = rf.HopIndex(star(49), edge_type, 50, max_hops, **options)
    assert (index.has_pairs, index.has_counts) == (has_pairs, has_counts)
    assert index.hops.counts.numel() == has_counts * 50 * types * max_hops
    verify(index, star(49), edge_type)


@on("cpu")
def test_wide_frontiers_and_many_parallel_edges(backend):
    edge_index = torch.cat([star(1100), torch.randint(1101, (2, 300))], 1)
    verify(rf.HopIndex(edge_index, None, 1101, 4), edge_index, edge_index[0] * 0)
    edge_index = star(2).repeat(1, 40_000)
    verify(rf.HopIndex(edge_index, None, 3, 3), edge_index, edge_index[0] * 0)


@on("cpu")
def test_cpp_search_keeps_one_set_of_lists_for_a_symmetric_graph(backend):
    assert len(rf.HopIndex(star(5), None, 6, 3).hops.node) == 1  # the reference keeps two
    assert len(rf.HopIndex(star(5)[:, 1:], None, 6, 3).hops.node) == 2


@on("reference", "cpu")
def test_the_longest_reach(backend):
    path = torch.stack([torch.arange(259), torch.arange(1, 260)])
    verify(rf.HopIndex(path, None, 260, 256), path, path[0] * 0)


@on("reference", "cpu")
def test_limit_is_exact_and_can_be_raised(backend):
    with pytest.raises(ValueError, match="max_hops=3 joins more than max_entries=99 "):
        rf.HopIndex(star(9), None, 10, 3, max_entries=99)
    assert rf.HopIndex(star(9), None, 10, 3, max_entries=100).num_pairs == 100
    assert rf.HopIndex(star(9), None, 10, 3, pairs=False, max_entries=30).num_pairs == 0
    with pytest.raises(ValueError, match="max_hops=3 .* 30 counts"):
        rf.HopIndex(star(9), None, 10, 3, pairs=False, max_entries=29)


@on("cpu")
def test_default_limit_stops_a_search_of_ten_billion_pairs(backend):
    with pytest.raises(ValueError, match="max_hops=3"):
        rf.HopIndex(star(100_000), None, 100_001, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_hops": 0}, "max_hops"),
        ({"max_hops": 257}, "max_hops"),
        ({"max_hops": 2.5}, "max_hops"),
        ({"max_hops": None}, "max_hops"),
        ({"max_entries": 2**31}, "max_entries"),
        ({"pairs": False, "counts": False}, "nothing"),
        ({"num_nodes": 2}, "edge_index"),
        ({"num_nodes": (4, 4)}, "num_nodes"),
        ({"edge_type": -torch.ones(6, dtype=torch.long)}, "edge_type"),
        ({"edge_index": rf.Graph(star(3), None, 5)}, "Graph"),
    ],
)
def test_refuses(change, message):
    arguments = {"edge_index": star(3), "edge_type": None, "num_nodes": 4, "max_hops": 2}
    with pytest.raises(ValueError, match=message):
        rf.HopIndex(**arguments | change)


def test_takes_any_form_of_edges_and_keeps_its_own_copy():
    edges = random_edges()
    changing = edges.index.clone()
    indices = [
        rf.HopIndex(changing, edges.type, 6, 3),
        rf.HopIndex(edges.index.short(), edges.type.to(torch.int8), np.int64(6), np.int64(3)),
        rf.HopIndex(EdgeIndex(edges.index, sort_order="col"), edges.type, 6, 3),
        rf.HopIndex(rf.Graph(edges.index, edges.type, 6), None, 6, 3),
    ]
    changing.zero_()
    for index in indices:
        verify(index, edges.index, edges.type)


@pytest.mark.parametrize("pairs", [True, False])
def test_copies_pickles_and_moves(pairs):
    edges = random_edges()
    index, file = rf.HopIndex(edges.index, edges.type, 6, 3, pairs=pairs), io.BytesIO()
    torch.save(index, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    for twin in (loaded, pickle.loads(pickle.dumps(index)), copy.deepcopy(index), index.cpu()):
        assert twin.has_pairs == pairs
        verify(twin, edges.index, edges.type)
    moved = index.to("meta")
    assert moved.graph.buffer.is_meta and all(part.is_meta for part in moved.hops)
    assert not pairs or moved.reversed.buffer.is_meta
    with pytest.raises(ValueError, match="format version 99"):
        loaded.__setstate__(index.__getstate__() | {"version": 99})


@pytest.mark.parametrize(("max_hops", "workers"), [(None, 0), (3, 0), (3, 1)])
def test_collate_prepares_the_joined_graph(max_hops, workers):
    parts = [random_edges(nodes, 2 * nodes) for nodes in (3, 7, 1, 5)]
    data = [Data(edge_index=e.index, edge_type=e.type, num_nodes=e.nodes) for e in parts]
    batches = list(DataLoader(data, 2, collate_fn=rf.Collate(max_hops), num_workers=workers))
    assert [batch.num_nodes for batch in batches] == [10, 6]
    for batch in batches:
        graph = batch.graph if max_hops is None else batch.graph.graph
        assert torch.equal(graph.edge_index, batch.edge_index)
        assert torch.equal(graph.edge_type, batch.edge_type)
        if max_hops is not None:
            verify(batch.graph, batch.edge_index, batch.edge_type)
        assert batch.to("meta").graph.device.type == "meta"


def test_collate_refuses():
    with pytest.raises(ValueError, match="max_hops"):
        rf.Collate(0)
    with pytest.raises(TypeError, match="got dict"):
        rf.Collate()([{}])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(edges=graphs(), max_hops=st.integers(1, 4), typed=st.booleans())
def test_add_distance_edges(edges, max_hops, typed):
    count, relations = edges.index.size(1), 3 if typed else 1
    data = Data(edge_index=edges.index, edge_attr=torch.ones(count, 2), num_nodes=edges.nodes)
    if typed:
        data.edge_type = edges.type
    out = rf.AddDistanceEdges(max_hops, relations)(data)
    assert data.num_edges == count
    table = lengths(edges.index, edges.nodes)
    added = [(table == distance).nonzero().T for distance in range(2, max_hops + 1)]
    types = [torch.full_like(pairs[0], relations + i) for i, pairs in enumerate(added)]
    assert torch.equal(out.edge_index, torch.cat([edges.index, *added], 1))
    assert torch.equal(out.edge_type, torch.cat([edges.type * typed, *types]))
    assert out.edge_attr.shape == (out.num_edges, 2)
    assert out.edge_attr[:count].all() and not out.edge_attr[count:].any()


def test_add_distance_edges_refuses_types_that_would_collide():
    data = Data(edge_index=star(2), edge_type=torch.tensor([0, 1, 0, 1]), num_nodes=3)
    with pytest.raises(ValueError, match="edge_type"):
        rf.AddDistanceEdges(2)(data)


def test_add_distance_edges_pads_only_what_belongs_to_edges():
    propane = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    kept = {key: torch.rand(4) for key in ("y", "knowledge", "edge_label")}
    kept |= {"edge_label_index": propane.flip(0), "names": list("abcd")}
    padded = {key: torch.rand(4) for key in ("edge_weight", "ring_edge", "order")}
    data = Data(edge_index=propane, num_nodes=3, **kept, **padded)
    out = rf.AddDistanceEdges(2, edge_attrs=["order"])(data)
    assert all(out[key] is value for key, value in kept.items())
    assert all(out[key].tolist() == [*value.tolist(), 0, 0] for key, value in padded.items())
    with pytest.raises(ValueError, match=r"z has shape \[3\], but there are 4 edges"):
        rf.AddDistanceEdges(2, edge_attrs=["z"])(data.update({"z": torch.ones(3)}))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("pairs", [True, False])
@pytest.mark.no_kernel
def test_ctrl_c_stops_a_search(backend, pairs):
    """Left alone, each of these takes many seconds."""
    nodes, sent = 30000, []
    graph = rf.Graph(torch.randint(nodes, (2, 20 * nodes)), None, nodes)

    def interrupt():
        sent.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    (timer := threading.Timer(0.3, interrupt)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            rf.HopIndex(graph, None, nodes, 8, pairs=pairs, max_entries=2**29)
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, handler)
    assert time.process_time() - sent[0] < torch.get_num_threads()  # a second on each thread

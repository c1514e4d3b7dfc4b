"""`ADMPEConv` on raw edges: how often and how far it searches, and what it keeps."""

import gc
import weakref

import pytest
import torch
from cases import assert_close, on, random_edges, results
from hop_cases import admpe, graphs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import to_undirected

import resrgat_fast as rf
from resrgat_fast.nn import searches
from resrgat_fast.ops import hops

each_kind = pytest.mark.parametrize("edge_dim", [None, 2])


@pytest.fixture
def depths(monkeypatch):
    """The `max_hops` of each search."""
    found, search = [], hops._search
    monkeypatch.setattr(hops, "_search", lambda *args: found.append(args[2]) or search(*args))
    return found


def features(layer, nodes, count):
    x = torch.randn(nodes, layer.channels, dtype=layer.reach.dtype, requires_grad=True)
    return x, layer.edge_dim and torch.randn(count, layer.edge_dim).to(x).requires_grad_()


def run(layer, x, edges, edge_type, edge_attr, call=None):
    leaves = [x] if edge_attr is None else [x, edge_attr]
    return results((call or layer)(x, edges, edge_type, edge_attr), layer, leaves)


@each_kind
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    edges=graphs(),
    reaches=st.lists(st.sampled_from([-1, 1, 1.5, 2, 2.25, 3, 4.5, 5, 7]), min_size=6, max_size=6),
)
def test_a_shorter_search_changes_no_bit(edge_dim, edges, reaches):
    layer = rf.ADMPEConv(4, 3, edge_dim, max_hops=5)
    x, edge_attr = features(layer, edges.nodes, edges.index.size(1))
    index = rf.HopIndex(edges.index, edges.type, edges.nodes, 5)
    for reach in torch.tensor(reaches).view(2, 3):
        layer.reach.data = reach.float()
        expected = run(layer, x, index, None, edge_attr)
        assert_close(run(layer, x, edges.index, edges.type, edge_attr), expected, 0)


@each_kind
@pytest.mark.parametrize("prepared", [False, True])
def test_one_search_serves_all_layers_and_steps(edge_dim, prepared, depths):
    edges = random_edges(20, 30)
    layers = [rf.ADMPEConv(4, 3, edge_dim, init_hops=reach) for reach in (3, 1.5, 3.5)]
    x, edge_attr = features(layers[0], 20, 30)
    given = (rf.Graph(edges.index, edges.type, 20), None) if prepared else (edges.index, edges.type)

    def step():
        for layer in layers:
            expected = admpe(layer, x, edges.index, edges.type, edge_attr)
            assert_close(layer(x, *given, edge_attr), expected, 1e-5)
            rf.GATConv(4, 4)(x, edges.index)  # another graph is prepared in between

    with torch.inference_mode():
        step()
    step()
    assert depths == [4]
    for reach in (4.1, 3.9, 4.1):
        layers[1].reach.data[0] = reach
        step()
    assert depths == [4, 5]


@each_kind
@pytest.mark.parametrize("edited", ["index", "type"])
def test_an_edit_that_leaves_no_trace_is_seen(edge_dim, edited):
    edges, layer = random_edges(9, 14), rf.ADMPEConv(4, 3, edge_dim, init_hops=3)
    x, edge_attr = features(layer, 9, 14)
    before = layer(x, edges.index, edges.type, edge_attr)
    ids = getattr(edges, edited).numpy()
    ids[..., :5] = (ids[..., :5] + 1) % 3
    layer.reach.data[0] = 1
    expected = admpe(layer, x, edges.index, edges.type, edge_attr)
    assert_close(layer(x, edges.index, edges.type, edge_attr), expected, 1e-5)
    assert not torch.allclose(before, expected)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_search_goes_with_its_edges(prepared):
    layer, edges = rf.ADMPEConv(4, 1), torch.randint(6, (2, 9))
    edges = rf.Graph(edges, None, 6) if prepared else edges
    layer(torch.randn(6, 4), edges)
    kept = weakref.ref(searches._last.deepest[False])
    del edges
    gc.collect()
    assert kept() is None


@each_kind
def test_a_checkpointed_layer_reruns_after_a_deeper_search(edge_dim):
    edges = random_edges(20, 30)
    model = torch.nn.ModuleList(rf.ADMPEConv(4, 3, edge_dim, init_hops=k) for k in (1.5, 4))
    x, edge_attr = features(model[0], 20, 30)

    def gradients(call):
        out, ids = x, edges.index.clone()
        for layer in model:
            out = call(layer, out, ids, edges.type, edge_attr)
        model[0](x, edges.index.flip(0), edges.type, edge_attr)  # the kept searches go
        return results(out, model, [x])

    expected = gradients(lambda layer, *args: layer(*args))
    assert_close(gradients(lambda *args: checkpoint(*args, use_reentrant=False)), expected, 0)


def test_weights_of_a_subclass_get_every_hop(depths):
    class Decaying(rf.ADMPEConv):
        def hop_weight(self):
            return (-torch.arange(self.max_hops) / self.reach[:, None]).exp()

    Decaying(4, 1, max_hops=6, init_hops=1)(torch.randn(6, 4), torch.randint(6, (2, 9)))
    assert depths == [6]


@each_kind
def test_many_relations(backend, edge_dim):
    """Origins have more than three rows each, which the C++ kernel sums first."""
    layer = rf.ADMPEConv(4, 1100, edge_dim, max_hops=3, init_hops=2.5).double()
    edge_index, edge_type = torch.randint(8, (2, 40)), torch.randint(1100, (40,))
    x, edge_attr = features(layer, 9, 40)
    expected = run(layer, x, edge_index, edge_type, edge_attr, lambda *args: admpe(layer, *args))
    moved = [
        t if t is None else t.to(backend.device) for t in (x, edge_index, edge_type, edge_attr)
    ]
    assert_close(run(layer.to(backend.device), *moved), expected, 1e-9)
    if backend.name != "reference":
        assert backend.launched["khop_propagate"] and not backend.launched["khop_propagate_types"]


@on("cpu")
@each_kind
def test_ten_thousand_relations_take_the_room_of_their_pairs(backend, edge_dim):
    layer = rf.ADMPEConv(4, 10_000, edge_dim, init_hops=10)
    chain = torch.stack([torch.arange(2999), torch.arange(1, 3000)])
    x, edge_attr = features(layer, 3000, 2999)
    layer(x, chain, 9999 - chain[0], edge_attr).sum().backward()
    (index,) = searches._last.deepest.values()
    assert sum(part.nbytes for part in index.hops) < 12 * index.num_pairs < 12 * 30_000


@on("cpu")
def test_many_relations_compile(backend):
    torch._dynamo.reset()
    layer, counter = rf.ADMPEConv(4, 500, init_hops=2.5), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for nodes, count in [(23, 41), (12, 29)]:
        args = torch.randn(nodes, 4), torch.randint(nodes, (2, count)), torch.randint(500, (count,))
        assert_close(compiled(*args), admpe(layer, *args), 1e-5)
    assert counter.frame_count == 1
    assert not backend.launched["khop_propagate_types"]


@pytest.mark.parametrize(
    ("edge_dim", "message"),
    [(2, "3 hops.*90 pairs.*max_hops below 3"), (None, "9 edge types.*num_relations=3 or fewer")],
)
def test_too_large_a_search_names_what_would_help(edge_dim, message, monkeypatch):
    monkeypatch.setattr(searches, "DEFAULT_ENTRIES", 90)
    star = to_undirected(torch.stack([torch.zeros(9).long(), torch.arange(1, 10)]))
    layer = rf.ADMPEConv(4, 9, edge_dim, init_hops=2)
    x, edge_attr = features(layer, 10, 18)
    with pytest.raises(ValueError, match=message):
        layer(x, star, torch.arange(18) % 9, edge_attr)
    layer.reach.data.fill_(1.5)
    layer(x, star, torch.arange(18) % 9, edge_attr)

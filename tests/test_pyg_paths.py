"""The drop-ins' choice of path: sparse matrices, small inputs, and relations with few edges."""

import copy
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.index import index2ptr

import resrgat_fast as rf
from resrgat_fast.nn.product import fast_linear
from resrgat_fast.nn.pyg_layers import DROP_INS, linked, paths

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse.*(beta|CSR format|invariant)")

ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
ON_MATRICES = [
    kind.__name__
    for kind in DROP_INS.values()
    if kind.matrix_values in ("edge_attr", "edge_weight") and "edge_type" not in kind.edge_data
]
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
WIDTH = 4


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float64, device=device, requires_grad=True)


def twins(name, edge_dim=None, device="cpu", **options):
    kind = getattr(rf, name)
    stock = kind.stock(**kind.example(WIDTH, 2, edge_dim, 3) | options).double().to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return stock, rf.accelerate(copy.deepcopy(stock))


def matrix(values, targets, sources, layout=torch.sparse_csr):
    """One entry for each value, with a loop among them."""
    place = torch.randperm(targets * sources - 1)[: len(values) - 1] + 1
    place = torch.cat([place.new_zeros(1), place]).sort().values.to(values.device)
    row, column = place // sources, place % sources
    size = targets, sources, *values.shape[1:]
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(torch.stack([row, column]), values, size).coalesce()
    csr = torch.sparse_csr_tensor(index2ptr(row, targets), column, values, size)
    return csr if layout is torch.sparse_csr else csr.to_sparse_csc()


def assert_same(layers, leaves, call, reason=None):
    """`call(layer)` agrees in its result and every gradient, and ours took the stated path."""
    results = []
    with paths.recording() as taken:
        for layer in layers:
            out = call(layer)
            wanted = [*leaves, *layer.parameters()]
            grads = torch.autograd.grad(out.sin().sum(), wanted, materialize_grads=True)
            results.append([out, *grads])
    assert taken == {layers[1]: [reason]}
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


@pytest.mark.parametrize("name", ON_MATRICES)
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_sparse_matrix_and_its_values(backend, name, layout):
    featured = getattr(rf, name).matrix_values == "edge_attr"
    layers = twins(name, 3 if featured else None)
    x, values = leaf(7, WIDTH), leaf(16, 3) if featured else leaf(16)
    values.requires_grad_(layout == "csr")  # PyG cannot differentiate all it does with COO

    def call(layer):
        return layer(x, seeded(matrix, values.abs(), 7, 7, LAYOUTS[layout]))

    assert_same(layers, [x, values][: 1 + values.requires_grad], call)


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("sizes", [(9, 6), (5, 8)])
def test_attention_ignores_scalar_values_of_a_bipartite_matrix(backend, name, sizes):
    options = {} if name == "TransformerConv" else {"fill_value": 1.0}
    layers = twins(name, device=backend.device, **options)
    x = tuple(leaf(size, WIDTH, device=backend.device) for size in sizes)
    adjacency = matrix(torch.rand(16, device=backend.device), *sizes[::-1])
    assert_same(layers, x, lambda layer: layer(x, adjacency))


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_takes_the_csc_matrix_that_pyg_refuses(name):
    (stock, ours), x, adjacency = twins(name), leaf(7, WIDTH), matrix(torch.ones(16), 7, 7)
    torch.testing.assert_close(ours(x, adjacency.to_sparse_csc()), stock(x, adjacency))


@pytest.mark.parametrize(
    ("name", "options"),
    [("GATConv", {}), ("GATConv", {"add_self_loops": False}), ("TransformerConv", {})],
)
def test_repeated_entries_count_as_in_pyg(name, options):
    """`GATConv` merges them only while it adds loops."""
    x, values = leaf(3, WIDTH), leaf(5, 3)
    ids = torch.tensor([[0, 0, 0, 1, 2], [2, 1, 1, 0, 2]])

    def call(layer):
        claims = {"is_coalesced": True, "check_invariants": False}
        return layer(x, torch.sparse_coo_tensor(ids, values.detach(), (3, 3, 3), **claims))

    merges = name == "GATConv" and not options
    reason = "PyG merges the matrix's repeated entries" if merges else None
    assert_same(twins(name, 3, **options), [x], call, reason)


def test_an_edited_matrix_is_read_again_and_an_unchanged_one_is_sorted_once():
    (stock, ours), x, adjacency = twins("GATConv"), leaf(7, WIDTH), matrix(torch.ones(16), 7, 7)
    with torch.inference_mode():
        first, second = (ours.read_graph(x, adjacency)[0] for _ in range(2))
    assert first.buffer is second.buffer
    before = ours(x, adjacency)
    adjacency.col_indices().numpy()[:] = 6 - adjacency.col_indices().numpy()
    assert not torch.allclose(ours(x, adjacency), before)
    torch.testing.assert_close(ours(x, adjacency), stock(x, adjacency))


@pytest.mark.parametrize("name", sorted({"GATConv", "GCNConv", "SAGEConv"} & set(ON_MATRICES)))
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_compiled_model_takes_a_sparse_matrix(backend, name):
    (stock, ours), x = twins(name), leaf(7, WIDTH)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager")
    for adjacency in (matrix(torch.rand(count).double(), 7, 7) for count in (16, 12)):
        torch.testing.assert_close(compiled(x, adjacency), stock(x, adjacency))


@pytest.mark.parametrize("name", ATTENTION)
def test_weights_beside_a_sparse_matrix_are_pygs(name):
    (stock, ours), x, adjacency = twins(name), leaf(7, WIDTH), matrix(torch.ones(16), 7, 7)
    found, expected = (each(x, adjacency, return_attention_weights=True) for each in (ours, stock))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ATTENTION)
def test_an_edge_index_object_runs_the_kernels(name):
    x, edges = leaf(7, WIDTH), EdgeIndex(torch.randint(7, (2, 16)), sparse_size=(7, 7))
    edges = edges.sort_by("col")[0]
    assert_same(twins(name), [x], lambda layer: layer(x, edges))


def test_an_edge_index_object_gives_the_number_of_targets():
    x, edges = leaf(7, WIDTH), EdgeIndex(torch.randint(3, (2, 16)), sparse_size=(7, 4))
    layers = twins("GATConv", add_self_loops=False)
    reason = "only the EdgeIndex says how many targets there are"
    assert_same(layers, [x], lambda layer: layer((x, None), edges), reason)


def test_a_small_input_takes_pygs_code_only_in_a_plain_eager_call(monkeypatch):
    monkeypatch.setattr(rf.GATConv, "few_edges", (10, 0))
    layers, x = twins("GATConv"), leaf(7, WIDTH)
    few, many = torch.randint(7, (2, 9)), torch.randint(7, (2, 10))
    assert_same(layers, [x], lambda layer: layer(x, few), paths.FASTER)
    assert_same(layers, [x], lambda layer: layer(x, many))
    with rf.use_backend("cpu"):
        assert_same(layers, [x], lambda layer: layer(x, few))
    monkeypatch.setattr(rf.GATConv, "run_stock", None)
    compiled = torch.compile(layers[1], backend="eager", fullgraph=True, dynamic=True)
    compiled(x, few)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x, many), layers[0](x, many))
    exported = torch.export.export(layers[1], (x, few)).module()
    torch.testing.assert_close(exported(x, few), layers[1](x, rf.Graph(few, None, 7)))


def test_a_removable_fallback_warns_once_and_no_other_does(monkeypatch):
    monkeypatch.setattr(paths, "_warned", set())
    x, edges = leaf(7, WIDTH), torch.randint(7, (2, 16))
    flipped, other = (twins("GATConv", flow="target_to_source")[1] for _ in range(2))
    with pytest.warns(UserWarning, match="GATConv runs PyG's own code.*flip the edges") as caught:
        flipped(x, edges)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flipped(x, edges), other(x, edges), twins("GATConv", aggr="max")[1](x, edges)


@pytest.fixture
def narrowed(monkeypatch):
    """Lists each use of the linked nodes alone, which a graph of any size may now make."""
    uses, spread = [], linked.Linked.spread
    monkeypatch.setattr(linked, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(linked.Linked, "spread", lambda *args: uses.append(1) or spread(*args))
    return uses


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"add_self_loops": False, "residual": True}),
        ("GATConv", {"add_self_loops": False, "in_channels": (WIDTH, WIDTH), "concat": False}),
        ("GATv2Conv", {"add_self_loops": False, "share_weights": True, "residual": True}),
        ("TransformerConv", {}),
        ("TransformerConv", {"beta": True, "concat": False}),
    ],
)
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("count", [0, 8])
def test_a_relation_with_few_edges_maps_their_nodes_alone(narrowed, name, options, paired, count):
    leaves = [leaf(30, WIDTH), leaf(20, WIDTH), leaf(count, 3)]
    x, edges = tuple(leaves[:2]) if paired else leaves[0], torch.randint(6, (2, count)) * 3
    assert_same(twins(name, 3, **options), leaves, lambda layer: layer(x, edges, leaves[2]))
    assert narrowed == [1]


def test_self_loops_and_hooked_modules_need_all_nodes(narrowed):
    x, edges, seen = leaf(30, WIDTH), torch.randint(30, (2, 8)), []
    assert_same(twins("GATConv"), [x], lambda layer: layer(x, edges))
    layer = twins("TransformerConv")[1]
    layer.lin_key.register_forward_hook(lambda module, args, out: seen.append(len(out)))
    layer(x, edges)
    assert seen == [30] and not narrowed


@pytest.mark.parametrize("shape", [(3, 5), (70, 33)])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_the_cpp_product_is_a_linear_map(backend, shape, biased, monkeypatch):
    monkeypatch.setattr("resrgat_fast.nn.product._IS_FAST", True)
    lines = 200 * max(torch.get_num_threads(), 2)
    tensors = [leaf(shape[1], lines).T, leaf(*shape), leaf(shape[0])][: 2 + biased]
    outs = fast_linear(*(t.float() for t in tensors)), torch.nn.functional.linear(*tensors)
    found, expected = ([out, *torch.autograd.grad(out.sin().sum(), tensors)] for out in outs)
    assert backend.launched == {"project": 1, "project_backward": 1}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False)


def test_hetero_relations_keep_pygs_results(narrowed):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GATConv((-1, -1), 2, heads=2, add_self_loops=False)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    x = {"a": torch.randn(30, 3), "b": torch.randn(20, 5)}
    edges = {(s, "to", t): torch.randint(20, (2, 6)) for s in "ab" for t in "ab"}
    model = rf.accelerate(pyg.to_hetero(Net(), (list(x), list(edges))))
    found = [model(x, edges) for _ in range(2)]  # the first call makes the lazy weights
    assert len(narrowed) == len(edges)
    torch.testing.assert_close(found, [rf.restore(model)(x, edges)] * 2)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GINConv"])
def test_a_matrix_product_is_left_to_pyg_unless_it_is_large_and_differentiated(name):
    layer, x = twins(name)[1], leaf(100, WIDTH)
    large, small = (matrix(torch.rand(count).double(), 100, 100) for count in (9000, 16))
    with paths.recording() as taken:
        layer(x, large), layer(x, small), layer(x.detach(), large)
        with torch.no_grad():
            layer(x, large)
    assert taken[layer] == [None, *[None if name == "GCNConv" else paths.FASTER] * 3]

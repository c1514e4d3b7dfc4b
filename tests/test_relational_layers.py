"""The R-GCN, RGAT and HGT drop-ins against PyG's own, in values and in every gradient."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from cases import on
from torch_geometric.utils import to_torch_coo_tensor

import resrgat_fast as rf

RELATIONS = 4  # the last never occurs
RGCNS = ["RGCNConv", "FastRGCNConv"]
RGCN_OPTIONS = [
    {},
    {"aggr": "add", "root_weight": False},
    {"num_bases": 3, "bias": False},
    {"num_blocks": 2},
]
RGAT_OPTIONS = [
    {"heads": 2},
    {"num_bases": 3, "concat": False, "heads": 3, "bias": False},
    {"num_blocks": 2, "heads": 3, "negative_slope": 0.7},
    {"edge_dim": 3, "heads": 2},
    {"edge_dim": 1, "heads": 2, "attention_mechanism": "within-relation"},
]
METADATA = (
    ["author", "paper", "venue"],
    [
        ("author", "writes", "paper"),
        ("paper", "cites", "paper"),
        ("venue", "prints", "paper"),
        ("paper", "by", "author"),
    ],
)
SIZES = {"paper": 7, "venue": 2, "author": 5}


quickly = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float64, device=device, requires_grad=True)


def edges(sources, targets, device="cpu", count=30):
    """With repeated edges, and a last target that has none."""
    index = torch.stack([torch.randint(sources, (count,)), torch.randint(targets - 1, (count,))])
    types = torch.randint(RELATIONS - 1, (count,))
    return torch.cat([index, index[:, :3]], 1).to(device), torch.cat([types, types[:3]]).to(device)


def pair(name, *args, device="cpu", **options):
    stock = getattr(pyg, name)(*args, **options).double().to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours = getattr(rf, name)(*args, **options).double().to(device)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def assert_same(layers, leaves, *args, **kwargs):
    results = []
    for layer in layers:
        out = layer(*args, **kwargs)
        found = torch.utils._pytree.tree_leaves(out)
        loss = sum(t.sin().sum() for t in found if t.is_floating_point() and not t.is_sparse)
        grads = torch.autograd.grad(loss, [*leaves, *layer.parameters()], allow_unused=True)
        results.append([out, *grads])
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)


@quickly
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("options", RGCN_OPTIONS, ids=str)
@pytest.mark.parametrize("name", RGCNS)
def test_rgcn(backend, name, options, paired):
    device = backend.device
    layers = pair(name, (4, 3) if paired else 4, 6, RELATIONS, device=device, **options)
    x = [leaf(7, 4, device=device), leaf(5, 3, device=device)][: 1 + paired]
    assert_same(layers, x, tuple(x) if paired else x[0], *edges(7, len(x[-1]), device))
    assert backend.name == "reference" or backend.launched["rgcn_backward"] == 1


@quickly
@pytest.mark.parametrize("ids", ["none", "given", "pair", "targets"])
@pytest.mark.parametrize("options", RGCN_OPTIONS[:3], ids=str)
@pytest.mark.parametrize("name", RGCNS)
def test_rgcn_on_node_ids(backend, name, options, ids):
    device = backend.device
    source, target = (torch.tensor(i, device=device) for i in ([3, 0, 3, 6, 1], [2, 2, 5, 0]))
    x = {"none": None, "given": source, "pair": (source, target), "targets": (None, target)}[ids]
    layers = pair(name, 7, 3, RELATIONS, device=device, **options)
    assert_same(layers, [], x, *edges(5, 4, device))


@quickly
@pytest.mark.parametrize("weighs", [None, False])
@pytest.mark.parametrize("options", RGAT_OPTIONS, ids=str)
def test_rgat(backend, options, weighs):
    device = backend.device
    layers, leaves = pair("RGATConv", 4, 4, RELATIONS, device=device, **options), []
    index, types = edges(7, 7, device)
    if "edge_dim" in options:
        leaves = [leaf(*[len(types), 3][: options["edge_dim"]], device=device)]
    x = leaf(7, 4, device=device)
    assert_same(layers, [x, *leaves], x, index, types, *leaves, return_attention_weights=weighs)


@quickly
def test_rgat_on_a_pair(backend):
    x = leaf(7, 4, device=backend.device), leaf(5, 4, device=backend.device)
    layers = pair("RGATConv", 4, 3, RELATIONS, heads=2, device=backend.device)
    assert_same(layers, x, x, *edges(7, 5, backend.device), size=(7, 5))


@quickly
@pytest.mark.parametrize("mechanism", ["across-relation", "within-relation"])
def test_rgat_drops_weights_after_returning_them(backend, mechanism):
    options = {"dropout": 0.5, "attention_mechanism": mechanism, "bias": False}
    _, layer = pair("RGATConv", 4, 3, RELATIONS, device=backend.device, **options)
    x, index = leaf(64, 4, device=backend.device), torch.arange(64, device=backend.device)
    graph = index.expand(2, -1), index % RELATIONS
    whole = layer.eval()(x, *graph)
    out, (_, alpha) = layer.train()(x, *graph, return_attention_weights=True)
    assert (alpha == 1).all()
    for dropped in (out, layer(x, *graph)):
        kept = dropped.any(1)
        assert 16 < kept.sum() < 48
        torch.testing.assert_close(dropped[kept], 2 * whole[kept])


@quickly
@pytest.mark.parametrize("name", ["FastRGCNConv", "RGATConv"])
def test_types_in_a_sparse_matrix(backend, name):
    index = torch.ones(6, 6).triu().nonzero().T.to(backend.device)
    matrix = to_torch_coo_tensor(index, index.sum(0) % RELATIONS, size=(6, 6))
    x, layers = (
        leaf(6, 4, device=backend.device),
        pair(name, 4, 3, RELATIONS, device=backend.device),
    )
    if name == "RGATConv":  # PyG's reads no types from the values
        assert_same(layers, [x], x, matrix, matrix.values(), return_attention_weights=True)
    else:
        assert_same(layers, [x], x, matrix)


def hetero_inputs(kinds, widths, device="cpu"):
    x = {kind: leaf(size, widths[kind], device=device) for kind, size in SIZES.items()}
    return x, {kind: edges(SIZES[kind[0]], SIZES[kind[2]], device, 9)[0] for kind in kinds}


@quickly
@pytest.mark.parametrize("present", [[0, 1, 2, 3], [0, 2], [3]], ids=str)
def test_hgt(backend, present):
    """The features come in another order than the metadata's, and `venue` receives nothing."""
    widths = {"author": 6, "paper": 6, "venue": 3} | ({"paper": 4} if len(present) == 2 else {})
    layers = pair("HGTConv", widths, 6, METADATA, heads=2, device=backend.device)
    x, index = hetero_inputs([METADATA[1][at] for at in present], widths, backend.device)
    assert_same(layers, x.values(), x, index)
    assert list(layers[1](x, index)) == list(layers[0](x, index)) == ["author", "paper"]


@quickly
def test_hgt_with_lazy_widths_and_sparse_matrices(backend):
    x, index = hetero_inputs(METADATA[1], {"author": 6, "paper": 2, "venue": 3}, backend.device)
    for kind in METADATA[1][:2]:
        size = SIZES[kind[2]], SIZES[kind[0]]
        index[kind] = to_torch_coo_tensor(index[kind].flip(0), size=size)
    ours = rf.HGTConv(-1, 6, METADATA, heads=3).double().to(backend.device)
    ours(x, index)
    stock = copy.deepcopy(ours)
    stock.__class__ = pyg.HGTConv
    assert_same([stock, ours], x.values(), x, index)


@on("triton")
@pytest.mark.parametrize(
    "check",
    [
        lambda backend: test_rgcn(backend, "RGCNConv", RGCN_OPTIONS[1], False),
        lambda backend: test_rgcn(backend, "RGCNConv", RGCN_OPTIONS[3], True),
        lambda backend: test_rgcn_on_node_ids(backend, "RGCNConv", {}, "none"),
        lambda backend: test_rgcn_on_node_ids(backend, "RGCNConv", RGCN_OPTIONS[2], "pair"),
        lambda backend: test_rgat(backend, RGAT_OPTIONS[2], None),
        lambda backend: test_rgat(backend, RGAT_OPTIONS[4], False),
    ],
    ids=["sum", "blocks", "table", "bases", "rgat-blocks", "within-relation"],
)
def test_options_that_reach_other_triton_code(backend, check):
    check(backend)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("RGCNConv", {"aggr": "max"}, "aggregation"),
        ("RGATConv", {"mod": "f-scaled"}, "mod is f-scaled"),
        (
            "RGATConv",
            {"attention_mode": "multiplicative-self-attention", "dim": 2},
            "multiplicative",
        ),
    ],
)
def test_rare_options_run_pygs_code(name, options, reason):
    (stock, ours), x, graph = pair(name, 4, 3, RELATIONS, **options), leaf(7, 4), edges(7, 7)
    assert reason in ours.why_stock(x, *graph)
    assert_same([stock, ours], [x], x, *graph)
    torch.testing.assert_close(ours(x, rf.Graph(*graph, 7)), stock(x, *graph))


def test_rgat_leaves_the_weights_of_a_small_graph_to_pyg():
    layer, x = rf.RGATConv(32, 16, RELATIONS, heads=2), torch.randn(7, 32)
    assert "faster" in layer.why_stock(x, *edges(7, 7), None, True)
    assert layer.why_stock(x, *edges(7, 7), None, None) is None
    assert layer.why_stock(x, *edges(7, 7, count=300), None, True) is None


def test_hgt_keeps_pygs_result_for_edge_types_in_another_order():
    layers = pair("HGTConv", 6, 6, METADATA, heads=2)
    x, index = hetero_inputs(METADATA[1], dict.fromkeys(SIZES, 6))
    turned = dict(reversed(index.items()))
    assert not torch.allclose(layers[0](x, turned)["paper"], layers[0](x, index)["paper"])
    assert "metadata's order" in layers[1].why_stock(x, turned)
    assert_same(layers, x.values(), x, turned)


def test_ids_that_would_reach_another_node_are_refused():
    x, index = hetero_inputs(METADATA[1], dict.fromkeys(SIZES, 6))
    index["venue", "prints", "paper"][0, 0] = 2
    with pytest.raises(ValueError, match=r"'prints'.* source id 2, which is outside \[0, 2\)"):
        rf.HGTConv(6, 6, METADATA).double()(x, index)
    for bases in (None, 2):
        layer = rf.RGCNConv(7, 3, RELATIONS, bases, root_weight=False)
        with pytest.raises(ValueError, match="x holds the node id 7"):
            layer(torch.tensor([0, 7, 1]), *edges(3, 3))

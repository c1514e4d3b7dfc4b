"""The drop-ins that sum their messages against PyG's own, in values and in every gradient."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from cases import assert_close, on, results
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.utils import to_torch_csr_tensor

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers import paths
from resrgat_fast.nn.pyg_layers.examples import Example

EDGES = 19


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float64, device=device, requires_grad=True)


def weights(device="cpu"):
    return (torch.rand(EDGES, dtype=torch.float64, device=device) + 0.5).requires_grad_()


def edges(sources=7, targets=7, device="cpu"):
    """A repeated loop, a repeated edge, and a last target that only sends."""
    random = torch.stack([torch.randint(sources, (13,)), torch.randint(targets - 1, (13,))])
    fixed = torch.tensor([[0, 1, 1, 2, 2, sources - 1], [0, 1, 1, 3, 3, 0]])
    return torch.cat([random, fixed], 1).to(device)


def mlp(width):
    return nn.Sequential(nn.Linear(width, 3), nn.Tanh())


def pair(stock, device="cpu"):
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    return stock.to(device, torch.float64), rf.accelerate(copy.deepcopy(stock))


def assert_same(layers, *args, kernels=True):
    flat = [t for arg in args for t in (arg if isinstance(arg, tuple) else (arg,))]
    leaves = [t for t in flat if isinstance(t, torch.Tensor) and t.requires_grad]
    with paths.recording() as taken:
        theirs, ours = (results(layer(*args), layer, leaves, strict=False) for layer in layers)
    assert_close(ours, theirs, 1e-9)
    assert (taken[layers[1]] == [None]) == kernels, taken


def for_options(backend, **strategies):
    """Draws a few combinations of the options, the same in each run."""
    count = 4 if backend.interpreted else 40
    checks = {"suppress_health_check": list(HealthCheck), "deadline": None, "database": None}

    def run(check):
        @settings(max_examples=count, derandomize=True, **checks)
        @given(st.fixed_dictionaries(strategies))
        def each(options):
            torch.manual_seed(0)
            check(**options)

        each()

    return run


FLAG, SIDES = st.booleans(), st.sampled_from(["one", "pair", "no targets"])
AGGR = st.sampled_from(["sum", "mean"])


def features(sides, device, target_width=4):
    """`x`, `edge_index` and `size`."""
    source = leaf(7, 4, device=device)
    if sides == "one":
        return source, edges(device=device), None
    if sides == "pair":
        return (source, leaf(5, target_width, device=device)), edges(7, 5, device), None
    return (source, None), edges(7, 9, device), (7, 9)


def test_gcn(backend):
    forms = st.sampled_from([(True, True), (True, False), (False, False)])
    flags = dict.fromkeys(("weighted", "improved", "cached", "bias"), FLAG)

    @for_options(backend, form=forms, out=st.sampled_from([3, 5]), **flags)
    def _(form, out, weighted, **options):
        device, options = backend.device, options | {"normalize": form[0]}
        layers = pair(pyg.GCNConv(4, out, add_self_loops=form[1], **options), device)
        for _ in range(1 + options["cached"]):  # a cache outlives the edges that filled it
            weight = weights(device).requires_grad_(not options["cached"]) if weighted else None
            assert_same(layers, leaf(7, 4, device=device), edges(device=device), weight)


@on("cpu")
@pytest.mark.parametrize("options", [{}, {"improved": True}, {"cached": True}], ids=str)
def test_gcn_adds_its_loops_to_those_of_a_sparse_matrix(backend, options):
    matrix = to_torch_csr_tensor(edges().flip(0), weights().detach(), (7, 7))
    layers = pair(pyg.GCNConv(4, 3, **options))
    for _ in range(2):
        assert_same(layers, leaf(7, 4), matrix)


@on("cpu")
def test_gcn_shares_its_cache_with_pyg(backend):
    stock, ours = pair(pyg.GCNConv(4, 3, cached=True))
    x, first = leaf(7, 4), edges()
    expected = ours(x, rf.Graph(first, None, 7))
    assert_close(stock(x, first), expected, 1e-9)
    assert_close(rf.restore(ours)(x, edges()), expected, 1e-9)
    assert_close(rf.accelerate(stock)(x, edges()), expected, 1e-9)


def test_sage(backend):
    flags = dict.fromkeys(("normalize", "root_weight", "project", "bias"), FLAG)

    @for_options(backend, sides=SIDES, out=st.sampled_from([3, 5]), aggr=AGGR, **flags)
    def _(sides, out, **options):
        layers = pair(pyg.SAGEConv(4 if sides == "one" else (4, 2), out, **options), backend.device)
        assert_same(layers, *features(sides, backend.device, 2))


def test_gin(backend):
    @for_options(backend, sides=SIDES, aggr=AGGR, train_eps=FLAG)
    def _(sides, **options):
        layers = pair(pyg.GINConv(mlp(4), 0.3, **options), backend.device)
        assert_same(layers, *features(sides, backend.device))


def test_gine(backend):
    @for_options(backend, sides=SIDES, edge_dim=st.sampled_from([None, 1, 3, 20]), train_eps=FLAG)
    def _(sides, **options):
        layers = pair(pyg.GINEConv(mlp(4), 0.3, **options), backend.device)
        x, edge_index, size = features(sides, backend.device)
        edge_attr = leaf(EDGES, options["edge_dim"] or 4, device=backend.device)
        assert_same(layers, x, edge_index, edge_attr, size)


def test_res_gated(backend):
    widths = st.sampled_from([None, 1, 3, 20])

    @for_options(backend, paired=FLAG, edge_dim=widths, root_weight=FLAG, bias=FLAG)
    def _(paired, edge_dim, **options):
        stock = pyg.ResGatedGraphConv((4, 2) if paired else 4, 3, edge_dim=edge_dim, **options)
        x, edge_index, _ = features("pair" if paired else "one", backend.device, 2)
        edge_attr = edge_dim and leaf(EDGES, edge_dim, device=backend.device)
        assert_same(pair(stock, backend.device), x, edge_index, edge_attr)


@on("cpu")
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "ResGatedGraphConv"])
def test_lazy_channels_draw_pygs_weights(backend, name):
    x, edge_index, outs = torch.randn(7, 4), edges(), []
    for package in (pyg, rf):
        torch.manual_seed(1)
        outs.append(getattr(package, name)(-1, 3)(x, edge_index))
    assert_close(*outs, 1e-5)


@on("cpu")  # which keeps graphs this small on the kernels
@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "build, shape, others",
    [
        (lambda: pyg.GCNConv(4, 3), (2, 7, 4), []),
        (lambda: pyg.GCNConv(4, 3), (7, 4), [torch.ones(EDGES)]),
        (lambda: pyg.GCNConv(4, 3, aggr="mean"), (7, 4), []),
        (lambda: pyg.SAGEConv(4, 3, "max"), (7, 4), []),
        (lambda: pyg.SAGEConv(4, 3, ["mean", "sum"]), (7, 4), []),
        (lambda: pyg.GINConv(mlp(4)), (2, 7, 4), []),
        (lambda: pyg.GINEConv(mlp(4)), (7, 4), [torch.ones(EDGES, 4, dtype=torch.long)]),
        (lambda: pyg.GINEConv(mlp(4), aggr="mean"), (7, 4), [leaf(EDGES, 4)]),
        (lambda: pyg.ResGatedGraphConv(4, 3, nn.Tanh()), (7, 4), []),
    ],
)
def test_rare_forms_take_pygs_path(backend, build, shape, others):
    assert_same(pair(build()), leaf(*shape), edges(), *others, kernels=False)


@on("cpu")  # which keeps graphs this small on the kernels
@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "build, others, error",
    [
        (lambda: rf.GINEConv(mlp(4)), [], "edge_attr is missing"),
        (lambda: rf.GINEConv(mlp(4)), [torch.ones(EDGES, 2)], "build the layer with edge_dim"),
        (lambda: rf.ResGatedGraphConv(4, 3, edge_dim=2), [], "edge_attr is missing"),
        (lambda: rf.ResGatedGraphConv(4, 3), [torch.ones(EDGES, 2)], "built without edge_dim"),
        (lambda: rf.GCNConv(4, 3), [torch.ones(EDGES, 2)], r"edge_weight must have shape \[19\]"),
    ],
)
def test_missing_or_unexpected_edge_data(backend, build, others, error):
    with pytest.raises(ValueError, match=error):
        build()(torch.randn(7, 4), edges(), *others)


@pytest.mark.parametrize("name, narrow", [("SAGEConv", 2), ("GINConv", 2), ("GINEConv", 4)])
def test_few_channels_on_raw_edges_are_left_to_pyg(name, narrow):
    raw = torch.randint(50, (2, 2000))
    graph = rf.Graph(raw, None, 50)
    for width, form, path in (narrow, raw, paths.FASTER), (narrow, graph, None), (5, raw, None):
        example = Example(getattr(rf, name), width, 1, None, 1)
        layer, x, attr = example.ours(), torch.randn(50, width), torch.randn(2000, width)
        with paths.recording() as taken:
            layer(*example.arguments(x, form, None, attr))
        assert taken[layer] == [path]

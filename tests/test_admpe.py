import pytest
import torch
import torch.nn.functional as F
from cases import Trial, assert_close, on, random_edges
from hop_cases import LAYERS, OPTIONS, admpe, propagate
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import k_hop_subgraph

import resrgat_fast as rf

CASES = LAYERS | OPTIONS


def far_term(layer, edges):
    values = layer.type_values[edges.type]
    return layer.lin_edge(propagate(values, layer.hop_weight(), edges.index, edges.type, 6))


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_dense(backend, name):
    trial = Trial(CASES[name], backend.device, random_edges(9, 14))
    trial.verify()
    trial.verify(trial.prepared())


@on("reference", "cpu")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("nodes", [0, 1, 4])
def test_without_edges_every_parameter_gets_a_gradient(backend, name, nodes):
    Trial(CASES[name], edges=random_edges(nodes, 0)).verify()


@pytest.mark.parametrize("edge_dim", [2, 9])
def test_any_edge_width_and_an_index_that_reaches_further(edge_dim):
    edges, layer = random_edges(9, 14), rf.ADMPEConv(4, 3, edge_dim, max_hops=2)
    x, edge_attr = torch.randn(9, 4), torch.randn(14, edge_dim)
    expected = admpe(layer, x, edges.index, edges.type, edge_attr)
    for prepared in (
        rf.Graph(edges.index, edges.type, 9),
        rf.HopIndex(edges.index, edges.type, 9, 5),
    ):
        assert_close(layer(x, prepared, edge_attr=edge_attr), expected, 1e-5)


def test_initial_reach():
    assert rf.ADMPEConv(4, 2, init_hops=3).hops.tolist() == [3, 3]
    layer = rf.ADMPEConv(4, 2, init_hops=torch.tensor([1, 2.5]))
    layer.reach.data += 1
    layer.reset_parameters()
    assert layer.hops.tolist() == [1, 2.5]
    assert set(rf.ADMPEConv(4, 200, max_hops=4).hops.tolist()) == {1, 2, 3, 4}


def test_a_whole_reach_has_the_mean_of_its_two_slopes():
    layer = rf.ADMPEConv(4, 1, max_hops=4, init_hops=2)
    weight = layer.hop_weight()
    assert weight.tolist() == [[1, 1, 0, 0]]
    (weight * torch.tensor([1, 10, 100, 1000])).sum().backward()
    assert layer.reach.grad.item() == 55


@pytest.mark.parametrize(("sign", "expected"), [(1, [0, 1, 1, 1]), (-1, [-1, -1, -1, 0])])
def test_beyond_a_bound_only_a_gradient_that_leads_back_is_passed(sign, expected):
    layer = rf.ADMPEConv(4, 4, max_hops=4)
    layer.reach.data = torch.tensor([-2.0, 1.0, 4.0, 7.0])
    assert layer.hops.tolist() == [1, 1, 4, 4]
    (sign * layer.hops).sum().backward()
    assert layer.reach.grad.tolist() == expected


@pytest.mark.parametrize("start", [[1, 5], [6, 3]])
def test_reach_is_learned_from_a_wrong_start(start):
    """A node's label sums the features of type 0 edges within 4 hops, and of type 1 within 1."""
    child = torch.arange(1, 300)
    tree = torch.stack([child, (child - torch.randint(1, 4, (299,))).clamp(min=0)])
    edge_index, edge_type = torch.cat([tree, tree.flip(0)], 1), torch.randint(2, (598,))
    x = torch.zeros(300, 8)
    truth = torch.tensor([[1.0, 1, 1, 1], [1, 0, 0, 0]])
    reaches = propagate(torch.eye(598), truth, edge_index, edge_type, 300)

    index = rf.HopIndex(edge_index, edge_type, 300, 6)
    layer, head = rf.ADMPEConv(8, 2, 1, max_hops=6, init_hops=start), nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=0.03)
    for _ in range(300):
        edge_attr = torch.randn(598, 1)
        optimizer.zero_grad()
        F.mse_loss(head(layer(x, index, edge_attr=edge_attr)), reaches @ edge_attr).backward()
        optimizer.step()
    assert layer.hops.tolist() == pytest.approx([4, 1], abs=0.1)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: pyg.GCNConv(4, 4), ()),
        (lambda: pyg.RGCNConv(4, 4, 3), ("edge_type",)),
        (lambda: pyg.GINEConv(nn.Linear(4, 4)), ("edge_attr",)),
        (lambda: rf.GATv2Conv(4, 2, heads=2, edge_dim=4), ("edge_attr",)),
        (lambda: rf.TransformerConv(4, 4), ()),
        (lambda: rf.ResRGATConv(4, 2), ()),
        (lambda: rf.ResRGATConv(4, 2, edge_dim=4), ("edge_attr",)),
        (lambda: rf.ResRGATConv(4, 2, 3), ("edge_type", "edge_attr")),
        (lambda: rf.ResRGAT(4, 2, num_relations=3), ("edge_type",)),
    ],
)
def test_wraps_a_conv_and_keeps_its_weights(make, keywords):
    edges, x, conv = random_edges(), torch.randn(6, 4), make()
    given = {"edge_type": edges.type, "edge_attr": torch.randn(13, 4)}
    given = {key: given[key] for key in keywords}
    local = conv(x, edges.index, **given)
    layer = rf.ADMPEConv(4, 3, max_hops=3, conv=conv)
    expected, edge_attr = local + far_term(layer, edges), given.get("edge_attr")
    index = rf.HopIndex(edges.index, edges.type, 6, 3, pairs=False)
    assert_close(layer(x, edges.index, edges.type, edge_attr), expected, 1e-5)
    out = layer(x, index, edge_attr=edge_attr)
    assert_close(out, expected, 1e-5)
    out.sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    layer.reset_parameters()
    assert not torch.allclose(conv(x, edges.index, **given), local)


def test_inside_gps_and_sequential():
    edges, x, edge_attr = random_edges(), torch.randn(6, 4), torch.randn(13, 4)
    layer = rf.ADMPEConv(4, 3, max_hops=3, conv=pyg.GINEConv(nn.Linear(4, 4)))
    gps, index = pyg.GPSConv(4, layer, heads=2), rf.HopIndex(edges.index, edges.type, 6, 3)
    out = gps(x, index, edge_attr=edge_attr)
    assert_close(gps(x, edges.index, edge_type=edges.type, edge_attr=edge_attr), out, 1e-5)
    out.square().sum().backward()
    assert layer.reach.grad.any()

    alone = rf.ADMPEConv(4, 3, max_hops=3)
    model = pyg.Sequential("x, edges", [(alone, "x, edges -> x"), nn.ReLU()])
    assert_close(model(x, index), admpe(alone, x, edges.index, edges.type).relu(), 1e-5)


@pytest.mark.parametrize("observed", [False, True])
def test_a_bipartite_graph_is_two_node_sets(observed):
    layer = rf.ADMPEConv(4, 3, max_hops=3)
    source, target, edge_type = torch.randn(7, 4), torch.randn(3, 4), torch.randint(3, (9,))
    edge_index = torch.stack([torch.randint(7, (9,)), torch.randint(3, (9,))])
    joined = edge_index + torch.tensor([[0], [7]])
    expected = admpe(layer, torch.cat([source, target]), joined, edge_type)[7:]
    if observed:
        layer.register_message_forward_hook(lambda *_: None)
    assert_close(layer((source, target), edge_index, edge_type), expected, 1e-5)


def test_heterogeneous_graphs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = rf.ADMPEConv(4, 1, max_hops=3)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    x = {"a": torch.randn(6, 4), "b": torch.randn(8, 4)}
    within, across = ("a", "to", "a"), ("a", "to", "b")
    edges = {within: random_edges().index, across: random_edges().index}
    model = pyg.to_hetero(Model(), (list(x), list(edges)))
    first, second = model.conv["a__to__a"], model.conv["a__to__b"]
    assert not torch.equal(first.type_values, second.type_values)
    expected = {"a": first(x["a"], edges[within]), "b": second((x["a"], x["b"]), edges[across])}
    assert_close(model(x, edges), expected, 0)
    assert_close(pyg.HeteroConv({within: first, across: second})(x, edges), expected, 0)


@pytest.mark.parametrize("name", CASES)
def test_hooks_see_each_edge_and_change_nothing(name):
    trial, seen = Trial(CASES[name]), []
    trial.case.layer.register_message_forward_hook(lambda layer, _, out: seen.append(len(out)))
    trial.verify()
    trial.verify(trial.prepared())
    assert seen == [13, 13]


def test_a_masked_edge_carries_nothing():
    """Its twin keeps every path open, so masking an edge is the same as deleting it."""
    edges, x, layer = random_edges(), torch.randn(6, 4), rf.ADMPEConv(4, 3, init_hops=3)
    set_masks(layer, (torch.arange(13) < 12).float(), edges.index, apply_sigmoid=False)
    masked = layer(x, edges.index, edges.type)
    clear_masks(layer)
    assert_close(masked, layer(x, edges.index[:, :12], edges.type[:12]), 1e-5)


def test_gnn_explainer_finds_an_edge_three_hops_away():
    path = torch.stack([torch.arange(7), torch.arange(1, 8)])
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    layer = rf.ADMPEConv(4, 1, init_hops=2.5)
    explainer = Explainer(layer, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
    mask = explainer(torch.randn(8, 4), path, index=5).edge_mask
    assert mask.nonzero().flatten().tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"max_hops": 0},
        {"max_hops": 300},
        {"init_hops": 11},
        {"init_hops": 0.5},
        {"init_hops": float("nan")},
        {"init_hops": [1, 2]},
        {"combine": "mean"},
        {"edge_dim": 0},
    ],
)
def test_refuses_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rf.ADMPEConv(4, 3, **options)


def test_refuses_inputs():
    edges, x, edge_attr = random_edges(), torch.randn(6, 4), torch.randn(13, 2)
    typed, featured = rf.ADMPEConv(4, 3, max_hops=3), rf.ADMPEConv(4, 3, 2, max_hops=3)
    index = rf.HopIndex(edges.index, edges.type, 6, 3, pairs=False)
    for layer, arguments, message in [
        (typed, (x, edges.index), "edge_type is missing"),
        (typed, (x, edges.index, edges.type + 1), "edge_type"),
        (typed, (x, edges.index, edge_attr), "edge_attr="),
        (typed, (x, index, edges.type), "edge_type"),
        (typed, (x, index, None, edge_attr), "without edge_dim"),
        (typed, (x[1:], index), "5 rows"),
        (typed, (x.double(), index), "dtype"),
        (typed, (x, rf.HopIndex(index, None, 6, 2)), "max_hops=2"),
        (featured, (x, index), "edge_attr is missing"),
        (featured, (x, index, None, edge_attr[1:]), "edge_attr"),
        (featured, (x, index, None, edge_attr), "pairs=False"),
        (rf.ADMPEConv(4, 3, max_hops=3, conv=pyg.GCNConv(4, 1)), (x, index), "output of conv"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)


def sampled_block():
    """As a neighbour loader gives it: the first 3 of 7 nodes are the targets."""
    edge_index = torch.stack([torch.randint(7, (9,)), torch.randint(3, (9,))])
    return torch.randn(7, 4), edge_index, torch.randint(3, (9,))


@pytest.mark.parametrize("form", ["raw", "graph", "conv", "compiled"])
def test_a_block_warns_that_the_reach_has_no_effect(form):
    x, *edges = sampled_block()
    conv = pyg.SAGEConv(4, 4) if form == "conv" else None
    layer = rf.ADMPEConv(4, 3, max_hops=3, init_hops=2.5, conv=conv)
    call = torch.compile(layer, fullgraph=True, backend="eager") if form == "compiled" else layer
    edges = [rf.Graph(*edges, (7, 3))] if form == "graph" else edges
    with pytest.warns(UserWarning, match="sampled block.*reach has no effect"):
        call((x, x[:3]), *edges).sum().backward()
    assert not layer.reach.grad.any()


@pytest.mark.filterwarnings("error:ADMPEConv")
def test_a_block_as_a_subgraph_or_with_one_hop_does_not_warn():
    x, *edges = sampled_block()
    rf.ADMPEConv(4, 3, max_hops=1)((x, x[:3]), *edges)
    layer = rf.ADMPEConv(4, 3, max_hops=3, init_hops=1.5)
    layer((x, x[:7]), *edges)[:3].sum().backward()
    assert layer.reach.grad.any()
    with pytest.raises(ValueError, match="7 and 3 rows"):
        layer((x, x[:3]), rf.HopIndex(*edges, 7, 3))


def test_a_subgraph_of_max_hops_gives_its_seed_the_full_result():
    edges, x = random_edges(30, 45), torch.randn(30, 4)
    layer, seed = rf.ADMPEConv(4, 3, max_hops=3, init_hops=3), int(edges.index[1].mode()[0])
    nodes, inner, at, kept = k_hop_subgraph(seed, 3, edges.index, True, 30, directed=True)
    assert not kept.all()
    expected = layer(x, edges.index, edges.type)[seed]
    assert_close(layer(x[nodes], inner, edges.type[kept])[at[0]], expected, 1e-5)

"""Our three attention layers against PyG's own, in values and in every gradient."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_csc_tensor

import resrgat_fast as rf

NAMES = ["TransformerConv", "GATConv", "GATv2Conv"]
SHARED = [{}, {"concat": False, "bias": False}, {"edge_dim": 3}]
GAT = [
    {"add_self_loops": False, "edge_dim": 3, "negative_slope": 0.7},
    {"residual": True, "edge_dim": 3, "fill_value": "max"},
    {"edge_dim": 3, "fill_value": "add"},
    {"edge_dim": 3, "fill_value": 0.5},
    {"edge_dim": 3, "fill_value": torch.tensor([1.0, 2.0, 3.0])},
]
GRID = [
    *[(name, options) for name in NAMES for options in SHARED],
    *[(name, options) for name in NAMES[1:] for options in GAT],
    ("TransformerConv", {"beta": True, "edge_dim": 3}),
    ("TransformerConv", {"root_weight": False}),
    ("GATv2Conv", {"share_weights": True}),
]


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float64, device=device, requires_grad=True)


def edges(sources, targets, device="cpu"):
    """Loops, a repeated edge, and a last target with no edge."""
    random = torch.stack([torch.randint(sources, (14,)), torch.randint(targets - 1, (14,))])
    return torch.cat([random, torch.tensor([[0, 1, 2, 2], [0, 1, 3, 3]])], 1).to(device)


def pair(name, in_channels=4, device="cpu", **options):
    stock = getattr(pyg, name)(in_channels, 5, heads=3, **options).double().to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours = getattr(rf, name)(in_channels, 5, heads=3, **options).double().to(device)
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())
    return stock, ours


def assert_same(layers, leaves, *args, **kwargs):
    results = []
    for layer in layers:
        out, (edge_index, alpha) = layer(*args, return_attention_weights=True, **kwargs)
        loss = out.sin().sum() + (3 * alpha).cos().sum()
        grads = torch.autograd.grad(loss, [*leaves, *layer.parameters()], allow_unused=True)
        results.append([out, edge_index, alpha, *grads])
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("name", "options"), GRID)
def test_option_grid(backend, name, options):
    x, edge_attr = leaf(7, 4, device=backend.device), leaf(18, 3, device=backend.device)
    layers = pair(name, device=backend.device, **options)
    attr = edge_attr if "edge_dim" in options else None
    assert_same(layers, [x, edge_attr], x, edges(7, 7, backend.device), attr)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sizes", [(9, 6), (5, 8)])
def test_bipartite(backend, name, sizes):
    x = leaf(sizes[0], 4, device=backend.device), leaf(sizes[1], 2, device=backend.device)
    assert_same(pair(name, (4, 2), backend.device), x, x, edges(*sizes, backend.device))


@pytest.mark.parametrize("size", [None, (9, 6)])
def test_gat_without_target_features(backend, size):
    x, layers = leaf(9, 4, device=backend.device), pair("GATConv", (4, 2), backend.device)
    assert_same(layers, [x], (x, None), edges(9, 6, backend.device), size=size)


@pytest.mark.parametrize("name", NAMES[1:])
def test_one_dimensional_edge_features(backend, name):
    x, edge_attr = leaf(7, 4, device=backend.device), leaf(18, device=backend.device)
    layers = pair(name, device=backend.device, edge_dim=1)
    assert_same(layers, [x, edge_attr], x, edges(7, 7, backend.device), edge_attr)


@pytest.mark.parametrize("name", NAMES)
def test_returned_weights_and_dropout(backend, name):
    """GAT's weights are those that were summed; the transformer's are from before dropout."""
    options = {"root_weight": False} if name == "TransformerConv" else {}
    _, layer = pair(name, device=backend.device, dropout=0.5, bias=False, **options)
    x, edge_index = leaf(7, 4, device=backend.device), edges(7, 7, backend.device)
    out, ((source, target), alpha) = layer(x, edge_index, return_attention_weights=True)
    calm, (_, undropped) = layer.eval()(x, edge_index, return_attention_weights=True)
    assert not torch.allclose(out, calm)
    if name == "TransformerConv":
        torch.testing.assert_close(alpha, undropped)
        return
    assert 0.25 < (alpha == 0).double().mean() < 0.75
    torch.testing.assert_close(alpha, 2 * undropped * (alpha != 0))
    value = (layer.lin if name == "GATConv" else layer.lin_l)(x).view(7, 3, 5)
    expected = torch.zeros_like(value).index_add(0, target, alpha.unsqueeze(2) * value[source])
    torch.testing.assert_close(out, expected.flatten(1))


def test_transformer_returns_weights_for_false():
    stock, ours = pair("TransformerConv")
    call = (leaf(7, 4), edges(7, 7), None, False)
    torch.testing.assert_close(ours(*call), stock(*call))


@pytest.mark.parametrize("name", NAMES)
def test_lazy_channels_and_a_prepared_graph(backend, name, monkeypatch):
    device = backend.device
    x, edge_attr = (torch.randn(shape, device=device) for shape in ((7, 4), (18, 3)))
    edge_index, edge_type = edges(7, 7, device), torch.randint(3, (18,), device=device)
    ours = getattr(rf, name)(-1, 5, heads=3, edge_dim=-1).to(device)
    monkeypatch.setattr(type(ours), "run_stock", lambda *_: pytest.fail("PyG's code ran"))
    outs = [ours(x, rf.Graph(edge_index, edge_type, 7), edge_attr) for _ in range(2)]
    stock = getattr(pyg, name)(4, 5, heads=3, edge_dim=3).to(device)
    stock.load_state_dict(ours.state_dict())
    torch.testing.assert_close(outs, [stock(x, edge_index, edge_attr)] * 2)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{"aggr": "max"}, {"flow": "target_to_source"}])
def test_other_forms_take_pygs_path(name, options):
    stock, ours = pair(name, **options)
    x, edge_index = leaf(7, 4), edges(7, 7)
    assert_same((stock, ours), [x], x, edge_index)
    torch.testing.assert_close(ours(x, rf.Graph(edge_index, None, 7)), stock(x, edge_index))


@pytest.mark.parametrize("name", NAMES)
def test_sparse_adjacency_and_hooks(name):
    stock, ours = pair(name)
    x, edge_index = leaf(7, 4), edges(7, 7)
    adjacency = to_torch_csc_tensor(edge_index, size=(7, 7)).t()
    before = stock(x, edge_index)
    torch.testing.assert_close(ours(x, adjacency), stock(x, adjacency))
    for layer in (stock, ours):
        layer.register_message_forward_hook(lambda module, inputs, message: 2 * message)
    assert not torch.allclose(stock(x, edge_index), before)
    torch.testing.assert_close(ours(x, edge_index), stock(x, edge_index))


class Doubled(rf.GATConv):
    def message(self, x_j, alpha):
        return 2 * super().message(x_j, alpha)


def test_a_subclass_keeps_its_own_message():
    doubled, ours = Doubled(4, 3, bias=False), rf.GATConv(4, 3, bias=False)
    ours.load_state_dict(doubled.state_dict())
    x, edge_index = torch.randn(7, 4), edges(7, 7)
    torch.testing.assert_close(doubled(x, edge_index), 2 * ours(x, edge_index))


class Custom(pyg.GATConv):
    pass


def stock_model():
    layers = [getattr(pyg, name)(4, 2, heads=2) for name in NAMES] + [Custom(4, 3)]
    return pyg.Sequential("x, edge_index", [(layer, "x, edge_index -> x") for layer in layers])


def test_accelerate_keeps_parameters_optimiser_and_results(backend):
    stock = stock_model().double().to(backend.device)
    model = copy.deepcopy(stock)
    parameters = list(model.parameters())
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (stock, model)]
    assert rf.accelerate(model) is model
    assert [type(layer) for layer in model.children()] == [*(getattr(rf, n) for n in NAMES), Custom]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    x, edge_index = leaf(7, 4, device=backend.device), edges(7, 7, backend.device)
    for each, optimiser in zip((stock, model), optimisers, strict=True):
        each(x, edge_index).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_accelerated_layer_pickles_and_explains(name):
    stock = getattr(pyg, name)(4, 3)
    ours = pickle.loads(pickle.dumps(rf.accelerate(copy.deepcopy(stock))))
    assert type(ours) is getattr(rf, name)
    x, edge_index, masks = torch.randn(7, 4), edges(7, 7)[:, 16:], []
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for layer in (stock, ours):
        torch.manual_seed(0)
        explainer = Explainer(layer, GNNExplainer(5), "model", config, edge_mask_type="object")
        masks.append(explainer(x, edge_index, index=3).edge_mask)
    assert masks[0].abs().sum() > 0
    torch.testing.assert_close(masks[1], masks[0])


def test_accelerate_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="model must be"):
        rf.accelerate({})

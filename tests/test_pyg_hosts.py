"""The layers inside PyG's containers and explainers."""

import copy

import dense
import pytest
import torch
from cases import PYG_LAYERS, RELATIONS, Trial, assert_close, each, on, random_edges
from torch import nn
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GPSConv, HeteroConv, Sequential, to_hetero

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers.examples import Example, features_of

RELATION_KEYS = [("user", "buys", "item"), ("item", "near", "item"), ("item", "suits", "user")]


class Dense(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, edge_type=None):
        return dense.resrgat(self.conv, x, edge_index, edge_type)[0]


@pytest.fixture
def typed():
    edges = random_edges()
    return torch.randn(edges.nodes, 4), edges.index, edges.type


@pytest.fixture
def hetero():
    sizes = {"user": 4, "item": 7}
    return {key: torch.randn(size, 4) for key, size in sizes.items()}, {
        key: torch.stack([torch.randint(sizes[end], (9,)) for end in key[::2]])
        for key in RELATION_KEYS
    }


def test_sequential(typed):
    first, second = rf.ResRGATConv(4, 2, RELATIONS), rf.ResRGAT(4, 1, num_relations=RELATIONS)
    signature = "x, edge_index, edge_type -> x"
    model = Sequential(signature[:-5], [(first, signature), nn.ReLU(), (second, signature)])
    x, *edges = typed
    expected = Dense(second.layers[0])(Dense(first)(x, *edges).relu(), *edges)
    assert_close(model(*typed), expected, 1e-5)
    assert_close(model(x, rf.Graph(*edges, len(x)), None), expected, 1e-5)


def test_gps(typed):
    x, edge_index, edge_type = typed
    model = GPSConv(4, rf.ResRGATConv(4, 2, RELATIONS), heads=2)
    before = model.conv.relation_vectors.clone()
    model.reset_parameters()
    assert not torch.equal(model.conv.relation_vectors, before)
    found = model(x, edge_index, edge_type=edge_type)
    model.conv = Dense(model.conv)
    assert_close(found, model(x, edge_index, edge_type=edge_type), 1e-5)


def summed_by_target(convs, x, edges):
    out = dict.fromkeys(x, 0)
    for key, conv in convs.items():
        out[key[2]] = out[key[2]] + Dense(conv)((x[key[0]], x[key[2]]), edges[key])
    return out


def test_hetero_conv(hetero):
    convs = {key: rf.ResRGATConv(4, 2) for key in RELATION_KEYS}
    found = HeteroConv(convs)(*hetero)
    assert_close(found, summed_by_target(convs, *hetero), 1e-5)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


@pytest.mark.parametrize("stack", [False, True])
def test_to_hetero(hetero, stack):
    layer = rf.ResRGAT(4, 1, heads=2) if stack else rf.ResRGATConv(4, 2)
    model = to_hetero(Model(layer), (["user", "item"], RELATION_KEYS))
    convs = {key: model.layer["__".join(key)] for key in RELATION_KEYS}
    convs = {key: conv.layers[0] if stack else conv for key, conv in convs.items()}
    assert len({conv.self_vector[0].item() for conv in convs.values()}) == len(convs)
    assert_close(model(*hetero), summed_by_target(convs, *hetero), 1e-5)


def test_a_sampled_block_gives_its_targets_the_full_graphs_result(typed):
    x, edge_index, edge_type = typed
    conv, keep = rf.ResRGATConv(4, 2, RELATIONS, update="sgru"), edge_index[1] < 3
    block = conv((x, x[:3]), edge_index[:, keep], edge_type[keep])
    assert_close(block, conv(*typed)[:3], 1e-5)


@each(["ResRGATConv", "ResRGATConv-all", "ResRGATConv-dropout", "ResRGATConv-input_dropout"])
def test_a_hook_sees_messages_and_changes_nothing(backend, name):
    trial, seen = Trial(name, backend.device), []
    trial.case.layer.register_message_forward_hook(lambda _, inputs, out: seen.append(out.shape))
    trial.verify()
    assert seen == [(13 + 6, 6)]


def test_an_edge_mask_scales_the_callers_edges_only(typed):
    x, edge_index, edge_type = typed
    conv, mask = rf.ResRGATConv(4, 1, RELATIONS), torch.rand(13)
    messages = []
    conv.register_message_forward_hook(lambda _, inputs, out: messages.append(out))
    set_masks(conv, mask, edge_index, apply_sigmoid=False)
    found = conv(*typed)
    clear_masks(conv)
    stored, selves = messages[0].split([13, 6])
    assert_close(found, dense.total(stored * mask[:, None], edge_index[1], 6) + selves, 1e-5)
    assert_close(copy.deepcopy(conv)(*typed), Dense(conv)(*typed), 1e-5)


def explainer(model, algorithm):
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    return Explainer(model, algorithm, "model", config, edge_mask_type="object")


@pytest.mark.parametrize("stack", [False, True])
def test_gnn_explainer_marks_the_edges_that_reach_the_node(stack):
    model = rf.ResRGAT(4, 2, num_relations=2) if stack else rf.ResRGATConv(4, 2, 2)
    chain = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
    found = explainer(model, GNNExplainer(epochs=3))(
        torch.randn(5, 4), chain, index=3, edge_type=chain[0] % 2
    )
    assert (found.edge_mask > 0).tolist() == [False, stack, True, False]


@pytest.mark.parametrize("stack", [False, True])
def test_attention_explainer(typed, stack):
    x, edge_index, edge_type = typed
    model = rf.ResRGAT(4, 1, heads=2, num_relations=RELATIONS)
    found = explainer(model if stack else model.layers[0], AttentionExplainer("mean"))(
        x, edge_index, edge_type=edge_type
    )
    assert_close(found.edge_mask, dense.resrgat(model.layers[0], *typed)[1][:13].mean(1), 1e-5)


@each(name for name in PYG_LAYERS if not name.endswith("RGCNConv"))
def test_an_edge_mask_gets_pygs_gradient_in_a_drop_in(typed, name):
    """PyG's own two R-GCN layers fail under a mask."""
    example, (x, edge_index, edge_type) = Example(getattr(rf, name), 4, 2, 3, RELATIONS), typed
    stock, grads = example.stock(), []
    arguments = example.arguments(x, edge_index, edge_type, torch.randn(13, 3))
    for layer in (stock, rf.accelerate(copy.deepcopy(stock))):
        set_masks(layer, mask := torch.linspace(-1, 1, 13).requires_grad_(), edge_index)
        grads += torch.autograd.grad(features_of(layer(*arguments)).square().sum(), mask)
    assert grads[0].any()
    assert_close(*grads, 1e-5)


@on("cpu")
@each(["SAGEConv", "GINConv", "ResGatedGraphConv"])
def test_a_summing_drop_in_under_to_hetero(backend, hetero, name):
    layer = Example(getattr(rf, name), 4, 1, None, 1).ours()
    model = to_hetero(Model(layer), (["user", "item"], RELATION_KEYS))
    assert_close(model(*hetero), rf.restore(copy.deepcopy(model))(*hetero), 1e-5)


@on("cpu")
def test_gine_inside_gps(backend, typed):
    stock = GPSConv(4, Example(rf.GINEConv, 4, 1, None, 1).stock(), heads=2)
    ours, edge_attr = rf.accelerate(copy.deepcopy(stock)), torch.randn(13, 4)
    assert_close(*(model(*typed[:2], edge_attr=edge_attr) for model in (ours, stock)), 1e-5)

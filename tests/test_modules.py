"""A layer computes what its modules say, whenever and however they are edited."""

import types

import pytest
import torch
import torch_geometric.nn as pyg
from cases import assert_close, each, on, random_edges
from module_cases import (
    ATTENDING,
    EXAMPLES,
    HEADS,
    LAYERS,
    LINEARS,
    OURS,
    STOCK,
    WIDTH,
    WITH_LINEARS,
    Twins,
    paths,
)
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import resrgat_fast as rf

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")

WITH_NORMS = ["ResRGATConv", "ResRGATConv-all", "SGRU"]


def toggle_bias(module):
    bias = nn.Parameter(torch.randn(len(module.weight)).to(module.weight))
    module.bias = bias if module.bias is None else None


def replace_forward(module):
    module.forward = types.MethodType(lambda self, x: type(self).forward(self, x).tanh(), module)


def subclass(module):
    class Squashed(type(module)):
        def forward(self, x):
            return super().forward(x).tanh()

    module.__class__ = Squashed


def with_batch_norm(module):
    """Its result depends on every line that it gets."""
    return nn.Sequential(module, nn.BatchNorm1d(len(module.weight)))


EDITS = {
    "bias": toggle_bias,
    "hook": lambda m: m.register_forward_hook(lambda _, inputs, out: out.tanh()),
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
    "backward_hook": lambda m: m.register_full_backward_hook(lambda _, d, __: (2 * d[0],)),
    "forward": replace_forward,
    "subclass": subclass,
    "batch_norm": with_batch_norm,
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
}
NORM_EDITS = EDITS | {
    "eps": lambda m: setattr(m, "eps", 0.5),
    "rms_norm": lambda m: nn.RMSNorm(m.normalized_shape),
    "no_affine": lambda m: nn.LayerNorm(m.normalized_shape, elementwise_affine=False),
    "graph_norm": lambda m: pyg.LayerNorm(m.normalized_shape[0]),
    "identity": lambda m: nn.Identity(),
}
REWEIGH = {
    "prune": EDITS["prune"],
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized": parametrizations.spectral_norm,
}


def edit_one_by_one(name, backend, kinds, change):
    for path in paths(LAYERS[name](), kinds):
        twins = Twins(name, backend)
        twins.edit_modules([f"layer.{path}"], change)
        twins.verify()


@on("cpu")
@each(WITH_LINEARS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_linear_layer(backend, name, edit):
    edit_one_by_one(name, backend, LINEARS, EDITS[edit])


@on("cpu")
@each(WITH_NORMS)
@pytest.mark.parametrize("edit", NORM_EDITS)
def test_an_edited_norm(backend, name, edit):
    edit_one_by_one(name, backend, [nn.LayerNorm], NORM_EDITS[edit])


@each(WITH_LINEARS)
def test_a_hook_on_every_module(backend, name):
    twins = Twins(name, backend)
    twins.edit_modules(paths(twins.ours, [*LINEARS, nn.LayerNorm]), EDITS["hook"])
    assert twins.has_changed(twins.verify())


@on("cpu")
@each(WITH_LINEARS)
def test_a_global_hook_and_its_removal(backend, name):
    def hook(module, inputs, out):
        return out.tanh() if isinstance(module, (*LINEARS, nn.LayerNorm)) else None

    twins = Twins(name, backend)
    with register_module_forward_hook(hook):
        assert twins.has_changed(twins.verify(kernels=name in OURS))
    assert not twins.has_changed(twins.verify())


@on("cpu")
@each(WITH_LINEARS)
def test_a_forward_that_is_replaced_on_the_class(backend, name, monkeypatch):
    twins = Twins(name, backend)
    for kind in LINEARS:
        monkeypatch.setattr(kind, "forward", lambda self, x, f=kind.forward: f(self, x).tanh())
    assert twins.has_changed(twins.verify())


@on("cpu")
@each(WITH_LINEARS)
@pytest.mark.parametrize("edit", REWEIGH)
def test_a_computed_weight_through_steps_a_checkpoint_and_double(backend, name, edit):
    """PyG's own `Linear` cannot load its checkpoint once it is pruned."""
    twins, other = (Twins(name, backend, torch.float32, torch_linears=True) for _ in range(2))
    for pair in (twins, other):
        pair.edit_modules(paths(pair.ours, LINEARS), REWEIGH[edit])
    twins.edit(lambda model: model.double())
    twins.inputs = [tensor.double() for tensor in twins.inputs]
    for _ in range(2):
        trained = twins.verify()
        twins.step()
    twins.edit(lambda model: model.load_state_dict(other.plain.state_dict()))
    twins.edit(lambda model: model.eval())
    assert not torch.allclose(twins.verify()["out"], trained["out"])


@on("cpu")
@each(name for name, build in LAYERS.items() if [*build().parameters(recurse=False)])
def test_the_layers_own_parameters_are_pruned(backend, name):
    def change(model):
        for key, _ in list(model.layer.named_parameters(recurse=False)):
            if key != "reach":
                prune.l1_unstructured(model.layer, key, 0.5)

    twins = Twins(name, backend)
    twins.edit(change)
    for _ in range(2):
        found = twins.run(twins.ours)
        twins.edit(lambda model: [hook(model.layer, ()) for hook in pre_hooks(model.layer)])
        assert_close(found, twins.run(twins.plain), 1e-9)
        twins.step()
    assert twins.has_changed(found)


def pre_hooks(layer):
    """The plain equations never call the layer itself."""
    return layer._forward_pre_hooks.values()


@on("cpu")
def test_a_spectral_norm_takes_one_step_in_each_repeat(backend):
    twins = Twins("ResRGATConv", backend)
    twins.edit_modules(paths(twins.ours, LINEARS), nn.utils.spectral_norm)
    x = twins.inputs[0]
    assert_close(twins.ours(x, None, repeats=2), twins.plain(twins.plain(x, None), None), 1e-9)


@on("cpu")
@pytest.mark.parametrize("wrap", [lambda m: m, nn.utils.spectral_norm], ids=["bare", "spectral"])
@pytest.mark.parametrize("hidden", [2, 17])
@pytest.mark.parametrize(
    "name, first, second",
    [("ResRGATConv", "lin_a", "lin_b"), ("ADMPEConv", "lin_hidden", "lin_out")],
)
def test_another_hidden_width(backend, name, first, second, hidden, wrap):
    twins = Twins(name, backend)
    twins.edit_modules([f"layer.{first}"], lambda m: wrap(nn.Linear(m.in_features, hidden)))
    twins.edit_modules([f"layer.{second}"], lambda m: wrap(nn.Linear(hidden, WIDTH)))
    twins.verify()


@on("cpu")
@pytest.mark.parametrize("key", ["norm", "lin_value", "skip_norm", "sgru", "self_vector"])
def test_a_part_is_taken_out(backend, key):
    twins = Twins("ResRGATConv-all", backend)
    twins.edit(lambda model: setattr(model.layer, key, None))
    assert twins.has_changed(twins.verify())


@on("cpu")
def test_another_update_unit_and_a_hook_on_it(backend):
    twins = Twins("ResRGATConv-all", backend)
    twins.ours.layer.sgru.register_forward_hook(lambda _, inputs, out: 2 * out)
    assert_close(twins.ours(*twins.inputs), 2 * twins.before, 1e-9)
    twins.edit_modules(["layer.sgru"], lambda _: nn.GRUCell(WIDTH, WIDTH))
    assert twins.has_changed(twins.verify())


@on("cpu")
def test_the_layers_dropout_is_its_sgrus(backend):
    edges, x = random_edges(), torch.randn(6, WIDTH)
    layer = rf.ResRGATConv(WIDTH, HEADS, update="sgru", dropout=0.5)
    calm = layer.eval()(x, edges.index)
    assert not torch.allclose(layer.train()(x, edges.index), calm)
    layer.dropout = 0
    assert_close(layer(x, edges.index), calm, 0)


@on("cpu")
@each(["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("shape", [(1, 1, 3), (3,), (1, HEADS, 1)], ids=str)
def test_attention_vectors_that_are_shared(backend, name, shape):
    def share(model):
        for key in [key for key in model.layer.state_dict() if key.startswith("att")]:
            setattr(model.layer, key, nn.Parameter(torch.randn(shape).double()))

    twins = Twins(name, backend)
    twins.edit(share)
    assert twins.has_changed(twins.verify())


@on("cpu")
@pytest.mark.parametrize(
    "name, key, shape",
    [
        ("ResRGATConv", "relation_vectors", (2, WIDTH)),
        ("ResRGATConv", "relation_vectors", (3, 2)),
        ("ResRGATConv", "self_vector", (2,)),
        ("ResRGATConv-all", "relation_vectors", (2, 3)),
        ("ADMPEConv", "type_values", (2, WIDTH)),
        ("ADMPEConv", "type_values", None),
        ("ADMPEConv", "reach", (2,)),
        ("ADMPEConv-edge_attr", "reach", None),
        ("GATConv", "att_src", (1, HEADS, 2)),
        ("GATConv", "att_edge", (1, 3, 3)),
        ("GATv2Conv", "att", (1, HEADS, 4)),
    ],
)
def test_a_parameter_without_meaning_is_named(backend, name, key, shape):
    twins = Twins(name, backend)
    setattr(twins.ours.layer, key, shape and nn.Parameter(torch.ones(shape).double()))
    with pytest.raises(ValueError, match=key):
        twins.ours(*twins.inputs)


@on("cpu")
def test_queries_and_keys_of_another_width_are_refused(backend):
    twins = Twins("ResRGATConv", backend)
    twins.edit_modules(["layer.lin_query", "layer.lin_key"], lambda m: nn.Linear(m.in_features, 8))
    with pytest.raises(ValueError, match="lin_query"):
        twins.ours(*twins.inputs)


def double_update(layer):
    layer.update = lambda inputs: 2 * type(layer).update(layer, inputs)


STEPS = {
    "aggr_hook": lambda layer: layer.aggr_module.register_forward_hook(lambda _, i, out: 2 * out),
    "update": double_update,
}


@on("cpu")
@each(STOCK)
@pytest.mark.parametrize("edit", STEPS)
def test_an_edited_step_of_a_drop_in(backend, name, edit):
    twins = Twins(name, backend)
    twins.edit(lambda model: STEPS[edit](model.layer))
    found = twins.verify(kernels=False)
    is_never_called = (name, edit) == ("FastRGCNConv", "aggr_hook")
    assert twins.has_changed(found) != is_never_called
    assert_close(twins.run(rf.accelerate(twins.plain)), found, 1e-9)


@on("cpu")
@pytest.mark.parametrize("edit", STEPS)
def test_an_edited_step_of_resrgat(backend, edit):
    twins = Twins("ResRGATConv", backend)
    STEPS[edit](twins.ours.layer)
    assert_close(twins.ours(*twins.inputs), 2 * twins.before, 1e-9)


@on("cpu")
def test_an_edited_step_of_admpe(backend):
    twins = Twins("ADMPEConv", backend)
    STEPS["update"](twins.ours.layer)
    for module in (twins.plain.layer.lin_neighbour, twins.plain.layer.lin_edge):
        module.register_forward_hook(lambda _, inputs, out: 2 * out)
    assert twins.has_changed(twins.verify())


@on("cpu")
@each(STOCK)
@pytest.mark.parametrize("hooked", [False, True], ids=["kernels", "falls_back"])
@pytest.mark.no_kernel
def test_pygs_name_is_bound_to_our_class(backend, name, hooked, monkeypatch):
    example, edges = EXAMPLES[name], random_edges()
    built = example.kind.example(*example[1:])
    stock = getattr(pyg, name)(**built)
    for module in (pyg, pyg.conv):
        monkeypatch.setattr(module, name, getattr(rf, name))
    ours = getattr(pyg, name)(**built)
    ours.load_state_dict(stock.state_dict())
    if hooked:
        ours.register_message_forward_hook(lambda *_: None)
    call = example.arguments(torch.randn(6, WIDTH), edges.index, edges.type, torch.randn(13, 3))
    assert_close(ours(*call), stock(*call), 5e-5)
    assert bool(backend.launched) != hooked
    assert type(rf.accelerate(stock)) is type(ours)


def weights_and_their_gradient(model, inputs):
    out, (edge_index, alpha) = model(*inputs, return_attention_weights=True)
    (direct,) = torch.autograd.grad(out.sin().sum(), alpha, retain_graph=True)
    alpha.retain_grad()
    out.sin().sum().backward()
    assert direct.any()
    return {"edge_index": edge_index, "alpha": alpha, "direct": direct, "retained": alpha.grad}


@each(ATTENDING)
def test_returned_weights_are_upstream_of_the_output(backend, name):
    twins = Twins(name, backend)
    ours, stock = (weights_and_their_gradient(m, twins.inputs) for m in (twins.ours, twins.plain))
    assert_close(ours, stock, 1e-9)


def test_returned_weights_are_upstream_of_resrgats_output(backend):
    twins, values = Twins("ResRGATConv", backend), []
    found = weights_and_their_gradient(twins.ours, twins.inputs)
    twins.plain.layer.lin_key.register_forward_pre_hook(lambda _, keys: values.append(keys[0]))
    terms = twins.plain(*twins.inputs).cos()[found["edge_index"][1]] * values[0][:, :WIDTH]
    for key in ("direct", "retained"):
        assert_close(found[key], terms.unflatten(1, (HEADS, -1)).sum(2), 1e-9)


@on("cpu")
@each(["ADMPEConv", "ADMPEConv-edge_attr", "ResRGATConv"])
@pytest.mark.filterwarnings("error:ADMPEConv")
def test_one_tensor_twice_under_reentrant_checkpointing(backend, name):
    twins = Twins(name, backend)
    layer, edges = twins.ours.layer, twins.ours.edges

    def call(source, target, edge_attr):
        edge_attr = edge_attr if twins.ours.featured else None
        return layer((source, target), edges.index, edges.type, edge_attr)

    twins.ours.forward = lambda x, attr: checkpoint(call, x, x, attr, use_reentrant=True)
    found = twins.verify()
    assert name == "ResRGATConv" or found["layer.reach"].any()

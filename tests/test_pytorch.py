"""Autocast, copies, the meta device and `torch.func`."""

import copy
import pickle

import pytest
import torch
from cases import CASES, LAYERS, PUBLIC, PYG_LAYERS, TOLERANCE, Trial, assert_close, each, on


@each(PUBLIC)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_half_features(backend, name, half):
    """As after a `Linear`. The result has the features' dtype; a drop-in's has PyG's."""
    trial = Trial(name, backend.device, dtype=torch.float32)
    trial.features = [f.detach().to(half).requires_grad_() for f in trial.features]
    mode = torch.autocast(backend.device.type, half)
    found, dtype = trial.run(call=mode(trial.case.forward)), half
    if name in PYG_LAYERS:
        dtype = mode(trial.case.expected)(*trial.raw(), *trial.features).dtype
    assert found["out"].dtype == dtype
    assert_close(found, trial.oracle(), TOLERANCE[half])


@on("cpu")
@each(LAYERS)
def test_copies_of_a_layer_that_has_run(backend, name):
    trial = Trial(name)
    expected, original = trial.run(), trial.case
    reloaded = CASES[name](6, 2).double()
    reloaded.load_state_dict(original.state_dict())
    for trial.case in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), reloaded):
        assert_close(trial.run(), expected, 0)


@on("cpu")
@each(LAYERS)
def test_edited_parameters_take_effect(backend, name):
    trial = Trial(name)
    trial.run()
    for parameter in trial.case.parameters():
        parameter.data.add_(0.1)
    trial.verify()


@on("cpu")
@each(["SGRU", "ResRGATConv", "ADMPEConv"])
def test_parametrized_weights(backend, name):
    trial = Trial(name)
    for module in list(trial.case.modules()):
        if isinstance(module, torch.nn.Linear):
            torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Tanh())
    trial.verify()


@each(PUBLIC)
@pytest.mark.parametrize("form", ["raw", "prepared"])
def test_the_meta_device(name, form):
    expected, trial = Trial(name).run(), Trial(name)
    edges = [None if part is None else part.to("meta") for part in getattr(trial, form)()]
    trial.case.to("meta")
    found = trial.run(
        edges, features=[f.detach().to("meta").requires_grad_() for f in trial.features]
    )
    assert all(tensor.is_meta for tensor in found.values())
    assert [t.shape for t in found.values()] == [t.shape for t in expected.values()]


@each(LAYERS)
def test_reset_parameters_fills_a_layer_built_on_meta(name):
    with torch.device("meta"):
        layer = CASES[name](6, 2).layer
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())


@each(PUBLIC)
@pytest.mark.parametrize("form", ["raw", "prepared"])
def test_jacobians(name, form):
    trial = Trial(name)
    edges, (x, *others) = getattr(trial, form)(), trial.features

    def ours(x):
        return trial.case(*edges, x, *others)

    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: trial.case.expected(*trial.raw(), x, *others), x)
    assert_close(torch.func.jacrev(ours)(x), expected, 1e-9)
    assert_close(torch.func.jacfwd(ours)(x), expected, 1e-9)
    assert_close(jacobian(ours, x, vectorize=True), expected, 1e-9)

"""ADMPE under PyTorch's compilers, transforms and ways of saving."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from cases import TOLERANCE, Trial, assert_close, on, random_edges
from hop_cases import LAYERS, OPTIONS
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import resrgat_fast as rf

each_layer = pytest.mark.parametrize("name", LAYERS)


@on("cpu")
@pytest.mark.parametrize(
    ("name", "prepared", "compiler"),
    [
        ("ADMPEConv", False, "aot_eager"),
        ("ADMPEConv", True, "aot_eager"),
        ("ADMPEConv-edge_attr", False, "inductor"),
        ("ADMPEConv-edge_attr", True, "aot_eager"),
    ],
)
def test_compiles_once_for_every_size(backend, name, prepared, compiler):
    torch._dynamo.reset()
    trial, counter = Trial(LAYERS[name], dtype=torch.float32), CompileCounterWithBackend(compiler)
    compiled = torch.compile(trial.case, backend=counter, fullgraph=True, dynamic=True)
    for nodes, count in [(23, 41), (31, 67), (12, 29)]:
        trial.use(random_edges(nodes, count))
        trial.verify(trial.prepared() if prepared else None, compiled)
    assert counter.frame_count == 1


@each_layer
def test_a_prepared_step_reads_no_value_on_the_host(name):
    """On the meta device any such read raises."""
    trial = Trial(LAYERS[name])
    index = trial.prepared()[0].to("meta")
    trial.case.to("meta")
    features = [f.detach().to("meta").requires_grad_() for f in trial.features]
    for edges in ((index, None), [ids.to("meta") for ids in trial.raw()]):
        assert trial.run(edges, features=features)["layer.reach"].shape == (3,)


def test_the_counts_path_exports_with_its_search_and_runs_on_another_graph():
    trial = Trial(LAYERS["ADMPEConv"], edges=random_edges(9, 14), dtype=torch.float32)
    trial.case.eval()
    inputs = (*trial.raw(), *(f.detach() for f in trial.features))
    free = torch.export.Dim.DYNAMIC
    shapes = ({1: free}, *({0: free} for _ in inputs[1:]))
    program = torch.export.export(trial.case, inputs, dynamic_shapes=shapes)
    trial.use(random_edges(20, 33))
    inputs, expected = (*trial.raw(), *(f.detach() for f in trial.features)), trial.oracle()["out"]
    assert_close(program.module()(*inputs), expected, TOLERANCE[torch.float32])

    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    (out,) = torch.onnx.export(program, verbose=False)(*inputs)
    assert_close(out, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("name", [*LAYERS, "ADMPEConv-product"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_large_features(backend, name, dtype):
    trial = Trial((LAYERS | OPTIONS)[name], backend.device, dtype=torch.float32)
    for feature in trial.features:
        feature.data *= 500
    with torch.autocast(backend.device.type, dtype):
        out = trial.case(*trial.raw(), *trial.features)
    assert_close(out, trial.oracle()["out"], TOLERANCE[dtype])
    out.mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in trial.case.parameters())


@on("reference", "cpu")
@each_layer
def test_first_and_second_derivatives(backend, name):
    function, leaves = Trial(LAYERS[name], width=2).as_function()
    assert torch.autograd.gradcheck(function, leaves)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@each_layer
def test_torch_func(name):
    trial = Trial(LAYERS[name])

    def loss(state):
        return torch.func.functional_call(trial.case, state, (*trial.raw(), *trial.features)).sum()

    state = dict(trial.case.named_parameters())
    expected = dict(zip(state, torch.autograd.grad(loss(state), list(state.values())), strict=True))
    assert_close(torch.func.grad(loss)(state), expected, 1e-9)


@each_layer
def test_checkpointing_and_copies(name):
    trial = Trial(LAYERS[name])
    trial.verify(call=lambda *args: checkpoint(trial.case, *args, use_reentrant=False))
    expected = trial.run()["out"]
    for twin in (copy.deepcopy(trial.case), pickle.loads(pickle.dumps(trial.case))):
        assert torch.equal(twin(*trial.raw(), *trial.features), expected)


def test_loads_the_layer_and_index_that_the_first_release_saved():
    saved = torch.load(Path(__file__).parent / "fixtures" / "admpe_0_1.pt", weights_only=True)
    layer = rf.ADMPEConv(4, 3, 2, max_hops=3)
    layer.load_state_dict(saved["state"])
    out = layer(saved["x"], saved["index"], edge_attr=saved["edge_attr"])
    assert_close(out, saved["out"], TOLERANCE[torch.float32])

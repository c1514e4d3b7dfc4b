"""What a user learns of `accelerate`: its warning, the mark, `restore` and `compare`."""

import copy
import io
import math
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.utils import prune
from torch_geometric.data import Batch, Data

import resrgat_fast as rf
from resrgat_fast.nn import compare as comparing
from resrgat_fast.nn.pyg_layers import DROP_INS


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(comparing, "SECONDS", 0.0)


class Custom(pyg.GATConv):
    pass


def chain(*layers):
    return pyg.Sequential("x, edge_index", [(layer, "x, edge_index -> x") for layer in layers])


def inputs(device="cpu", nodes=9, edges=20):
    return torch.randn(nodes, 4, device=device), torch.randint(nodes, (2, edges), device=device)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Linear(2, 2), "in Linear: it holds no message-passing layer. It swaps .*GAT"),
        (lambda: chain(Custom(4, 4), pyg.TAGConv(4, 4)), "subclass of GATConv; TAGConv has no"),
        (lambda: rf.ResRGATConv(4), "ResRGATConv is a layer of resrgat_fast already"),
    ],
)
def test_accelerate_says_why_it_swapped_nothing(model, message):
    with pytest.warns(UserWarning, match=message) as caught:
        rf.accelerate(model())
    assert caught[-1].filename == __file__


def test_the_mark_comes_and_goes_without_a_warning():
    model = chain(pyg.GATConv(4, 4), pyg.TAGConv(4, 4))
    before = str(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        after = str(rf.accelerate(rf.accelerate(model)))
        assert after == before.replace("heads=1)", "heads=1) [resrgat_fast]") != before
        assert rf.restore(model) is model and str(model) == before


@pytest.mark.parametrize("kind", DROP_INS.values())
def test_a_restored_layer_pickles_without_the_package(kind):
    options = kind.example(4, 2, None, 3)
    for layer in (kind(**options), copy.deepcopy(rf.accelerate(kind.stock(**options)))):
        assert b"resrgat_fast" in pickle.dumps(layer)
        parameters = list(layer.parameters())
        assert b"resrgat_fast" not in (saved := pickle.dumps(rf.restore(layer)))
        assert type(pickle.loads(saved)) is kind.stock
        assert all(a is b for a, b in zip(parameters, layer.parameters(), strict=True))


def test_a_restored_model_gives_the_same_results():
    model, call, file = chain(rf.GATConv(4, 4), rf.TransformerConv(4, 4)), inputs(), io.BytesIO()
    expected = model(*call)
    torch.save(rf.restore(model), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded(*call), expected)


def test_restore_names_what_must_stay():
    with pytest.warns(UserWarning, match="still needs resrgat_fast.* ResRGATConv"):
        rf.restore(chain(rf.GATConv(4, 4), rf.ResRGATConv(4)))


@pytest.mark.parametrize("function", [rf.restore, rf.compare])
def test_what_is_not_a_module_is_refused(function):
    with pytest.raises(TypeError, match="model must be"):
        function({})


def test_each_layer_is_listed_with_its_path(backend):
    flipped = pyg.GATConv(4, 4, flow="target_to_source")
    model = chain(pyg.GATConv(4, 4), flipped, Custom(4, 4), pyg.TAGConv(4, 4), rf.ResRGATConv(4))
    model.spare = pyg.GATv2Conv(4, 4)
    result = rf.compare(model.to(backend.device), *inputs(backend.device))
    ours = "the PyTorch reference" if backend.name == "reference" else f"the {backend.name} kernels"
    assert [layer.path for layer in result.layers] == [
        ours,
        "PyG's code: its flow is target_to_source; flip the edges and use the default flow",
        "PyG's code: it is a subclass of GATConv",
        "PyG's code: it has no drop-in",
        f"{ours}, in the stock model too",
        "nothing: it was not called",
    ]
    fast = [layer.name for layer in result.layers if layer.on_kernels]
    assert fast == ([] if backend.name == "reference" else ["module_0", "module_4"])
    assert result.difference < 1e-5 * result.largest_output
    lines = str(result).splitlines()
    assert lines[1].split()[:2] == ["module_0", "GATConv"] and lines[1].endswith(ours)
    assert f"{result.speedup:.2f}x" in lines[-3] and "largest difference" in lines[-1]


def test_the_figures_belong_to_the_right_model(monkeypatch):
    """The model is accelerated already, and ours is made to differ by 0.5."""
    model, forward = rf.GATConv(4, 16, heads=4), rf.GATConv.forward
    monkeypatch.setattr(rf.GATConv, "forward", lambda *args: forward(*args) + 0.5)
    result = rf.compare(model, *inputs(nodes=50, edges=2000))
    assert result.difference == pytest.approx(0.5, abs=1e-4)
    assert result.stock.peak_bytes > 2000 * 64 * 4 > result.accelerated.peak_bytes > 0
    assert result.speedup == result.stock.seconds / result.accelerated.seconds


class Unruly(nn.Module):
    """It is lazy, keeps statistics, draws from three generators, and edits its input."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = pyg.GATConv(-1, 4, dropout=0.5), nn.BatchNorm1d(4)
        self.head, self.pruned = nn.LazyLinear(4), nn.Linear(4, 4)
        prune.l1_unstructured(self.pruned, "weight", 0.5)

    def forward(self, data, *, scale):
        data.x = self.conv(data.x.mul_(2), data.edge_index)
        noise = torch.rand(()) + random.random() + np.random.rand()
        pooled = pyg.global_add_pool(self.norm(data.x), data.batch, data.num_graphs)
        return {"out": self.pruned(self.head(pooled)) * scale + noise, "none": None}


def test_the_model_its_inputs_and_the_generators_stay_as_they_were():
    model, data = Unruly(), Batch.from_data_list([Data(*inputs()) for _ in range(2)])
    source = torch.ones((), requires_grad=True)
    model.norm.weight.grad = torch.ones(4)

    def state():
        tensors = [*model.norm.state_dict().values(), model.norm.weight.grad, data.x]
        draws = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return [t.tolist() for t in tensors], str(draws), str(model), model.training

    before = state()
    result = rf.compare(model, data, scale=2 * source)
    assert state() == before and type(model.conv) is pyg.GATConv
    assert nn.parameter.is_lazy(model.conv.lin.weight) and nn.parameter.is_lazy(model.head.weight)
    assert source.grad is None and model.pruned.weight_orig.grad is None
    assert result.difference < 1e-5 * result.largest_output and "backward" in result.step
    assert model(data, scale=1)["out"].shape == (2, 4)


def test_a_later_sequential_keeps_its_own_code():
    rf.compare(chain(pyg.GATConv(4, 4)), *inputs())
    assert chain(pyg.GATConv(4, 4), pyg.GATConv(4, 3))(*inputs()).shape == (9, 3)


def test_dictionaries_go_in_and_come_out():
    kinds = ("a", "to", "b"), ("b", "to", "a")
    model = pyg.HeteroConv({kind: pyg.TransformerConv(-1, 4) for kind in kinds})
    x = {"a": torch.randn(9, 3), "b": torch.randn(9, 5)}
    with torch.inference_mode():
        result = rf.compare(model, x, {kind: inputs()[1] for kind in kinds})
    assert [layer.on_kernels for layer in result.layers] == [True, True]
    assert result.difference < 1e-5 < result.largest_output and "backward" in result.step


def test_a_layer_that_takes_two_paths_shows_both():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.TransformerConv(4, 4)

        def forward(self, x, edge_index):
            return self.conv(self.conv(x, edge_index), edge_index, x[edge_index[0], None])

    (layer,) = rf.compare(torch.compile(Twice(), backend="eager"), *inputs()).layers
    assert not layer.on_kernels and layer.path.count("(1 of 2 calls)") == 2


def test_a_frozen_model_runs_forward_and_a_nan_shows():
    x, edges = inputs()
    result = rf.compare(pyg.GATConv(4, 4).requires_grad_(False), x * math.nan, edges)
    assert result.step == "forward on cpu" and math.isnan(result.difference)


def test_stock_may_run_out_of_memory(monkeypatch):
    def forward(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(pyg.GATConv, "forward", forward)
    result = rf.compare(pyg.GATConv(4, 4), *inputs())
    assert result.speedup is None and result.layers[0].on_kernels and "out of memory" in str(result)


def test_a_stack_of_ours_lists_its_layers_and_takes_a_prepared_graph():
    x, edges = inputs()
    result = rf.compare(rf.ResRGAT(4, 2), x, rf.Graph(edges, None, 9))
    assert [layer.name for layer in result.layers] == ["layers.0", "layers.1"]


def test_a_prepared_graph_is_refused_for_pygs_sake():
    x, edges = inputs()
    with pytest.raises(TypeError, match="pass edge_index"):
        rf.compare(rf.GATConv(4, 4), x, rf.Graph(edges, None, 9))

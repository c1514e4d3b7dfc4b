import pytest
import torch
from cases import TOLERANCE, Edges, Trial, assert_close, on, random_edges
from hop_cases import OPS, arrivals, graphs, threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import resrgat_fast as rf

each_op = pytest.mark.parametrize("name", OPS)


@each_op
def test_agrees_with_dense(backend, name):
    @settings(
        max_examples=8 if backend.interpreted else 60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(graphs(), st.sampled_from([0, 1, 7, 16, 99, 150]), st.sampled_from(list(TOLERANCE)))
    def check(edges, width, dtype):
        Trial(OPS[name], backend.device, edges, dtype, width).verify()

    check()
    Trial(OPS[name], backend.device, random_edges(9, 14), width=150).verify()
    if backend.name != "reference":
        assert backend.launched[name] and backend.launched[f"{name}_backward"]


@each_op
def test_first_and_second_derivatives(backend, name):
    function, leaves = Trial(OPS[name], backend.device, width=2).as_function()
    assert torch.autograd.gradcheck(function, leaves, fast_mode=backend.interpreted)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@each_op
@pytest.mark.parametrize("frozen", ["weight", "values"])
def test_frozen_inputs(backend, name, frozen):
    trial = Trial(OPS[name], backend.device)
    values = trial.features[1] if trial.case.pairs else trial.case.table
    (values if frozen == "values" else trial.case.weight).requires_grad_(False)
    trial.verify()


@each_op
def test_strided_inputs_and_an_expanded_gradient(backend, name):
    trial = Trial(OPS[name], backend.device)
    for leaf in (*trial.features, *trial.case.parameters()):
        leaf.data = leaf.data.T.contiguous().T
    trial.verify()
    leaves = list(trial.case.parameters())
    found = torch.autograd.grad(trial.case(*trial.raw(), *trial.features).sum(), leaves)
    expected = torch.autograd.grad(trial.case.expected(*trial.raw(), *trial.features).sum(), leaves)
    torch.testing.assert_close(found, expected)


@on("cpu", "triton")
@each_op
@pytest.mark.parametrize("inward", [True, False])
def test_a_hub_is_split(backend, name, inward, monkeypatch, request):
    leaves = 800
    if backend.interpreted:
        request.getfixturevalue("splits")
        leaves = 30
    spokes = torch.stack([torch.arange(leaves + 1), torch.full((leaves + 1,), 3)])
    index = torch.cat([spokes, torch.tensor([[3, 0, 3], [1, 3, 2]])], 1)
    edges = Edges(index if inward else index.flip(0), torch.arange(leaves + 4) % 3, leaves + 1)
    monkeypatch.setattr("hop_cases.MAX_HOPS", 2)
    trial = Trial(OPS[name], backend.device, edges, width=3 if backend.interpreted else 70)
    with threads(5):
        trial.verify()


@on("cpu")
def test_a_million_halves_are_summed_in_float32(backend):
    count = 1_000_000
    spokes = torch.stack([torch.arange(1, count + 1), torch.zeros(count, dtype=torch.long)])
    index = rf.HopIndex(spokes, None, count + 1, 2)
    values, weight = torch.ones(count, 1).half(), torch.full((1, 2), 2**-10).half()
    assert rf.khop_propagate(values, weight, index)[0] == torch.tensor(count / 1024).half()
    assert rf.khop_propagate_types(values[:1], weight, index)[0] == torch.tensor(976.5)


@each_op
def test_nan_goes_where_it_reaches_and_nowhere_else(backend, name):
    path = torch.stack([torch.arange(9), torch.arange(1, 10)])
    edges = Edges(path, (torch.arange(9) == 2).long(), 10)
    trial = Trial(OPS[name], backend.device, edges)
    (trial.features[1][2] if trial.case.pairs else trial.case.table[1]).data[0] = torch.nan
    expected = torch.zeros(10, 6, dtype=torch.bool)
    expected[:, 0] = arrivals(path, 10, 4)[:, 2].any(1)
    assert torch.equal(trial.run()["out"].isnan().cpu(), expected)


@on("cpu")
@each_op
def test_threads_give_the_same_bits_twice(backend, name):
    trial = Trial(OPS[name], edges=random_edges(3000, 6000), dtype=torch.float32, width=40)
    with threads(3):
        assert_close(trial.run(), trial.run(), 0)


@on("reference", "cpu")
def test_no_tensor_has_a_line_for_every_pair(backend):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            tensors = [leaf for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)]
            self.size = max([self.size, *(tensor.numel() for tensor in tensors)])
            return out

    trial = Trial(OPS["khop_propagate"], edges=random_edges(200, 1000), width=32)
    edges = trial.prepared()
    with Largest() as largest:
        trial.run(edges)
    assert 0 < largest.size < edges[0].num_pairs * 32 / 4


def test_an_index_from_inference_mode_serves_training(backend):
    trial = Trial(OPS["khop_propagate"], backend.device)
    with torch.inference_mode():
        edges = trial.prepared()
    trial.verify(edges)


def test_refuses():
    edges = random_edges()
    index = rf.HopIndex(edges.index, edges.type, 6, 3)
    values, weight = torch.randn(13, 4), torch.randn(3, 3)
    for arguments, message in [
        ((values[1:], weight, index), "edge_values"),
        ((values.long(), weight, index), "edge_values"),
        ((values, weight[:, :2], index), "max_hops=3"),
        ((values, weight[:2], index), "edge_type"),
        ((values, weight.double(), index), "hop_weight"),
        ((values, weight, index.to("meta")), "hop_index"),
        ((values, weight, rf.HopIndex(edges.index, None, 6, 3)), "no edge_type"),
        ((values, weight, rf.HopIndex(index, None, 6, 3, pairs=False)), "pairs=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            rf.khop_propagate(*arguments)
    with pytest.raises(ValueError, match="type_values"):
        rf.khop_propagate_types(values, weight, index)
    with pytest.raises(TypeError, match="HopIndex"):
        rf.khop_propagate(values, weight, index.graph)

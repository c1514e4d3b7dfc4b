"""Awkward inputs that must give the right result, for each op and layer."""

import collections
import concurrent.futures
import math

import dense
import pytest
import torch
from cases import (
    CASES,
    DROPOUT,
    ON_EDGES,
    PUBLIC,
    TOLERANCE,
    Edges,
    Trial,
    assert_close,
    each,
    on,
    random_edges,
)
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import resrgat_fast as rf


def sparse_edges():
    """Only the first relation and the first nodes occur."""
    edges = random_edges(3, 5)
    return Edges(edges.index, edges.type * 0, 7)


@each(CASES)
@pytest.mark.no_kernel
@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges(backend, name, nodes):
    Trial(name, backend.device, random_edges(nodes, 0)).verify()


@each(PUBLIC)
@pytest.mark.parametrize("make", [lambda: random_edges(1, 2), sparse_edges], ids=["one", "unused"])
def test_one_node_and_unused_nodes_and_relations(backend, name, make):
    Trial(name, backend.device, make()).verify()


@each(PUBLIC)
def test_nan_stays_where_it_reaches(backend, name):
    first, second = random_edges(4, 7), random_edges(4, 7)
    first.index[:, 2] = torch.tensor([0, 1])
    index = torch.cat([first.index, second.index + 4], 1)
    trial = Trial(name, backend.device, Edges(index, torch.cat([first.type, second.type]), 8))
    clean = trial.oracle()
    with torch.no_grad():
        trial.features[0][0, 1] = torch.nan
    found, expected = trial.run(), trial.oracle()["out"]
    assert expected.isnan().any()
    torch.testing.assert_close(found["out"], expected, equal_nan=True)
    for key in (f"feature {i}" for i, kind in enumerate(trial.case.lines) if kind != "type"):
        assert_close(found[key].chunk(2)[1], clean[key].chunk(2)[1], 1e-9, key)


@each(PUBLIC)
def test_large_features_under_float16_autocast(backend, name):
    trial = Trial(name, backend.device, dtype=torch.float32, width=16)
    trial.features = [(500 * f.detach()).requires_grad_() for f in trial.features]
    found = trial.run(call=torch.autocast(backend.device.type, torch.float16)(trial.case.forward))
    assert [key for key, tensor in found.items() if not tensor.isfinite().all()] == []


@each(PUBLIC)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_features_with_a_large_mean(backend, name, autocast):
    """No more than 10 times the error of the equations as written, in the same precision."""
    # Softmax and CELU saturate here, so a few elements make the error: it needs many samples.
    mode = torch.autocast(backend.device.type, autocast, enabled=autocast is not None)
    errors = collections.defaultdict(list)
    for _ in range(1 if backend.interpreted else 4):
        trial = Trial(name, backend.device, random_edges(64, 256), torch.float32, width=16)
        trial.features = [(f.detach() + 100).requires_grad_() for f in trial.features]
        found, plain = (trial.run(call=mode(f)) for f in (trial.case.forward, trial.case.expected))
        for key, truth in trial.oracle().items():
            parts = (found[key] - truth, plain[key] - truth, truth)
            errors[key].append([part.norm().item() for part in parts])
    for key, samples in errors.items():
        ours, theirs, size = torch.tensor(samples).mean(0).tolist()
        rounding = torch.finfo(autocast or torch.float32).eps * max(size, 1)
        allowed = max(theirs, rounding) if math.isfinite(theirs) else rounding
        assert math.isfinite(ours), key
        assert ours <= 10 * allowed, (key, ours, theirs, rounding)


@each(["edge_mlp", "ResRGATConv", "ResRGAT", "ResRGAT-repeats"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_does_not_round_the_residual(backend, name, half):
    """With self edges alone, attention is exact: only the update may lose digits."""
    mode = torch.autocast(backend.device.type, half)
    trial = Trial(name, backend.device, random_edges(6, 0 if "GAT" in name else 6), torch.float32)
    trial.features = [(f.detach() + 100).requires_grad_() for f in trial.features]
    truth = trial.oracle()["out"]
    ours, plain = (
        (trial.run(call=mode(f))["out"] - truth).norm()
        for f in (trial.case.forward, trial.case.expected)
    )
    assert ours <= 10 * plain


@on("reference", "cpu")  # Triton reads the same prepared graph as the reference
@each(ON_EDGES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int8], ids=str)
def test_narrow_indices(backend, name, dtype):
    trial = Trial(name, edges=random_edges(100, 150), width=16)
    trial.verify([None if ids is None else ids.to(dtype) for ids in trial.raw()])


@each(PUBLIC)
@pytest.mark.parametrize("width, heads", [(1, 1), (99, 3), (150, 1), (300, 3), (1024, 16)])
@pytest.mark.no_kernel
def test_widths(backend, name, width, heads):
    multiplies = ("edge_mlp", "ResRGAT", "typed_product", "RGCN", "FastRGCN", "RGAT", "HGT")
    if backend.interpreted and width > 150 and name.startswith(multiplies):
        pytest.skip("the interpreter takes minutes over a kernel's wide products")
    Trial(name, backend.device, random_edges(3, 5), width=width, heads=heads).verify()
    assert backend.launched or backend.name == "reference"


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor):
    return torch.stack([tensor * 0, tensor], -1)[..., 1]


def padded(tensor):
    return torch.cat([tensor, tensor], -1)[..., tensor.size(-1) :]


@each(PUBLIC)
@pytest.mark.parametrize("restride", [transposed, sliced, padded])
def test_strided_inputs_parameters_and_gradients(backend, name, restride):
    trial = Trial(name, backend.device)
    for parameter in trial.case.parameters():
        parameter.data = restride(parameter.data)

    def call(*inputs):
        out = trial.case(*(None if tensor is None else restride(tensor) for tensor in inputs))
        out.register_hook(restride)
        return out

    trial.verify(call=call)


@each(PUBLIC)
def test_expanded_inputs_and_gradients(backend, name):
    trial = Trial(name, backend.device)
    for at in {0, len(trial.features) - 1}:
        feature = trial.features[at].detach()
        trial.features[at] = feature[:, :1].expand_as(feature).requires_grad_()
    found = trial.run(call=lambda *inputs: trial.case(*inputs).sum())
    assert_close(found, trial.run(call=lambda *inputs: trial.case.expected(*inputs).sum()), 1e-9)


@on("reference", "cpu")
@each(ON_EDGES)
@pytest.mark.parametrize("false_order", ["row", "col"])
def test_pyg_edge_index(backend, name, false_order):
    trial = Trial(name)
    trial.verify((EdgeIndex(trial.edge_index, sort_order=false_order), trial.edge_type))


@on("reference", "cpu")
@each(ON_EDGES)
def test_edges_that_change(backend, name):
    trial = Trial(name)
    graph, before = trial.prepared(), trial.verify()
    trial.edge_index.numpy()[:] = random_edges().index.numpy()
    trial.verify()
    trial.edge_index.data.copy_(random_edges().index)
    if trial.case.typed:
        trial.edge_type.numpy()[:] = 1
    assert not torch.allclose(trial.verify()["out"], before["out"])
    assert_close(trial.run(graph), before, 1e-12)


@on("reference", "cpu")
@each(ON_EDGES)
def test_edges_that_change_before_backward(backend, name):
    trial = Trial(name)

    def call(edge_index, edge_type, *features):
        edge_index = edge_index.clone()
        out = trial.case(edge_index, edge_type, *features)
        edge_index.numpy()[:] = 10**9
        return out

    trial.verify(call=call)


@each(["segment_softmax", "segment_attention", "edge_mlp", "ResRGATConv"])
def test_a_hub(backend, name):
    count = {"reference": 10**4, "cpu": 10**6, "triton": 600 if backend.interpreted else 10**6}
    edges = random_edges(2, count[backend.name])
    edges.index[:, 9:] = 1  # nearly every edge enters and leaves one node
    Trial(name, backend.device, edges, width=2, heads=1).verify()


@on("reference", "cpu")
def test_reads_past_two_to_the_31_elements(backend, tmp_path):
    lines, width = 2**21 + 2, 1024
    # A sparse file takes neither memory nor disk until it is touched.
    key = torch.from_file(str(tmp_path / "key"), shared=True, size=lines * width)
    key, query = key.view(lines, 4, -1), torch.randn(1, 4, width // 4)
    source = torch.tensor([0, lines - 2, lines - 1])
    key[source] = rows = torch.randn(3, 4, width // 4)
    out = rf.segment_attention(query, key, key, torch.stack([source, source * 0]))
    score = dense.dot_scores(query.flatten(1), rows.flatten(1), 4)
    assert_close(out.flatten(1), dense.attend(score, rows.flatten(1), source * 0, 1)[0], 5e-5)


@each(PUBLIC)
@pytest.mark.parametrize("frozen", ["features", "parameters"])
def test_frozen_tensors(backend, name, frozen):
    trial = Trial(name, backend.device)
    leaves = [*trial.features, *trial.case.parameters()]
    free = leaves[0] if frozen == "parameters" else leaves[-1 if len(leaves) > 2 else 0]
    for leaf in leaves:
        leaf.requires_grad_(leaf is free)
    assert len(trial.verify()) == 2


@each(PUBLIC)
def test_no_grad_and_inference_mode(backend, name):
    trial = Trial(name, backend.device)
    expected = trial.oracle()["out"]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            graph = trial.prepared()
            out = trial.case(*graph, *trial.features)
        assert not out.requires_grad
        assert_close(out, expected, 1e-9)
    if not backend.interpreted:
        trial.verify(graph)  # validation often builds the graph that training then uses


@each(PUBLIC)
def test_backward_twice(backend, name):
    trial = Trial(name, backend.device)
    out = trial.case(*trial.raw(), *trial.features)
    grad = torch.randn_like(out)
    leaves = [trial.features[0], *trial.case.parameters()]
    first = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), first, rtol=0, atol=0)


@each(DROPOUT)
def test_activation_checkpointing(backend, name):
    trial = Trial(name, backend.device)
    trial.verify(call=lambda *inputs: checkpoint(trial.case, *inputs, use_reentrant=False))


@each(PUBLIC)
def test_a_gradient_penalty(backend, name):
    trial = Trial(name, backend.device)

    def penalised(function):
        def call(*inputs):
            energy = function(*inputs).square().sum()
            return torch.autograd.grad(energy, inputs[2], create_graph=True)[0]

        return trial.run(call=call)

    assert_close(penalised(trial.case), penalised(trial.case.expected), 1e-9)


@on("cpu")
@each(PUBLIC)
def test_the_same_bits_with_several_threads(backend, name):
    trial = Trial(name, edges=random_edges(2000, 9000), dtype=torch.float32, width=32)
    trial.edge_index[1, :4000] = 5
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, second = trial.run(), trial.run()
    finally:
        torch.set_num_threads(threads)
    assert_close(second, first, 0)
    with rf.use_backend("reference"):
        assert_close(first, trial.run(), TOLERANCE[torch.float32])


@on("cpu")
@each(PUBLIC)
def test_calls_from_several_threads(backend, name):
    trial = Trial(name, edges=random_edges(200, 900), width=16)
    expected = trial.run()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: trial.run(), range(8), timeout=120):
            assert_close(found, expected, 1e-12)

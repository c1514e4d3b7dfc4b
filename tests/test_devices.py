"""A step on a prepared graph never waits on the host, and runs where its tensors are."""

import pytest
import torch
from cases import DROPOUT, PUBLIC, TOLERANCE, Trial, assert_close, each, on, random_edges
from torch.utils._python_dispatch import TorchDispatchMode

import resrgat_fast as rf

# What takes no prepared graph reads its ids to check them.
PREPARED = [name for name, case in (PUBLIC | DROPOUT).items() if case(2, 1).prepares]


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not reads, f"{op} waits for the device"
        return op(*args, **(kwargs or {}))


@on("reference", "triton")
@each(PREPARED)
def test_no_host_reads(backend, name, monkeypatch):
    trial = Trial(name, backend.device, dtype=torch.float32)
    graph = trial.prepared()
    with monkeypatch.context() as patch, NoHostReads():
        patch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("tolist waits for the device"))
        found = trial.run(graph)
    assert_close(found, trial.oracle(), TOLERANCE[torch.float32])


@on("triton")
@pytest.mark.gpu
@each(PREPARED)
def test_cuda_graphs(backend, name):
    trial = Trial(name, backend.device, random_edges(50, 200), torch.float32)
    edges, leaves = trial.prepared(), [trial.features[0], *trial.case.parameters()]

    def step():
        out = trial.case(*edges, *trial.features)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        captured = step()

    trial.features[0].data.normal_()
    torch.manual_seed(2)
    graph.replay()
    first = [tensor.clone() for tensor in captured]
    graph.replay()
    assert torch.equal(captured[0], first[0]) == (name not in DROPOUT)
    torch.manual_seed(2)
    torch.testing.assert_close(first, step())


@on("triton")
@pytest.mark.gpu
@each(PUBLIC)
def test_a_side_stream(backend, name):
    trial = Trial(name, backend.device)
    trial.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = trial.prepared()
        torch.cuda._sleep(10**8)  # a kernel on another stream would read the old features
        trial.features[0].data.normal_()
        trial.verify(graph)


@on("triton")
@pytest.mark.gpu(2)
@each(PUBLIC)
def test_a_device_that_is_not_current(backend, name):
    assert Trial(name, "cuda:1").verify()["out"].device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


@on("triton")
@pytest.mark.gpu
@each(PUBLIC)
def test_a_graph_built_on_the_cpu(backend, name):
    trial = Trial(name, backend.device)
    with rf.use_backend("cpu"):
        edges = [None if ids is None else ids.cpu() for ids in trial.raw()]
        graph = trial.case.prepare(*edges, trial.nodes)
    trial.verify((graph.to(backend.device), None))


@on("triton")
@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(backend):
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    lines, like = 2**23 + 64, {"device": backend.device, "dtype": torch.bfloat16}
    x = torch.randn(lines, 2, 128, **like, requires_grad=True)
    ids = torch.arange(lines, device=backend.device)
    edge_index = torch.stack([ids, ids // 2 * 2])  # pairs of nodes, so the tail stands alone
    out = rf.segment_attention(x, x, x, edge_index)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    tail = x[-64:].detach().double().requires_grad_()
    expected = rf.reference.segment_attention(tail, tail, tail, edge_index[:, :64])
    assert_close(out[-64:], expected, TOLERANCE[torch.bfloat16])
    assert_close(
        grad[-64:], torch.autograd.grad(expected, tail, tail)[0], TOLERANCE[torch.bfloat16]
    )

"""What is special to `segment_softmax` and `scatter_softmax`."""

import pytest
import torch
from cases import assert_close, on, results
from torch_geometric.utils import softmax as pyg_softmax

import resrgat_fast as rf

NO_PARAMETERS = torch.nn.Module()


def test_extreme_and_infinite_logits(backend):
    logits = [1e4, 9999, -1e4, -10001, -torch.inf, -torch.inf, -torch.inf, 3]
    src = torch.tensor(logits, device=backend.device, requires_grad=True)
    out = rf.segment_softmax(src, torch.arange(8, device=backend.device) // 2)
    assert out.tolist() == pytest.approx([0.731059, 0.268941] * 2 + [0, 0, 0, 1], abs=1e-6)
    out.backward(torch.arange(8.0, device=backend.device))
    assert src.grad.tolist() == pytest.approx([-0.196612, 0.196612] * 2 + [0] * 4, abs=1e-6)


def test_attention_with_extreme_and_infinite_scores(backend):
    like = {"device": backend.device, "requires_grad": True}
    key = torch.tensor([1e4, 9999, -1e4, -10001, -torch.inf, -torch.inf], **like)
    value = torch.tensor([1.0, 0, 0, 1, 1, 1], **like)
    ids = torch.arange(6, device=backend.device)
    query, edge_index = torch.ones(3, 1, 1, device=backend.device), torch.stack([ids, ids // 2])
    out, alpha = rf.segment_attention(
        query, key.view(6, 1, 1), value.view(6, 1, 1), edge_index, return_attention_weights=True
    )
    out.sum().backward()
    weights, slope = [0.731059, 0.268941] * 2 + [0, 0], 0.196612
    assert out.flatten().tolist() == pytest.approx([0.731059, 0.268941, 0], abs=1e-6)
    assert alpha.flatten().tolist() == pytest.approx(weights, abs=1e-6)
    assert value.grad.tolist() == pytest.approx(weights, abs=1e-6)
    assert key.grad.tolist() == pytest.approx([slope, -slope, -slope, slope, 0, 0], abs=1e-6)


@pytest.mark.parametrize("dtype, count", [(torch.bfloat16, 1000), (torch.float16, 70000)], ids=str)
def test_long_half_precision_segments_sum_to_one(backend, dtype, count):
    src = torch.zeros(count, dtype=dtype, device=backend.device)
    out = rf.segment_softmax(src, src.long(), num_nodes=1)
    assert out.dtype == dtype
    assert out.double().sum().item() == pytest.approx(1, abs=4e-3)
    if not backend.interpreted or count <= 1000:
        ones, edge_index = src.new_ones(1, 1, 2), src.long().expand(2, -1)
        assert_close(rf.segment_attention(ones, ones, ones, edge_index), ones, 4e-3)


@pytest.mark.parametrize("shape, dim", [((7,), 0), ((7, 2, 3), 0), ((2, 7, 3), 1), ((2, 7), -1)])
@pytest.mark.parametrize("by", ["index", "ptr", "both"])
def test_matches_pyg(backend, shape, dim, by):
    src = torch.randn(shape, dtype=torch.float64, device=backend.device, requires_grad=True)
    index = None if by == "ptr" else torch.tensor([4, 0, 4, 2, 0, 4, 1], device=backend.device)
    ptr = None if by == "index" else torch.tensor([0, 0, 3, 3, 4, 7, 7], device=backend.device)
    found = results(rf.segment_softmax(src, index, ptr, dim=dim), NO_PARAMETERS, [src])
    ids = index if ptr is None else torch.repeat_interleave(ptr.diff())
    assert_close(found, results(pyg_softmax(src, ids, dim=dim), NO_PARAMETERS, [src]), 1e-9)


def test_huge_ids_take_no_memory(backend):
    index = torch.tensor([2**62, 5, 2**62], device=backend.device)
    out = rf.segment_softmax(torch.zeros(3, device=backend.device), index)
    assert out.tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize(
    "index_shape, dim", [((5,), 1), ((2, 5), 1), ((2, 5, 3), 1), ((1, 5, 3), -1), ((2, 1, 3), 0)]
)
def test_scatter_softmax_broadcasts_its_index(backend, index_shape, dim):
    src = torch.randn(2, 5, 3, dtype=torch.float64, device=backend.device, requires_grad=True)
    index = torch.randint(2, index_shape, device=backend.device)
    full = {1: index.view(1, -1, 1), 2: index[..., None], 3: index}[index.dim()].expand_as(src)
    parts = [src.masked_fill(full != i, -1e9).softmax(dim) * (full == i) for i in range(2)]
    found = results(rf.scatter_softmax(src, index, dim), NO_PARAMETERS, [src])
    assert_close(found, results(sum(parts), NO_PARAMETERS, [src]), 1e-9)


@on("cpu")
def test_reference_ops_launch_no_kernel(backend):
    src, index = torch.randn(5), torch.tensor([0, 1, 0, 1, 1])
    expected = rf.reference.segment_softmax(src, index)
    assert not backend.launched
    torch.testing.assert_close(rf.segment_softmax(src, index), expected)

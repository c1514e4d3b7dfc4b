"""ADMPE's MLP in one C++ kernel, with the maps before it folded in."""

import pytest
import torch
from cases import TOLERANCE, assert_close, on, results
from hop_cases import admpe, threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import resrgat_fast as rf


@on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    nodes=st.sampled_from([1, 20, 97, 300]),
    width=st.sampled_from([1, 7, 16, 70]),
    edge_dim=st.sampled_from([None, 1, 5, 80]),
    combine=st.sampled_from(["sum", "sum", "product"]),
    frozen=st.sets(st.integers(0, 9), max_size=6),
)
def test_agrees_with_dense(backend, dtype, nodes, width, edge_dim, combine, frozen):
    torch.manual_seed(0)
    layer = rf.ADMPEConv(width, 3, edge_dim, max_hops=3, init_hops=2.5, combine=combine).to(dtype)
    x, edge_attr = torch.randn(nodes, width).to(dtype), torch.randn(nodes, edge_dim or 1).to(dtype)
    for at, leaf in enumerate([x, edge_attr, *layer.parameters()]):
        leaf.requires_grad_(at not in frozen)
    args = x, torch.randint(nodes, (2, nodes)), torch.randint(3, (nodes,)), edge_dim and edge_attr
    before = backend.launched["node_update"]
    with threads(3):
        found = results(layer(*args), layer, [x, edge_attr])
    assert_close(found, results(admpe(layer, *args), layer, [x, edge_attr]), TOLERANCE[dtype])
    assert backend.launched["node_update"] == before + 1
    assert backend.launched["node_update_backward"]

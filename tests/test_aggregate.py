"""The sums by target, where the cases of `cases.py` do not reach: hubs, rows, and bad arguments."""

import pytest
import torch
from cases import RELATIONS, Trial, assert_close, each, on, random_edges, results

import resrgat_fast as rf
from resrgat_fast.ops.aggregate import weighted_sum
from resrgat_fast.reference.aggregate import WeightedSum

KINDS = ["aggregate", "aggregate-rectified", "aggregate-gated"]


def hubs(nodes, count):
    """Half of the edges enter node 1, some of them from itself, and a third leave node 2."""
    edges = random_edges(nodes, count)
    edges.index[1, : count // 2], edges.index[0, -count // 3 :] = 1, 2
    return edges


@on("cpu")
@each([*KINDS, "GCNConv", "GCNConv-bare", "GINEConv-bare"])
def test_hubs_are_cut_among_threads(backend, name):
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        Trial(name, edges=hubs(50, 6000), width=19, heads=1).verify()
    finally:
        torch.set_num_threads(threads)


@on("triton")
@each([*KINDS, "GCNConv", "GINEConv-bare"])
def test_hubs_are_cut_among_programs(backend, name, splits):
    Trial(name, backend.device, hubs(5, 50), width=3, heads=1).verify()
    assert min(splits) > 0 or name == "aggregate"  # a mean's degrees need no walk
    assert max(splits) > 0


def test_a_line_for_each_row(backend):
    edges = random_edges(6, 30)
    index, types = edges.index.to(backend.device), edges.type.to(backend.device)
    graph, like = rf.Graph(index, types, 6), {"device": backend.device, "dtype": torch.float64}
    rows = (index[0] * RELATIONS + types).unique(return_inverse=True)[1]
    leaves = values, weight = [
        torch.randn(shape, **like, requires_grad=True) for shape in ((rows.max() + 1, 5), (30, 1))
    ]
    (out,) = weighted_sum(WeightedSum(values, weight, graph.buffer, graph.view))
    expected = values.new_zeros(6, 5).index_add(0, index[1], weight * values[rows])
    assert_close(*(results(t, torch.nn.Module(), leaves) for t in (out, expected)), 1e-9)


def test_other_targets_than_sources(backend):
    values = torch.tensor([[1.0], [2.0]], device=backend.device)
    edges = torch.tensor([[0, 1, 1], [2, 2, 0]], device=backend.device)
    assert rf.aggregate(values, edges, num_targets=4).flatten().tolist() == [2, 0, 3, 0]
    graph = rf.Graph(edges, None, (2, 3))
    assert rf.aggregate(values, graph, mean=True).flatten().tolist() == [2, 0, 1.5]
    gates = {"source_gate": values * 0, "target_gate": values.new_zeros(3, 1)}
    assert rf.aggregate(values, edges, "gated", **gates).flatten().tolist() == [1, 0, 1.5]


@on("cpu", "triton")
def test_halves_are_summed_in_float32(backend):
    values = torch.ones(1, 1, dtype=torch.bfloat16, device=backend.device)
    edges = torch.zeros(2, 320, dtype=torch.long, device=backend.device)
    assert rf.aggregate(values, edges).item() == 320  # a sum in bfloat16 stops at 256


ZEROS = torch.zeros


@pytest.mark.parametrize(
    "message, options, error",
    [
        ("max", {}, "message must be one of .* got 'max'"),
        ("weighted", {"edge_attr": ZEROS(13, 4)}, "edge_attr was passed, but a weighted"),
        ("rectified", {"mean": True}, "mean was passed, but a rectified"),
        ("rectified", {}, "edge_attr must be a tensor, got NoneType"),
        ("gated", {"source_gate": ZEROS(6, 4)}, "target_gate must be a tensor"),
        ("weighted", {"edge_weight": ZEROS(13, 1)}, r"edge_weight must have shape \[13\]"),
        ("rectified", {"edge_attr": ZEROS(13, 2)}, r"edge_attr must have shape \[13, 4\]"),
        ("gated", {"edge_map": ZEROS(4, 2)}, r"edge_map must have shape \[8, D\]"),
        ("weighted", {"num_targets": -1}, "num_targets must not be negative"),
    ],
)
def test_bad_arguments(message, options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        rf.aggregate(ZEROS(6, 4), random_edges().index, message, **options)

"""Each backend sorts a graph to the same bits, and reuses one only if its ids are the same."""

import gc
import weakref

import pytest
import torch
from cases import Trial, on, random_edges
from conftest import INTERPRETED
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import resrgat_fast as rf
from resrgat_fast.backends import launchers
from resrgat_fast.core.layout import unpack
from resrgat_fast.graph import as_graph
from resrgat_fast.reference.prepare import RawEdges, prepare

pytestmark = pytest.mark.no_kernel
BUILDERS = on("cpu", "triton", pytest.param("triton", marks=pytest.mark.compiled, id="compiled"))


@st.composite
def graphs(draw, most=40000):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    sizes = [draw(st.sampled_from([1, 2, 7, 100, min(5000, most)])) for _ in range(3)]
    count = draw(st.sampled_from([0, 1, 2, 5, 60, min(3000, most // 2), most]))
    *ends, kind = (torch.randint(size, (count,)) for size in sizes)
    edge_index = torch.stack(ends)
    if draw(st.booleans()):
        edge_index = edge_index[:, ends[draw(st.integers(0, 1))].argsort()]
    if draw(st.booleans()):
        edge_index = edge_index.T.contiguous().T.int()
    if draw(st.booleans()):
        kind, sizes[2] = None, 1
    return edge_index, kind, *sizes


def seeded(count):
    options = {"derandomize": True, "database": None, "deadline": None}
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)


@BUILDERS
def test_a_builder_is_bit_equal_to_the_reference(backend):
    slow = backend.name == "triton" and INTERPRETED

    @seeded(12 if slow else 150)
    @given(graphs(300 if slow else 40000), st.booleans(), st.booleans())
    def check(graph, rows, padded):
        raw = RawEdges(*graph, rows or graph[1] is not None, padded)
        ids = [None if tensor is None else tensor.to(backend.device) for tensor in raw[:2]]
        found, view = launchers(backend.name).prepare.prepare(RawEdges(*ids, *raw[2:]), None)
        expected, expected_view = prepare(raw)
        assert view == expected_view
        torch.testing.assert_close(*(unpack(g.cpu(), view)._asdict() for g in (found, expected)))
        assert torch.equal(found.cpu(), expected)

    check()


@BUILDERS
@pytest.mark.parametrize("ids, lines", [(1, 300), (7, 40), (290, 300), (10**6, 30)])
def test_a_builder_groups_ids(backend, ids, lines):
    index = torch.randint(ids, (lines,), device=backend.device)
    ptr, members, longest = launchers(backend.name).prepare.group(index, ids, lines)
    groups = [members[a:b].tolist() for a, b in zip(ptr, ptr[1:], strict=False) if a < b]
    assert groups == [(index == i).nonzero().flatten().tolist() for i in index.unique()]
    assert longest >= max(map(len, groups))


@seeded(30)
@given(graphs())
def test_a_graph_holds_the_callers_edges_and_one_row_for_each_pair(problem):
    edge_index, edge_type, sources, targets, _ = problem
    graph = rf.Graph(edge_index, edge_type, (sources, targets))
    assert graph.edge_index.tolist() == edge_index.tolist()
    assert graph.edge_type is None if edge_type is None else torch.equal(graph.edge_type, edge_type)
    kinds = [0] * graph.num_edges if edge_type is None else edge_type.tolist()
    assert graph.view.num_rows == len(set(zip(edge_index[0].tolist(), kinds, strict=True)))


@BUILDERS
def test_a_graph_is_reused_only_while_its_ids_are_the_same(backend):
    edges = random_edges(9, 300)
    index, kind = edges.index.to(backend.device), edges.type.to(backend.device)

    def prepared(nodes=9):
        return as_graph(index, kind, (nodes, nodes), backend.device, 3)

    last = prepared()
    assert prepared().buffer is last.buffer
    for ids, at, limit in ((index, (0, 299), 9), (index, (1, 0), 9), (kind, 270, 3)):
        ids.data[at] = (ids[at] + 1) % limit  # which no version counter sees
        assert prepared().buffer is not last.buffer
        last = prepared()
        assert torch.equal(last.edge_index, index) and torch.equal(last.edge_type, kind)
    assert prepared(10).num_targets == 10
    index.data[0, 5] += 2**32  # the same as int32
    with pytest.raises(ValueError, match="source id 4294967"):
        prepared(10)


@on("cpu")
def test_a_reused_graph_goes_with_the_callers_tensor(backend):
    index = random_edges().index
    buffer = weakref.ref(as_graph(index, None, (6, 6), backend.device).buffer)
    assert buffer() is not None
    del index
    gc.collect()
    assert buffer() is None


@on("cpu")
def test_rows_are_found_only_for_a_layer_that_reads_them(backend):
    trial = Trial("ResRGATConv-untyped")
    assert as_graph(trial.edge_index, None, (6, 6), backend.device).view.num_rows == 0
    trial.verify()  # on the same tensor

"""The C++ kernels against the reference, where work is cut among threads and through hubs."""

from unittest import mock

import pytest
import torch
from hop_cases import threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import resrgat_fast as rf
from resrgat_fast.cpu import extension, launch


@pytest.fixture(scope="module", autouse=True, params=extension.usable_builds())
def build(request):
    """Every instruction set that this processor has, not only its best."""
    with mock.patch.object(launch, "native", extension.load(request.param)):
        yield


def hub_edges(sources, targets, edges, types):
    """Random edges, with up to two hubs of each kind: targets, sources, and one (source, type)."""
    ends = []
    for size in (sources, targets, types):
        ids = torch.randint(size, (edges,))
        hubs = torch.randint(size, (2,))[torch.randint(2, (edges,))]
        ends.append(torch.where(torch.rand(edges) < torch.rand(()), hubs, ids))
    return torch.stack(ends[:2]), ends[2]


def assert_matches_reference(run, leaves, count):
    results = []
    for backend in ("reference", "cpu"):
        torch.manual_seed(1)
        with rf.use_backend(backend), threads(count):
            outputs = run()
            loss = sum((out * torch.randn(out.shape, dtype=out.dtype)).sum() for out in outputs)
            results.append([*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


SHAPES = {
    "seed": st.integers(0, 2**31),
    "count": st.sampled_from([1, 2, 3, 7]),
    "edges": st.sampled_from([0, 5, 300, 3000]),
    "nodes": st.sampled_from([(1, 1), (3, 3), (60, 60), (200, 200), (9, 70), (70, 9)]),
    "heads": st.sampled_from([1, 2, 4, 5]),
    "width": st.sampled_from([1, 3, 8, 19]),
}
RATE = st.sampled_from([0.0, 0.0, 0.3])
quick = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@quick
@given(
    **SHAPES,
    vectors=st.sampled_from(["types", "types", "features", "both"]),
    options=st.fixed_dictionaries(
        dict.fromkeys(("self_edges", "layer_norm", "edge_in_key", "value_transform"), st.booleans())
        | dict.fromkeys(("dropout", "input_dropout", "attention_dropout"), RATE)
        | {"update": st.sampled_from(["identity", "sgru"])}
    ),
)
def test_resrgat(seed, count, edges, nodes, heads, width, vectors, options):
    torch.manual_seed(seed)
    edge_index, edge_type = hub_edges(*nodes, edges, 4)
    typed, channels = vectors != "features", heads * width
    conv = rf.ResRGATConv(channels, heads, 5 if typed else None, 3, **options).double()
    source, target, edge_attr = leaf(nodes[0], channels), leaf(nodes[1], channels), leaf(edges, 3)

    def run():
        out, (_, alpha) = conv(
            source if nodes[0] == nodes[1] else (source, target),
            edge_index,
            edge_type if typed else None,
            None if vectors == "types" else edge_attr,
            return_attention_weights=True,
        )
        return out, alpha

    assert_matches_reference(run, [source, target, edge_attr, *conv.parameters()], count)


@quick
@given(
    **SHAPES,
    layer=st.sampled_from(["TransformerConv", "GATConv", "GATv2Conv"]),
    features=st.booleans(),
    dropout=RATE,
)
def test_pyg_layers(seed, count, edges, nodes, heads, width, layer, features, dropout):
    torch.manual_seed(seed)
    edge_index, _ = hub_edges(*nodes, edges, 1)
    conv = getattr(rf, layer)(4, width, heads, dropout=dropout, edge_dim=3 if features else None)
    conv.double()
    source, target, edge_attr = leaf(nodes[0], 4), leaf(nodes[1], 4), leaf(edges, 3)

    def run():
        attr = edge_attr if features else None
        out, (_, alpha) = conv((source, target), edge_index, attr, return_attention_weights=True)
        return out, alpha

    assert_matches_reference(run, [source, target, edge_attr, *conv.parameters()], count)


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("columns", [1, 4, 21])
def test_softmax(count, columns):
    index, src = hub_edges(1, 50, 20_000, 1)[0][1], leaf(20_000, columns)
    assert_matches_reference(lambda: [rf.segment_softmax(30 * src, index)], [src], count)


@settings(quick, max_examples=30)
@given(
    **SHAPES,
    name=st.sampled_from(["RGCNConv", "RGATConv"]),
    relations=st.sampled_from([1, 3, 40]),
    blocks=st.booleans(),
    mean=st.booleans(),
)
def test_relational(seed, count, edges, nodes, heads, width, name, relations, blocks, mean):
    torch.manual_seed(seed)
    options = {"num_blocks": heads if blocks else None}
    if name == "RGCNConv":
        layer = rf.RGCNConv(
            heads * 5, heads * width, relations, aggr=["sum", "mean"][mean], **options
        )
    else:
        layer = rf.RGATConv(heads * 5, width, relations, heads=heads, **options)
    graph, x = hub_edges(*nodes, edges, relations), tuple(leaf(n, heads * 5) for n in nodes)
    features, leaves = x[0] if nodes[0] == nodes[1] else x, [*x, *layer.double().parameters()]
    assert_matches_reference(lambda: [layer(features, *graph)], leaves, count)

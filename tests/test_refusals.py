"""Bad input raises an error that names the argument and the value, before any kernel runs."""

import contextlib

import pytest
import torch
from cases import CASES, ON_EDGES, PUBLIC, RELATIONS, Trial, each, random_edges

import resrgat_fast as rf

pytestmark = [pytest.mark.no_kernel, pytest.mark.filterwarnings("ignore:.*runs PyG's own code")]

ON_GRAPHS = [name for name in ON_EDGES if not name.endswith("softmax")]
ON_ONE_GRAPH = [name for name in ON_GRAPHS if CASES[name](2, 1).prepares]
TYPED = [name for name in ON_EDGES if CASES[name](2, 1).typed]


@contextlib.contextmanager
def refused(backend, message):
    with pytest.raises(ValueError, match=message):
        yield
    assert not backend.launched


@each(ON_EDGES)
@pytest.mark.parametrize("bad", [-1, 6, 2**32, -(2**63)])
def test_node_ids_out_of_range(backend, name, bad):
    for end in (0, 1) if name in ON_GRAPHS else (1,):
        trial = Trial(name, backend.device)
        trial.edge_index[end, 4] = bad
        with refused(backend, rf"index.* holds the .*id {bad},"):
            trial.run()


@each(TYPED)
@pytest.mark.parametrize("bad", [-1, RELATIONS, 2**32])
@pytest.mark.parametrize("form", ["raw", "prepared"])
def test_edge_types_out_of_range(backend, name, bad, form):
    trial = Trial(name, backend.device)
    trial.edge_type[4] = bad
    with refused(backend, f"edge_type holds the type {bad},"):
        trial.run(getattr(trial, form)())


@each(ON_ONE_GRAPH)
def test_malformed_edge_index(backend, name):
    trial = Trial(name, backend.device)
    with refused(backend, r"edge_index must have shape \[2, E\], got \[13, 2\]"):
        trial.run((trial.edge_index.T, trial.edge_type))
    with refused(backend, "edge_index must hold integers, got torch.float32"):
        trial.run((trial.edge_index.float(), trial.edge_type))
    with pytest.raises((TypeError, ValueError), match="(?=.*edge_index)(?=.*tensor)"):
        trial.run((trial.edge_index.tolist(), trial.edge_type))


@each(name for name in CASES if "edge" in CASES[name](2, 1).lines)
def test_edge_features_of_another_length(backend, name):
    trial = Trial(name, backend.device)
    at = trial.case.lines.index("edge")
    trial.features[at] = trial.features[at][:-1]
    with refused(backend, r"(?=.*\b12\b)(?=.*\b13\b)"):
        trial.run()


@each(name for name in ON_ONE_GRAPH if "node" in CASES[name](2, 1).lines)
def test_a_graph_of_another_size(backend, name):
    trial = Trial(name, backend.device)
    graph = trial.prepared()
    trial.use(random_edges(5))
    with refused(backend, r"(?=.*\b6\b)(?=.*\b5\b)"):
        trial.run(graph)


@each(TYPED)
def test_misused_edge_type(backend, name):
    trial = Trial(name, backend.device)
    with refused(backend, r"edge_type must have shape \[13\], got \[12\]"):
        trial.run((trial.edge_index, trial.edge_type[:-1]))
    with refused(backend, "pass edge features as edge_attr="):
        trial.run((trial.edge_index, torch.randn(13, 6, device=backend.device)))
    if not name.startswith("khop"):
        with refused(backend, "edge_type was passed beside a prepared graph"):
            trial.run((trial.prepared()[0], trial.edge_type))
    with refused(backend, "edge_type is missing|no edge_type|edge_vectors must have shape"):
        trial.run((trial.edge_index, None))


def test_unexpected_or_missing_edge_data(backend):
    x, edges = torch.randn(6, 4, device=backend.device), random_edges()
    index, kind, attr = edges.index.to(x.device), edges.type.to(x.device), x.new_zeros(13, 4)
    plain, featured = (rf.ResRGATConv(4, edge_dim=n).to(x.device) for n in (None, 4))
    with refused(backend, "edge_type was passed, but .* without num_relations"):
        plain(x, index, kind)
    with refused(backend, "Graph has an edge_type, but the layer has no num_relations"):
        plain(x, rf.Graph(index, kind, 6))
    with refused(backend, "edge_attr was passed, but .* without edge_dim"):
        plain(x, index, edge_attr=attr)
    with refused(backend, "edge_attr is missing"):
        featured(x, index)


@each(name for name in PUBLIC if not name.endswith(("softmax", "GINConv")))
def test_mixed_dtypes_devices_and_widths(backend, name):
    """What `GINConv` takes is up to the caller's module. PyG promotes an `edge_weight`."""
    trial = Trial(name, backend.device)
    at = max(i for i, kind in enumerate(trial.case.lines) if kind != "size")
    at = 0 if name == "GCNConv" else at

    def run(change):
        trial.run(features=[change(f) if i == at else f for i, f in enumerate(trial.features)])

    with refused(backend, "(?=.*float32)(?=.*float64)"):
        run(torch.Tensor.float)
    with refused(backend, "must be floating point, got torch.int64"):
        run(torch.Tensor.long)
    with refused(backend, f"(?=.*meta)(?=.*{backend.device})"):
        run(lambda feature: feature.to("meta"))
    if name[0].isupper():
        with refused(backend, r"must have shape \[.*6\], got \[.*4\]"):
            run(lambda feature: feature[:, :4])


@each(ON_EDGES)
def test_edges_on_another_device(backend, name):
    trial = Trial(name, backend.device)
    with refused(backend, f"(?=.*meta)(?=.*{backend.device})"):
        trial.run([None if ids is None else ids.to("meta") for ids in trial.raw()])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"ptr": [0, 3, 2, 4]}, "ptr must not fall, got 3 and then 2"),
        ({"ptr": [0, 2, 5]}, "ptr must run from 0 to 4.*got 0 to 5"),
        ({"ptr": [-1, 2, 4]}, "ptr must run from 0 to 4.*got -1 to 4"),
        ({"ptr": [0, 2**32 + 4]}, "ptr must run from 0 to 4"),
        ({"ptr": [0.0, 4.0]}, "ptr must hold integers"),
        ({"index": [0, 1, 1, 0], "dim": 1}, "dim is 1, but src has 1"),
        ({"index": [0, 1, 1, 0], "num_nodes": -2}, "num_nodes must not be negative, got -2"),
        ({}, "needs index or ptr"),
    ],
)
def test_bad_segments(backend, arguments, message):
    arguments = {
        key: torch.tensor(value, device=backend.device) if isinstance(value, list) else value
        for key, value in arguments.items()
    }
    with refused(backend, message):
        rf.segment_softmax(torch.zeros(4, device=backend.device), **arguments)


def test_bad_scatter_index(backend):
    src = torch.zeros(2, 3, device=backend.device)
    with refused(backend, r"index of shape \[2\] does not fit src of shape \[2, 3\]"):
        rf.scatter_softmax(src, src[:, 0].long())
    with refused(backend, "index holds the id 5"):
        rf.scatter_softmax(src, torch.arange(6, device=src.device).view(2, 3), dim_size=5)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: rf.ResRGATConv(10, 3), "heads must divide channels, got 3 and 10"),
        (lambda: rf.ResRGATConv(8, 0), "heads must be a positive integer, got 0"),
        (lambda: rf.ResRGATConv(8.0), "channels must be a positive integer, got 8.0"),
        (lambda: rf.ResRGATConv(8, update="gru"), "update must be .* got 'gru'"),
        (lambda: rf.ResRGATConv(8, dropout=1.5), "dropout must be between 0 and 1, got 1.5"),
        (lambda: rf.ResRGAT(8, 0), "num_layers must be a positive integer, got 0"),
        (lambda: rf.SGRU(8, -0.1), "dropout must be between 0 and 1, got -0.1"),
        (lambda: rf.Graph(random_edges().index, None, -1), "num_nodes must not be negative"),
        (lambda: rf.Graph(random_edges().index, None, 2**31), "num_nodes 2147483648 .* limit"),
        (lambda: rf.use_backend("gpu").__enter__(), "backend must be one of .* got 'gpu'"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(ValueError, match=message):
        build()

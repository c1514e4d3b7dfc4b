import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from cases import assert_close, random_edges
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

import resrgat_fast as rf

WITHIN, ACROSS = ("a", "to", "a"), ("a", "to", "b")


def molecules(**attributes):
    edge_index = torch.tensor([[0, 1, 2], [1, 2, 0]])
    attributes = {key: torch.tensor(value) for key, value in attributes.items()}
    return [Data(torch.randn(3, 4), edge_index, **attributes) for _ in range(2)]


@pytest.mark.parametrize(
    ("attributes", "option", "expected"),
    [
        ({"edge_attr": [1, 3, 2]}, True, [1, 3, 2]),
        ({"edge_attr": [1, 3, 2], "edge_type": [0, 0, 1]}, True, [0, 0, 1]),
        ({"edge_attr": [1.0, 3, 2]}, True, None),
        ({"edge_attr": [[1, 0], [3, 0], [2, 1]]}, True, None),
        ({"edge_attr": [[1, 0], [3, 0], [2, 1]]}, "edge_attr", [1, 3, 2]),
        ({"bond": [1, 3, 2], "edge_type": [0, 0, 1]}, "bond", [1, 3, 2]),
        ({"edge_attr": [-1, 3, 2], "edge_type": [0, 0, 1]}, False, None),
    ],
)
def test_where_the_types_come_from(attributes, option, expected):
    types = rf.Collate(edge_type=option)(molecules(**attributes)).graph.edge_type
    assert types is None if expected is None else types.tolist() == 2 * expected


@pytest.mark.parametrize(
    ("attributes", "option", "message"),
    [
        ({"edge_attr": [-1, 3, 2]}, True, "edge_type=False"),
        ({"edge_attr": [1.0, 3, 2]}, "edge_attr", "integers, got torch.float32"),
        ({}, "bond", "'bond' must name integers"),
    ],
)
def test_refuses_types(attributes, option, message):
    with pytest.raises(ValueError, match=message):
        rf.Collate(edge_type=option)(molecules(**attributes))


@pytest.mark.parametrize("workers", [0, 1])
def test_pygs_loader_prepares_and_keeps_its_options(workers):
    graphs = molecules(edge_attr=[1, 3, 2], y=[0])
    loader = DataLoader(graphs, 2, follow_batch=["x"], exclude_keys=["y"], num_workers=workers)
    assert rf.Collate(max_hops=2).attach(loader) is loader
    loader.collate_fn = pickle.loads(pickle.dumps(loader.collate_fn))
    (batch,) = loader
    assert "x_batch" in batch and "y" not in batch
    assert torch.equal(batch.graph.graph.edge_index, batch.edge_index)
    assert batch.graph.counts.sum((0, 2)).tolist() == [0, 4, 4, 4]


def test_attach_refuses_a_loader_of_other_things():
    with pytest.raises(TypeError, match="collates one graph, got Tensor"):
        list(rf.Collate().attach(DataLoader([1, 2], 2)))


class Twice(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(), layer()

    def forward(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)


@pytest.mark.filterwarnings("ignore:ADMPEConv")
@pytest.mark.parametrize("host", ["to_hetero", "HeteroConv"])
@pytest.mark.parametrize(
    ("layer", "max_hops"),
    [
        (lambda: rf.GATConv((4, 4), 4, add_self_loops=False), None),
        (lambda: rf.SAGEConv((4, 4), 4), None),
        (lambda: rf.ADMPEConv(4, 1, max_hops=3), 3),
    ],
    ids=["GATConv", "SAGEConv", "ADMPEConv"],
)
def test_each_relation_gets_a_graph_that_layers_take(host, layer, max_hops):
    graphs = [HeteroData() for _ in range(3)]
    for data in graphs:
        data["a"].x, data["b"].x = torch.randn(6, 4), torch.randn(8, 4)
        data[WITHIN].edge_index = random_edges().index
        data[ACROSS].edge_index = random_edges().index + torch.tensor([[0], [2]])
    batch, plain = rf.Collate(max_hops)(graphs), Batch.from_data_list(graphs)
    assert isinstance(batch[WITHIN].graph, rf.HopIndex if max_hops else rf.Graph)
    assert (batch[ACROSS].graph.num_sources, batch[ACROSS].graph.num_targets) == (18, 24)
    if host == "to_hetero":
        model = pyg.to_hetero(Twice(layer), batch.metadata())
    else:
        model = pyg.HeteroConv({WITHIN: layer(), ACROSS: layer()})
    expected = model(plain.x_dict, plain.edge_index_dict)
    assert_close(model(batch.x_dict, batch.graph_dict), expected, 1e-5)
    assert {graph.device.type for graph in batch.to("meta").graph_dict.values()} == {"meta"}

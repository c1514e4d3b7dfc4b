"""The commonest layers, each with as much of the graph's types and edge features as it reads."""

from collections.abc import Iterator

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers.examples import Example

from ..measure import Case
from ..workloads import Loader
from .layer import against_plain
from .pyg import against_pyg


def layers(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    edge_dim = work.edge_dim
    conv = rf.ResRGATConv(work.width, work.heads, work.num_relations, edge_dim=edge_dim)
    edge_attr = None if edge_dim is None else work.random(work.num_edges, edge_dim).detach()
    yield against_plain("ResRGATConv", work, conv.to(work.device), edge_attr=edge_attr)
    attending = rf.GATConv, rf.GATv2Conv, rf.TransformerConv
    for kind in (*attending, rf.GCNConv, rf.SAGEConv):
        features = edge_dim if kind in attending else None
        example = Example(kind, work.width, work.heads, features, work.num_relations)
        yield against_pyg(work, kind.__name__, example)

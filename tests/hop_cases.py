"""k-hop propagation from a dense `[N, E]` table of hops, and the cases that it checks."""

import contextlib

import torch
import torch.nn.functional as F
from cases import RELATIONS, Case, Edges, having
from hypothesis import strategies as st
from torch import nn
from torch_geometric.nn import GINEConv

import resrgat_fast as rf

MAX_HOPS = 4


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@st.composite
def graphs(draw, most_nodes=12):
    """Directed or symmetric, with loops, parallel edges and isolated nodes."""
    nodes = draw(st.integers(0, most_nodes))
    node, kind = st.integers(0, max(nodes - 1, 0)), st.integers(0, RELATIONS - 1)
    edges = draw(st.lists(st.tuples(node, node, kind), max_size=2 * nodes))
    if draw(st.booleans()):
        edges += [(v, u, draw(kind)) for u, v, _ in edges]
    table = torch.tensor(edges, dtype=torch.long).view(-1, 3).T
    return Edges(table[:2], table[2], nodes)


def arrivals(edge_index, nodes, max_hops):
    """`[N, E, K]`: whether an edge first reaches a node at each hop, by powers of the adjacency."""
    seen = torch.eye(nodes, device=edge_index.device)
    adjacency = torch.zeros_like(seen).index_put_(tuple(edge_index.flip(0)), seen.new_ones(()))
    shells = [seen]
    for _ in range(max_hops - 1):
        shells.append(((adjacency @ seen > 0) & (seen == 0)).float())
        seen = seen + shells[-1]
    return torch.stack(shells, 2)[:, edge_index[1]]


def propagate(values, weight, edge_index, edge_type, nodes):
    table = arrivals(edge_index, nodes, weight.size(1)).to(values.dtype)
    return (table * weight[edge_type]).sum(2) @ values


def admpe(layer, x, edge_index, edge_type, edge_attr=None):
    zero = layer.reach.new_zeros(())
    left = layer.reach[:, None] - torch.arange(layer.max_hops, device=x.device)
    values = layer.type_values[edge_type] if layer.edge_dim is None else edge_attr
    weight = torch.minimum(torch.maximum(left, zero), zero + 1)
    far = layer.lin_edge(propagate(values, weight, edge_index, edge_type, len(x)))
    combine = torch.add if layer.combine == "sum" else torch.mul
    if layer.conv is not None:
        return combine(layer.conv(x, edge_index, edge_attr), far)
    near = arrivals(edge_index, len(x), 1)[..., 0].to(x) @ layer.lin_neighbour(x)[edge_index[0]]
    return x + layer.lin_out(F.celu(layer.lin_hidden(torch.cat([x, combine(near, far)], 1))))


class OnHops(Case):
    typed = True
    pairs = True

    def prepare(self, edge_index, edge_type, nodes):
        return rf.HopIndex(
            edge_index, edge_type, nodes, MAX_HOPS, pairs=self.pairs, num_relations=RELATIONS
        )


class KHop(OnHops):
    def __init__(self, width, heads, pairs=True):
        super().__init__(width, heads)
        self.pairs, self.lines = pairs, ("node", "edge") if pairs else ("node",)
        self.weight = nn.Parameter(torch.randn(RELATIONS, MAX_HOPS))
        self.table = None if pairs else nn.Parameter(torch.randn(RELATIONS, width))

    def forward(self, edges, edge_type, nodes, values=None):  # the nodes only give their number
        if not isinstance(edges, rf.HopIndex):
            edges = self.prepare(edges, edge_type, nodes.size(0))
        if self.pairs:
            return rf.khop_propagate(values, self.weight, edges)
        return rf.khop_propagate_types(self.table, self.weight, edges)

    def expected(self, edge_index, edge_type, nodes, values=None):
        values = values if self.pairs else self.table[edge_type]
        return propagate(values, self.weight, edge_index, edge_type, len(nodes))


class Admpe(OnHops):
    def __init__(self, width, heads, edge_attr=False, wrap=False, **options):
        super().__init__(width, heads)
        self.pairs, self.lines = edge_attr, ("node",) + ("edge",) * edge_attr
        self.layer = rf.ADMPEConv(
            width,
            RELATIONS,
            width if edge_attr else None,
            max_hops=MAX_HOPS,
            init_hops=[1.5, 3.25, 2.75],
            conv=GINEConv(nn.Linear(width, width)) if wrap else None,
            **options,
        )

    def forward(self, edges, edge_type, x, edge_attr=None):
        return self.layer(x, edges, edge_type, edge_attr)

    def expected(self, edge_index, edge_type, x, edge_attr=None):
        return admpe(self.layer, x, edge_index, edge_type, edge_attr)


OPS = {"khop_propagate": KHop, "khop_propagate_types": having(KHop, pairs=False)}
LAYERS = {"ADMPEConv": Admpe, "ADMPEConv-edge_attr": having(Admpe, edge_attr=True)}
OPTIONS = {
    "ADMPEConv-product": having(Admpe, combine="product"),
    "ADMPEConv-conv": having(Admpe, edge_attr=True, wrap=True),
}

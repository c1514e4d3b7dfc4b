"""Each op alone, against the PyG idiom for it and the peers that are installed."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import utils as pyg

import resrgat_fast as rf

from ..baselines import eager_and_compiled, installed, turbo_gnn_attention, turbo_gnn_serves
from ..measure import OURS, Case, Contender
from ..workloads import Loader, Workload


def fused(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    yield _edge_mlp(work)
    yield _segment_attention(work)


def _edge_mlp(work: Workload) -> Case:
    width = work.width
    x, table = work.random(work.num_nodes, width), work.random(work.num_relations, width)
    norm = torch.nn.LayerNorm(2 * width, device=work.device)
    lin_a = torch.nn.Linear(2 * width, width, device=work.device)
    lin_b = torch.nn.Linear(width, width, device=work.device)
    weights = (lin_a.weight, lin_a.bias, lin_b.weight, lin_b.bias)
    leaves = [x, table, *weights, norm.weight, norm.bias]

    def ours() -> Tensor:
        return rf.edge_mlp(
            x, work.graph, table, *weights, norm_weight=norm.weight, norm_bias=norm.bias
        )

    def plain(x: Tensor, source: Tensor, edge_type: Tensor) -> Tensor:
        x_edge = x.index_select(0, source)
        hidden = norm(torch.cat([x_edge, table.index_select(0, edge_type)], dim=1))
        return x_edge + lin_b(F.celu(lin_a(hidden)))

    contenders = [
        Contender(OURS, "prepared", ours, leaves),
        *eager_and_compiled("plain", plain, (x, work.edge_index[0], work.edge_type), leaves),
    ]
    return Case("edge_mlp", work.name, work.sizes, contenders)


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, edge_index: Tensor) -> Tensor:
    source, target = edge_index
    score = (query.index_select(0, target) * key.index_select(0, source)).sum(dim=-1)
    alpha = pyg.softmax(score * query.size(-1) ** -0.5, target, num_nodes=query.size(0))
    weighted = alpha.unsqueeze(-1) * value.index_select(0, source)
    return pyg.scatter(weighted, target, dim=0, dim_size=query.size(0))


def _segment_attention(work: Workload) -> Case:
    shape = (work.num_nodes, work.heads, work.width // work.heads)
    query, key, value = leaves = [work.random(*shape) for _ in range(3)]
    contenders = [
        Contender(
            OURS, "prepared", lambda: rf.segment_attention(query, key, value, work.graph), leaves
        ),
        *eager_and_compiled("plain", _plain_attention, (*leaves, work.edge_index), leaves),
    ]
    if turbo_gnn_serves(work):
        attend = turbo_gnn_attention(work)
        contenders.append(Contender("turbo-gnn", "", lambda: attend(query, key, value), leaves))
    return Case("segment_attention", work.name, work.sizes, contenders)


def softmax(load: Loader, name: str) -> Iterator[Case]:
    """Scores `[E, heads]` over each target's edges: in the graph's order, then sorted."""
    work = load(name)
    score, nodes = work.random(work.num_edges, work.heads), work.num_nodes
    index, leaves = work.edge_index[1], [score]

    contenders = [
        Contender(OURS, "", lambda: rf.segment_softmax(score, index, num_nodes=nodes), leaves),
        *eager_and_compiled("PyG", pyg.softmax, (score, index, None, nodes), leaves),
    ]
    if installed("torch_scatter"):
        from torch_scatter import scatter_softmax

        contenders.append(
            Contender("torch-scatter", "", lambda: scatter_softmax(score, index, 0, nodes), leaves)
        )
    yield Case("segment_softmax", name, work.sizes, contenders)

    ptr = pyg.cumsum(torch.bincount(index, minlength=nodes))
    contenders = [
        Contender(OURS, "", lambda: rf.segment_softmax(score, ptr=ptr), leaves),
        *eager_and_compiled("PyG", pyg.softmax, (score, None, ptr), leaves),
    ]
    yield Case("segment_softmax_ptr", name, work.sizes, contenders)

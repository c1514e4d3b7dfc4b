"""Each drop-in against PyG's own layer, from raw edges."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from bench.baselines import (
    eager_and_compiled,
    turbo_gnn_attention,
    turbo_gnn_gatv2,
    turbo_gnn_serves,
)
from bench.measure import OURS, Case, Contender, Timing, fastest
from bench.suites.layer import saved_share
from bench.workloads import Loader, Workload
from resrgat_fast.nn.pyg_layers import DROP_INS, DropIn

LINEAR = "linear layers"


def layers(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    for kind in DROP_INS.values():
        yield _case(work, kind)


def _case(work: Workload, kind: type[DropIn]) -> Case:
    layer, options = kind.__name__, kind.example(work.width, work.heads, None, work.num_relations)
    theirs, ours = kind.stock(**options).to(work.device), kind(**options).to(work.device)
    types = [work.edge_type] * ("edge_type" in kind.edge_data)
    ours.load_state_dict(theirs.state_dict())
    x = work.random(work.num_nodes, work.width)
    leaves = [x, *theirs.parameters()]
    our_leaves = [x, *(ours.get_parameter(name) for name, _ in theirs.named_parameters())]
    linears = [module for module in theirs.children() if isinstance(module, pyg.Linear)]

    contenders = [
        # A new tensor for each call, as from a data loader, so that no cache can serve it.
        Contender(OURS, "raw edges", lambda: ours(x, work.edge_index.clone(), *types), our_leaves),
        Contender(OURS, "prepared", lambda: ours(x, work.graph), our_leaves),
        *eager_and_compiled("PyG", theirs, (x, work.edge_index, *types), leaves),
        Contender(
            LINEAR,
            "",
            lambda: [linear(x) for linear in linears],
            [x, *(parameter for linear in linears for parameter in linear.parameters())],
            results=None,
        ),
    ]
    if layer in _ON_TURBO_GNN and turbo_gnn_serves(work):
        forward = partial(_ON_TURBO_GNN[layer](theirs, work), x)
        contenders.append(Contender("turbo-gnn", "prepared", forward, leaves))
    return Case(layer, work.name, work.sizes, contenders, derive=_figures)


def _figures(timings: list[Timing]) -> dict[str, float]:
    best, ours, figures = fastest(timings), timings[0].median_ms, saved_share(timings)
    if ours and {"PyG", LINEAR} <= best.keys() and ours > best[LINEAR]:
        left = (best["PyG"] - best[LINEAR]) / (ours - best[LINEAR])
        figures[f"PyG / ours, after the {LINEAR}"] = left
    return figures


def _turbo_gnn_transformer(conv: Any, work: Workload) -> Callable[[Tensor], Tensor]:
    attend, linears = turbo_gnn_attention(work), (conv.lin_query, conv.lin_key, conv.lin_value)

    def forward(x: Tensor) -> Tensor:
        query, key, value = (lin(x).unflatten(1, (conv.heads, -1)) for lin in linears)
        return attend(query, key, value).flatten(1) + conv.lin_skip(x)

    return forward


def _turbo_gnn_gatv2(conv: Any, work: Workload) -> Callable[[Tensor], Tensor]:
    edge_index, _ = add_self_loops(remove_self_loops(work.edge_index)[0], num_nodes=work.num_nodes)
    attend = turbo_gnn_gatv2(edge_index, work.num_nodes)

    def forward(x: Tensor) -> Tensor:
        target, source = (lin(x).unflatten(1, (conv.heads, -1)) for lin in (conv.lin_r, conv.lin_l))
        return attend(target, source, conv.att[0]).flatten(1) + conv.bias

    return forward


_ON_TURBO_GNN = {"TransformerConv": _turbo_gnn_transformer, "GATv2Conv": _turbo_gnn_gatv2}

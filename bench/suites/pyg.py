"""Each drop-in against PyG's own layer, from raw edges."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from resrgat_fast.nn.pyg_layers import DROP_INS
from resrgat_fast.nn.pyg_layers.attention import AttentionDropIn
from resrgat_fast.nn.pyg_layers.examples import NODE, Example, features_of, reads_edge_attr

from ..baselines import (
    eager_and_compiled,
    turbo_gnn_attention,
    turbo_gnn_gatv2,
    turbo_gnn_serves,
    with_cuda_graphs,
)
from ..measure import OURS, Case, Contender, Timing, fastest
from ..workloads import Loader, Workload
from .layer import saved_share

LINEAR = "linear layers"
NARROW = 8  # edge features
MOST_TYPED_EDGES = 100_000  # some of PyG's layers with types copy a weight matrix for each edge


def examples(work: Workload) -> Iterator[tuple[str, Example]]:
    """Each case's name and layer: bare, with a few edge features or weights, and with many."""
    for kind in DROP_INS.values():
        bare = Example(kind, work.width, work.heads, None, work.num_relations)
        if bare.typed and work.num_edges > MOST_TYPED_EDGES:
            continue
        yield kind.__name__, bare
        if reads_edge_attr(kind) and not bare.typed:
            yield f"{kind.__name__}-{kind.edge_data[0]}", bare._replace(edge_dim=NARROW)
        if kind.stock is pyg.ResGatedGraphConv:
            yield f"{kind.__name__}-wide", bare._replace(edge_dim=work.width)


def features(work: Workload, example: Example) -> Tensor | None:
    """A few edge features are data. Many come from an encoder, and so need a gradient."""
    if example.attr_width is None:
        return None
    if "edge_weight" in example.kind.edge_data:  # compiled, PyG takes any one of repeated loops
        is_loop = work.edge_index[0] == work.edge_index[1]
        return work.random(work.num_edges, NARROW).detach().masked_fill(is_loop[:, None], 0)
    return work.random(work.num_edges, example.attr_width).requires_grad_(
        example.edge_dim != NARROW
    )


def layers(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    for case, example in examples(work):
        yield against_pyg(work, case, example)


def _used(layer: Any, arguments: tuple[Any, ...]) -> list[str]:
    """The names of the parameters that a call reaches."""
    names, parameters = zip(*layer.named_parameters(), strict=True)
    out = features_of(layer(*arguments)).sum()
    grads = torch.autograd.grad(out, parameters, allow_unused=True)
    return [name for name, grad in zip(names, grads, strict=True) if grad is not None]


def against_pyg(work: Workload, name: str, example: Example) -> Case:
    theirs, ours = example.stock().to(work.device), example.ours().to(work.device)
    ours.load_state_dict(theirs.state_dict())
    x, attr = work.random(work.num_nodes, work.width), features(work, example)
    raw = example.arguments(x, work.edge_index, work.edge_type, attr)
    names = _used(ours, raw) if example.typed else list(dict(theirs.named_parameters()))
    inputs = [x] if attr is None or not attr.requires_grad else [x, attr]
    leaves, our_leaves = ([*inputs, *map(layer.get_parameter, names)] for layer in (theirs, ours))

    def from_new_edges() -> Tensor:
        """New tensors for each call, as from a data loader, so that no cache can serve them."""
        edges = raw[1]
        new = {k: v.clone() for k, v in edges.items()} if isinstance(edges, dict) else edges.clone()
        return features_of(ours(raw[0], new, *raw[2:]))

    contenders = [Contender(OURS, "raw edges", from_new_edges, our_leaves)]
    if not example.takes_dictionaries:
        prepared = example.arguments(x, work.graph, None, attr)
        contenders.append(Contender(OURS, "prepared", partial(ours, *prepared), our_leaves))

    def stock(x: Tensor, *others: Any) -> Tensor:
        return features_of(theirs({NODE: x} if example.takes_dictionaries else x, *others))

    contenders += eager_and_compiled("PyG", stock, (x, *raw[1:]), leaves)
    if not example.takes_dictionaries:
        contenders += with_cuda_graphs(OURS, ours, prepared, our_leaves)
    if isinstance(ours, AttentionDropIn) and attr is None and not example.typed:
        linears = [module for module in theirs.children() if isinstance(module, pyg.Linear)]
        weights = [x, *(parameter for linear in linears for parameter in linear.parameters())]
        contenders.append(
            Contender(LINEAR, "", lambda: [lin(x) for lin in linears], weights, results=None)
        )
    if name in _ON_TURBO_GNN and turbo_gnn_serves(work):
        forward = partial(_ON_TURBO_GNN[name](theirs, work), x)
        contenders.append(Contender("turbo-gnn", "prepared", forward, leaves))
    return Case(name, work.name, work.sizes, contenders, derive=_figures)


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

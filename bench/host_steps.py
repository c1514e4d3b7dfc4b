"""Training steps so small that only the host's work counts: ours, and the stock form of each.

A step runs four layers forward and backward, adds to their gradients, and has new edge tensors.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers import DROP_INS, DropIn
from resrgat_fast.nn.pyg_layers.examples import NODE, Example, reads_edge_attr
from resrgat_fast.plain import PlainResRGAT

NODES, EDGES, WIDTH, HEADS, RELATIONS, EDGE_DIM, HOPS, LAYERS = 10, 20, 16, 2, 3, 4, 3, 4

Steps = dict[str, Callable[[], object]]


def _edges() -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    return torch.randint(NODES, (2, EDGES)), torch.randint(RELATIONS, (EDGES,))


def _step(
    layers: Sequence[Callable[..., Tensor]],
    arguments: Callable[[], Sequence[Any]],
    mode: str = "",
    lines: int = NODES,
) -> Callable[[], object]:
    x, grad = torch.randn(lines, WIDTH, requires_grad=True), torch.randn(lines, WIDTH)

    def forward(out: Tensor, *edges: Any) -> Tensor:
        for layer in layers:
            out = layer(out, *edges)
        return out

    if mode == "inference":
        inference = torch.no_grad()(forward)
        return lambda: inference(x, *arguments())
    if mode == "autocast":
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    elif mode == "compiled":  # Inductor would write C++ for these tensors, with no launch to count
        torch.compiler.reset()
        forward = torch.compile(forward, backend="aot_eager")
    return lambda: forward(x, *arguments()).backward(grad)


def _resrgat(raw: bool = False, mode: str = "", **options: Any) -> Steps:
    (index, kind), attr = _edges(), torch.randn(EDGES, EDGE_DIM) if "edge_dim" in options else None
    graph = rf.Graph(index, kind, NODES)
    convs = [rf.ResRGATConv(WIDTH, HEADS, RELATIONS, **options) for _ in range(LAYERS)]

    def new_edges() -> Sequence[Any]:
        return index.clone(), kind.clone(), attr

    return {
        "ours": _step(convs, new_edges if raw else lambda: (graph, None, attr), mode),
        "stock": _step([PlainResRGAT(conv) for conv in convs], new_edges, mode),
    }


def _drop_in(kind: type[DropIn], edge_dim: int | None) -> Steps:
    (index, types), example = _edges(), Example(kind, WIDTH, HEADS, edge_dim, RELATIONS)
    attr = None if example.attr_width is None else torch.randn(EDGES, example.attr_width)
    _, edges, *data = example.arguments(None, index, types, attr)
    stock = [example.stock() for _ in range(LAYERS)]
    ours = [rf.accelerate(copy.deepcopy(layer)) for layer in stock]
    if example.takes_dictionaries:
        stock, ours = ([partial(_on_one_type, layer) for layer in each] for each in (stock, ours))

    def new_edges() -> Sequence[Any]:
        new = {k: v.clone() for k, v in edges.items()} if isinstance(edges, dict) else edges.clone()
        return new, *data

    return {"ours": _step(ours, new_edges), "stock": _step(stock, new_edges)}


def _on_one_type(layer: nn.Module, x: Tensor, edges: Any) -> Tensor:
    return layer({NODE: x}, edges)[NODE]


def _plain_admpe(layer: rf.ADMPEConv, x: Tensor, edge_index: Tensor, counts: Tensor) -> Tensor:
    """With the counts by type and hop made beforehand."""
    left = layer.reach.clamp(1, HOPS).unsqueeze(1) - torch.arange(HOPS)
    assert layer.type_values is not None
    far = layer.lin_edge((counts * left.clamp(0, 1)).sum(2) @ layer.type_values)
    near = scatter(layer.lin_neighbour(x).index_select(0, edge_index[0]), edge_index[1], 0, NODES)
    return x + layer.lin_out(F.celu(layer.lin_hidden(torch.cat([x, near + far], 1))))


def _admpe() -> Steps:
    edge_index, kind = _edges()
    index = rf.HopIndex(edge_index, kind, NODES, HOPS)
    layers: list[nn.Module] = [rf.ADMPEConv(WIDTH, RELATIONS, max_hops=HOPS) for _ in range(LAYERS)]
    plain, counts = [partial(_plain_admpe, layer) for layer in layers], index.counts.float()  # type: ignore[arg-type]
    return {
        "ours": _step(layers, lambda: (index,)),
        "stock": _step(plain, lambda: (edge_index.clone(), counts)),
    }


def _softmax() -> Steps:
    ids = _edges()[0][1]
    return {
        name: _step([function] * LAYERS, lambda: (ids.clone(), None, NODES), lines=EDGES)
        for name, function in (("ours", rf.segment_softmax), ("stock", softmax))
    }


def cases() -> dict[str, Callable[[], Steps]]:
    found: dict[str, Callable[[], Steps]] = {
        "ResRGATConv": _resrgat,
        "raw-edges": partial(_resrgat, raw=True),
    }
    for kind in DROP_INS.values():
        found[kind.__name__] = partial(_drop_in, kind, None)
        if reads_edge_attr(kind):
            found[f"{kind.__name__}-{kind.edge_data[-1]}"] = partial(_drop_in, kind, EDGE_DIM)
    return found | {
        "sgru": partial(_resrgat, update="sgru"),
        "dropout": partial(_resrgat, dropout=0.1, attention_dropout=0.1),
        "input_dropout": partial(_resrgat, input_dropout=0.1),
        "edge_attr": partial(_resrgat, edge_dim=EDGE_DIM),
        **{mode: partial(_resrgat, mode=mode) for mode in ("autocast", "inference", "compiled")},
        "compiled-raw-edges": partial(_resrgat, raw=True, mode="compiled"),
        "ADMPEConv": _admpe,
        "segment_softmax": _softmax,
    }

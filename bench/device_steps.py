"""The steps whose device time `gpu_static` estimates: one layer or op, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import softmax

import resrgat_fast as rf
from resrgat_fast.backends import launchers
from resrgat_fast.nn.pyg_layers import DROP_INS
from resrgat_fast.nn.pyg_layers.examples import Example, features_of
from resrgat_fast.plain import PlainResRGAT, PlainSGRU
from resrgat_fast.reference.prepare import RawEdges

from .measure import tf32
from .suites.hops import Bags, hops_for
from .suites.pyg import examples, features
from .workloads import Workload

Step = Callable[[], object]
Steps = tuple[Step, Step]  # ours, and stock


def _step(call: Callable[..., Any], args: Sequence[Any], upstream: Tensor, mode: str = "") -> Step:
    """`upstream` has the output's shape."""
    leaves = [arg for arg in (upstream, *args) if getattr(arg, "requires_grad", False)]
    leaves += call.parameters() if isinstance(call, torch.nn.Module) else ()
    grad = upstream.detach()

    def step() -> None:
        with tf32(mode == "tf32"):
            with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
                out = features_of(call(*(arg() if callable(arg) else arg for arg in args)))
            torch.autograd.grad(out, leaves, grad, allow_unused=True)

    return step


def _as_compiled(work: Workload) -> rf.Graph:
    """What raw edges become under `torch.compile`, whose own ops would hide their launches."""
    ids, nodes = (work.edge_index, work.edge_type), work.num_nodes
    raw = RawEdges(*ids, nodes, nodes, work.num_relations, True, True)
    graph = rf.Graph.__new__(rf.Graph)
    graph.buffer, graph.view = launchers("triton").prepare.prepare(raw, None)
    return graph


def _resrgat(work: Workload, mode: str = "", **options: Any) -> Steps:
    conv = rf.ResRGATConv(work.width, work.heads, work.num_relations, **options)
    x = work.random(work.num_nodes, work.width)
    attr = work.random(work.num_edges, conv.edge_dim).detach() if "edge_dim" in options else None
    edges = partial(_as_compiled, work) if mode == "compiled" else work.graph
    stock = _step(PlainResRGAT(conv), (x, work.edge_index, work.edge_type, attr), x, mode)
    return _step(conv, (x, edges, None, attr), x, mode), stock


def _drop_in(work: Workload, example: Example) -> Steps:
    x, attr = work.random(work.num_nodes, work.width), features(work, example)
    ours = raw = example.arguments(x, work.edge_index, work.edge_type, attr)
    if not example.takes_dictionaries:
        ours = example.arguments(x, work.graph, None, attr)
    if not example.typed:
        return _step(example.ours(), ours, x), _step(example.stock(), raw, x)
    # PyG's take tens of gigabytes, and an estimate needs only shapes.
    blank, index = x.detach().to("meta").requires_grad_(), work.edge_index.to("meta")
    selects = example.takes_dictionaries or example.kind.stock is pyg.RGCNConv  # edges by type
    raw = example.arguments(blank, index, work.edge_type.to("cpu" if selects else "meta"), None)
    return _step(example.ours(), ours, x), _step(example.stock().to("meta"), raw, blank)


def _sgru(work: Workload, mode: str = "") -> Steps:
    unit, args = rf.SGRU(work.width), [work.random(work.num_nodes, work.width) for _ in range(2)]
    return _step(unit, args, args[0], mode), _step(PlainSGRU(unit), args, args[0], mode)


def _softmax(work: Workload, raw: bool) -> Steps:
    logits = work.random(work.num_edges, work.heads)
    by_index = logits, work.edge_index[1], None, work.num_nodes
    ours = _step(rf.segment_softmax, by_index if raw else (logits, work.graph), logits)
    return ours, _step(softmax, by_index, logits)


def _khop(work: Workload) -> Steps:
    hops, upstream = hops_for(work), work.random(work.num_nodes, work.width).detach()
    index = rf.HopIndex(work.edge_index, work.edge_type, work.num_nodes, hops)
    args = work.random(work.num_edges, work.width), work.random(work.num_relations, hops)
    stock = _step(Bags(work, hops).index_add, args, upstream)
    return _step(rf.khop_propagate, (*args, index), upstream), stock


def cases(work: Workload) -> dict[str, Callable[[], Steps]]:
    found: dict[str, Callable[[], Steps]] = {"ResRGATConv": partial(_resrgat, work)}
    found |= {name: partial(_drop_in, work, example) for name, example in examples(work)}
    for kind in DROP_INS.values():  # `examples` leaves those with types out of large graphs
        bare = Example(kind, work.width, work.heads, None, work.num_relations)
        found.setdefault(kind.__name__, partial(_drop_in, work, bare))
    if work.num_edges < 50_000:  # the stock form keeps a line for each pair of nodes in reach
        found["khop_propagate"] = partial(_khop, work)
    return found | {
        "autocast": partial(_resrgat, work, "autocast"),
        "tf32": partial(_resrgat, work, "tf32"),
        "compiled-raw-edges": partial(_resrgat, work, "compiled"),
        "edge_attr": partial(_resrgat, work, edge_dim=16),
        "input_dropout": partial(_resrgat, work, input_dropout=0.1),
        "value_transform": partial(_resrgat, work, value_transform=True, dropout=0.1),
        "SGRU": partial(_sgru, work),
        "SGRU-autocast": partial(_sgru, work, "autocast"),
        "segment_softmax-prepared": partial(_softmax, work, False),
        "segment_softmax": partial(_softmax, work, True),
    }

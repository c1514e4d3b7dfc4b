"""ResRGATConv against the plain layer: as it comes, with each option, and at ten times the size."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import prune

import resrgat_fast as rf
from resrgat_fast.plain import PlainResRGAT, PlainSGRU

from ..baselines import eager_and_compiled, with_cuda_graphs
from ..expert import ExpertResRGAT
from ..measure import MB, OURS, Case, Contender, Timing, tf32
from ..workloads import Loader, Workload

DROPOUTS = ("dropout", "attention_dropout")
FLOOR_PRODUCTS = 15
STACK_DEPTH = 16
EDGE_DIM = 16
HALF_TOLERANCE = 2e-2
# Where edges of one source and type differ in their messages or their values.
PER_EDGE: dict[str, dict[str, Any]] = {
    f"{EDGE_DIM} features": {"edge_dim": EDGE_DIM},
    "input_dropout": {"input_dropout": 0.1},
    "value_transform, dropout": {"value_transform": True, "dropout": 0.1},
}


def _conv(work: Workload, **options: Any) -> rf.ResRGATConv:
    return rf.ResRGATConv(work.width, work.heads, work.num_relations, **options).to(work.device)


def _leaves(module: torch.nn.Module, *inputs: Tensor | None) -> list[Tensor]:
    return [t for t in (*inputs, *module.parameters()) if t is not None and t.requires_grad]


def against_plain(
    name: str,
    work: Workload,
    conv: rf.ResRGATConv,
    x: Tensor | None = None,
    edge_attr: Tensor | None = None,
) -> Case:
    x = work.random(work.num_nodes, work.width) if x is None else x
    leaves = _leaves(conv, x, edge_attr)
    args = (x, work.edge_index, work.edge_type, edge_attr)
    prepared = (x, work.graph, None, edge_attr)
    contenders = [
        Contender(OURS, "prepared", lambda: conv(*prepared), leaves),
        *eager_and_compiled("plain", PlainResRGAT(conv), args, leaves),
        *with_cuda_graphs(OURS, conv, prepared, leaves),
    ]
    return Case(name, work.name, work.sizes, contenders)


def layer(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    conv, x = _conv(work), work.random(work.num_nodes, work.width)
    leaves = _leaves(conv, x)
    weight, product = conv.lin_b.weight.detach(), torch.empty_like(x)

    def raw() -> Tensor:
        # A new tensor for each call, as from a data loader, so that no cache can serve it.
        return conv(x, work.edge_index.clone(), work.edge_type)

    def floor() -> None:
        for _ in range(FLOOR_PRODUCTS):
            torch.mm(x, weight, out=product)

    case = against_plain("layer", work, conv, x)
    case.contenders.insert(1, Contender(OURS, "raw edges", raw, leaves))
    case.contenders += eager_and_compiled("expert", ExpertResRGAT(conv, work), [x], leaves)
    case.contenders.append(Contender("floor", "", floor, results=None, memory=False))
    case.derive = _layer_figures
    yield case


def _layer_figures(timings: list[Timing]) -> dict[str, float]:
    prepared, raw = timings[:2]
    figures = saved_share(timings)
    if prepared.median_ms and raw.median_ms:
        figures["raw / prepared"] = raw.median_ms / prepared.median_ms
    return figures


def saved_share(timings: list[Timing]) -> dict[str, float]:
    """Our memory saved for backward, as a share of the first baseline's."""
    eager = next((timing for timing in timings if timing.family != OURS), None)
    if eager is None or not eager.saved_mb or timings[0].saved_mb is None:
        return {}
    return {f"saved / {eager.family} eager": timings[0].saved_mb / eager.saved_mb}


def defaults(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    yield against_plain("layer", work, _conv(work))


def wide(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    x = work.random(work.num_nodes, work.width)
    yield against_plain("inference", work, _conv(work).eval().requires_grad_(False), x.detach())

    for kind in DROPOUTS:
        conv = _conv(work, **{kind: 0.1})
        case = against_plain(kind, work, conv)
        case.stochastic = conv
        yield case

    for kind, options in PER_EDGE.items():
        conv, edge_attr = _per_edge(work, options)
        case = against_plain(kind, work, conv, edge_attr=edge_attr)
        case.stochastic = conv
        yield case

    edge_attr = work.random(work.num_edges, work.width)
    yield against_plain("edge_attr", work, _conv(work), edge_attr=edge_attr)
    yield against_plain("sgru", work, _conv(work, update="sgru"))
    yield _sgru_alone(work)
    yield _many_heads(work)
    yield against_plain("pruned", work, _pruned(_conv(work)))
    yield _bfloat16(work)
    yield _autocast(work)
    yield _stack(work)

    if work.device.type == "cpu":
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield against_plain("one-thread", work, _conv(work))
        finally:
            torch.set_num_threads(threads)
    else:
        with tf32():
            yield dataclasses.replace(against_plain("tf32", work, _conv(work)), tolerance=5e-3)


def _per_edge(work: Workload, options: dict[str, Any]) -> tuple[rf.ResRGATConv, Tensor | None]:
    """The layer, and any features. They are data, so they get no gradient."""
    features = work.random(work.num_edges, EDGE_DIM).detach() if "edge_dim" in options else None
    return _conv(work, **options), features


def per_edge(load: Loader, name: str) -> Iterator[Case]:
    """Ours alone, against itself with types alone. `wide` checks each against the plain layer."""
    work = dataclasses.replace(load, width=load.width or 64)(name)
    x = work.random(work.num_nodes, work.width)
    forms = {"types alone": {}, **PER_EDGE}

    def ours(form: str) -> Contender:
        conv, edge_attr = _per_edge(work, forms[form])
        leaves = _leaves(conv, x)
        return Contender(OURS, form, lambda: conv(x, work.graph, None, edge_attr), leaves, None)

    def figures(timings: list[Timing]) -> dict[str, float]:
        found, tensor_mb = {}, work.num_edges * work.width * x.itemsize / MB
        for form, timing in zip(PER_EDGE, timings[1:], strict=True):
            if timing.median_ms and timing.saved_mb and timings[0].median_ms:
                found[f"{form}: time / types alone"] = timing.median_ms / timings[0].median_ms
                found[f"{form}: saved / [E, D]"] = timing.saved_mb / tensor_mb
        return found

    yield Case("per-edge", name, work.sizes, [ours(form) for form in forms], derive=figures)


def _sgru_alone(work: Workload) -> Case:
    unit = rf.SGRU(work.width).to(work.device)
    args = [work.random(work.num_nodes, work.width) for _ in range(2)]
    leaves = _leaves(unit, *args)
    contenders = [
        Contender(OURS, "", lambda: unit(*args), leaves),
        *eager_and_compiled("plain", PlainSGRU(unit), args, leaves),
    ]
    return Case("sgru alone", work.name, work.sizes, contenders)


def _many_heads(work: Workload) -> Case:
    def peak_share(timings: list[Timing]) -> dict[str, float]:
        ours, eager = timings[0].peak_mb, timings[1].peak_mb
        return {"peak / plain eager": ours / eager} if ours and eager else {}

    work = dataclasses.replace(work, width=256, heads=64)
    case = against_plain("64 heads", work, _conv(work))
    case.derive = peak_share
    return case


def _pruned(conv: rf.ResRGATConv) -> rf.ResRGATConv:
    for module in conv.children():
        if isinstance(module, torch.nn.Linear):
            prune.l1_unstructured(module, "weight", 0.5)
    return conv


def _bfloat16(work: Workload) -> Case:
    conv = _conv(work).bfloat16()
    x = work.random(work.num_nodes, work.width).detach().bfloat16().requires_grad_()
    case = against_plain("bfloat16", work, conv, x)
    # Plain bfloat16 is too rough to be the truth, so ours is held to the same values in float32.
    exact, exact_x = PlainResRGAT(copy.deepcopy(conv).float()), x.detach().float().requires_grad_()
    args = (exact_x, work.edge_index, work.edge_type)
    case.truth = Contender("plain", "float32", lambda: exact(*args), _leaves(exact, exact_x))
    case.tolerance = HALF_TOLERANCE
    return case


def _autocast(work: Workload) -> Case:
    case = against_plain("autocast", work, _conv(work))
    case.truth, case.tolerance = copy.copy(case.contenders[1]), HALF_TOLERANCE
    for contender in case.contenders:
        contender.forward = torch.autocast(work.device.type, torch.bfloat16)(contender.forward)
    return case


def _stack(work: Workload) -> Case:
    options = {"heads": work.heads, "num_relations": work.num_relations}
    stack = rf.ResRGAT(work.width, 1, repeats=STACK_DEPTH, **options).to(work.device)
    x = work.random(work.num_nodes, work.width)
    leaves = _leaves(stack, x)
    (conv,) = stack.layers
    assert isinstance(conv, rf.ResRGATConv)
    args = (x, work.edge_index, work.edge_type, None)
    contenders = [
        Contender(OURS, "prepared", lambda: stack(x, work.graph), leaves),
        *eager_and_compiled("plain", PlainResRGAT(conv), args, leaves, repeats=STACK_DEPTH),
        *with_cuda_graphs(OURS, stack, (x, work.graph), leaves),
    ]
    return Case("stack", work.name, {**work.sizes, "repeats": STACK_DEPTH}, contenders)


def scaling(load: Loader, name: str) -> Iterator[Case]:
    """Ours alone, so unchecked: the plain layer does not fit in memory on the larger graph."""
    small, large = load(name), load(name, times=10)
    growth = (large.num_edges + large.num_nodes) / (small.num_edges + small.num_nodes)

    def ours(work: Workload, form: str) -> Contender:
        conv, x = _conv(work), work.random(work.num_nodes, work.width)
        return Contender(OURS, form, lambda: conv(x, work.graph), _leaves(conv, x), results=None)

    def by_edge(timings: list[Timing]) -> dict[str, float]:
        fields = {"time": "median_ms", "peak": "peak_mb", "saved": "saved_mb"}
        pairs = {label: [getattr(t, field) for t in timings] for label, field in fields.items()}
        return {
            f"{label} per edge, 10x / 1x": after / before / growth
            for label, (before, after) in pairs.items()
            if before and after
        }

    sizes = {**small.sizes, "edges at 10x": large.num_edges}
    yield Case("scaling", name, sizes, [ours(small, "1x"), ours(large, "10x")], derive=by_edge)

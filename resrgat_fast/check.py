"""Tests each usable backend against the reference, on the user's own machine."""

import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import resrgat_fast as rf

from .backends import NAMES, why_unavailable
from .nn.pyg_layers import DROP_INS, DropIn
from .nn.pyg_layers.examples import Example, features_of

RELATIONS, HOPS, HEADS = 3, 3, 2


class Setting(NamedTuple):
    """Every op is run in each of these. Lines of 32 channels are read 16 bytes at a time."""

    dtype: torch.dtype
    nodes: int
    edges: int
    width: int
    hub: int  # edges into one node, and as many out of another
    tolerance: float  # of the largest error, over the largest expected value
    exact: bool = False  # coarse inputs, whose sums no rounding moves across a ReLU's kink


SETTINGS = (
    Setting(torch.float64, 9, 31, 10, 0, 1e-9),  # also against finite differences
    Setting(torch.float32, 40, 1200, 32, 560, 1e-4),
    Setting(torch.bfloat16, 40, 1200, 32, 560, 8e-2),
    Setting(torch.float16, 70, 150, 32, 0, 1e-2, exact=True),
)
_ROW = "{:<10} {:<21}" + " {:>9}" * len(SETTINGS) + "  {:<9}  {}"


class Problem(NamedTuple):
    """`call(index, *tensors)` takes a `HopIndex`, which also serves as a `Graph`."""

    call: Callable[..., Any]
    tensors: list[Tensor]


def _op(call: Callable[..., Any], *shapes: tuple[int, ...]) -> Problem:
    return Problem(call, [torch.randn(shape) for shape in shapes])


def _layer(layer: nn.Module, call: Callable[..., Any], *shapes: tuple[int, ...]) -> Problem:
    """`call` gets a function that runs the layer, then the index and the features."""
    parameters = dict(layer.named_parameters())

    def run(index: rf.HopIndex, *tensors: Tensor) -> Tensor:
        state = dict(zip(parameters, tensors[len(shapes) :], strict=True))

        def bound(*args: Any, **kwargs: Any) -> Tensor:
            return torch.func.functional_call(layer, state, args, kwargs)

        return call(bound, index, *tensors[: len(shapes)])

    return Problem(run, [*map(torch.randn, shapes), *parameters.values()])


def _edge_mlp(index: rf.HopIndex, x: Tensor, gain: Tensor, shift: Tensor, *rest: Tensor) -> Tensor:
    return rf.edge_mlp(x, index, *rest, norm_weight=gain, norm_bias=shift)


def _aggregate(index: rf.HopIndex, values: Tensor, edge: Tensor, edge_map: Tensor) -> Tensor:
    """Each kind of message, with few edge features."""
    few, rectified_map = edge[:, : edge_map.shape[1]], edge_map[: values.shape[1]]
    gates: dict[str, Any] = {"source_gate": values, "target_gate": -values}
    sums = [
        rf.aggregate(values, index, edge_weight=edge[:, -1]),
        rf.aggregate(values, index, "rectified", edge_attr=few, edge_map=rectified_map),
        rf.aggregate(values, index, "gated", edge_attr=few, edge_map=edge_map, **gates),
    ]
    return torch.cat(sums)


def _drop_in(
    kind: type[DropIn], nodes: tuple[int, int], edges: tuple[int, int], exact: bool
) -> Problem:
    """From raw edges."""
    example = Example(kind, nodes[1], HEADS, edges[1], RELATIONS)

    def call(layer: Callable[..., Tensor], index: rf.HopIndex, x: Tensor, attr: Tensor) -> Tensor:
        graph = index.graph
        return features_of(layer(*example.arguments(x, graph.edge_index, graph.edge_type, attr)))

    layer = example.ours()
    if exact and hasattr(layer, "fill_value"):
        layer.fill_value = "add"  # a mean would be rounded
    return _layer(layer, call, nodes, edges)


def _problems(setting: Setting) -> dict[str, Problem]:
    torch.manual_seed(0)
    width = setting.width
    nodes, edges, types = (setting.nodes, width), (setting.edges, width), (RELATIONS, width)
    heads, weights = (setting.nodes, HEADS, width // HEADS), (RELATIONS, HOPS)
    norm = [(2 * width,)] * 2
    mlp = [(width, 2 * width), (width,), (width, width), (width,)]
    conv = rf.ResRGATConv(width, HEADS, RELATIONS, dropout=0.2, attention_dropout=0.2)
    stack = rf.ResRGAT(width, 1, 2, heads=HEADS, edge_dim=width, input_dropout=0.2)
    admpe = rf.ADMPEConv(width, RELATIONS, width, max_hops=HOPS, init_hops=2.5)
    return {
        "segment_softmax": _op(lambda index, src: rf.segment_softmax(src, index.graph), edges),
        "scatter_softmax": _op(
            lambda index, src: rf.scatter_softmax(src, index.graph.edge_index[1], 0), edges
        ),
        "edge_mlp": _op(_edge_mlp, nodes, *norm, types, *mlp),
        "segment_attention": _op(
            lambda index, q, k, v: rf.segment_attention(q, k, v, index), heads, heads, heads
        ),
        "aggregate": _op(_aggregate, nodes, edges, (2 * width, 3)),
        "typed_product": _op(
            lambda index, x, w: rf.typed_product(x, w, index.graph.edge_type),
            edges,
            (*types, width),
        ),
        "khop_propagate": _op(lambda index, v, w: rf.khop_propagate(v, w, index), edges, weights),
        "khop_propagate_types": _op(
            lambda index, v, w: rf.khop_propagate_types(v, w, index), types, weights
        ),
        "SGRU": _layer(rf.SGRU(width, 0.2), lambda run, index, i, h: run(i, h), nodes, nodes),
        "ResRGATConv": _layer(conv, lambda run, index, x: run(x, index), nodes),
        "ResRGAT": _layer(stack, lambda run, index, x, a: run(x, index, None, a), nodes, edges),
        "ADMPEConv": _layer(admpe, lambda run, index, x, a: run(x, index, None, a), nodes, edges),
        **{
            kind.__name__: _drop_in(kind, nodes, edges, setting.exact) for kind in DROP_INS.values()
        },
    }


def _as_function(problem: Problem, setting: Setting, device: str) -> Callable[[Tensor], Tensor]:
    """A function of all inputs joined into one vector, with one graph and one dropout mask."""
    torch.manual_seed(0)
    edges, hub = torch.randint(setting.nodes, (2, setting.edges)), setting.hub
    types = torch.randint(RELATIONS, (setting.edges,))
    edges[1, :hub], edges[0, hub : 2 * hub] = 0, 1
    index = rf.HopIndex(edges.to(device), types.to(device), setting.nodes, HOPS)

    def function(vector: Tensor) -> Tensor:
        parts = vector.split([tensor.numel() for tensor in problem.tensors])
        pairs = zip(parts, problem.tensors, strict=True)
        torch.manual_seed(0)
        return problem.call(index, *(part.view_as(like).clone() for part, like in pairs))

    return function


def _results(function: Callable[[Tensor], Tensor], vector: Tensor) -> tuple[Tensor, Tensor]:
    out = function(vector)
    pattern = (torch.arange(out.numel(), device=out.device) * 7 % 11 - 5) / 4
    return out.detach(), torch.autograd.grad(out, vector, pattern.view_as(out).to(out))[0]


def _measure(problem: Problem, setting: Setting, backend: str, device: str) -> tuple[float, bool]:
    """The error, and in float64, whether the gradient agrees with finite differences."""
    vector = torch.cat([tensor.detach().flatten() for tensor in problem.tensors])
    if setting.exact:
        vector = (vector * 16).round() / 16
    vector = vector.to(device, setting.dtype).requires_grad_()
    with rf.use_backend("reference"):
        expected = _results(_as_function(problem, setting, device), vector.double())
    with rf.use_backend(backend):
        function = _as_function(problem, setting, device)
        pairs = zip(_results(function, vector), expected, strict=True)
        shares = [(found - truth).abs().max() / truth.abs().max() for found, truth in pairs]
        options: Any = {"fast_mode": True, "check_undefined_grad": False, "raise_exception": False}
        smooth = vector.dtype != torch.float64 or torch.autograd.gradcheck(
            function, vector, **options
        )
    return torch.stack(shares).max().item(), smooth


def _report(name: str, problems: list[Problem], backend: str, device: str) -> bool:
    try:
        pairs = zip(problems, SETTINGS, strict=True)
        errors, smooths = zip(*(_measure(*pair, backend, device) for pair in pairs), strict=True)
    except Exception as error:  # one kernel that cannot run should not hide the other rows
        blanks = [""] * (len(SETTINGS) + 1)
        print(_ROW.format(backend, name, *blanks, f"FAILED: {type(error).__name__}: {error}"))
        return False
    close = all(error <= setting.tolerance for error, setting in zip(errors, SETTINGS, strict=True))
    verdicts = ("ok" if passed else "FAILED" for passed in (all(smooths), all(smooths) and close))
    print(_ROW.format(backend, name, *(f"{error:.1e}" for error in errors), *verdicts), flush=True)
    return all(smooths) and close


def _describe_machine() -> None:
    versions = [f"resrgat_fast {rf.__version__}", f"Python {platform.python_version()}"]
    versions += [f"torch {torch.__version__}"]
    for package in ("torch-geometric", "triton"):
        versions += [
            f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)
        ][:1]
    print(", ".join(versions))
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton on the CPU"
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    for backend, where in zip(NAMES, ("plain PyTorch", cpu, gpu), strict=True):
        reason = why_unavailable(backend)
        print(f"{backend:<10}", f"usable: {where}" if reason is None else f"unavailable: {reason}")


def check() -> bool:
    """Prints a report, and returns whether every usable backend agrees with the reference."""
    _describe_machine()
    print("\nLargest relative error of outputs and gradients, against the float64 reference:\n")
    dtypes = (str(setting.dtype).removeprefix("torch.") for setting in SETTINGS)
    print(_ROW.format("backend", "op", *dtypes, "gradcheck", "result"))
    problems, passed = list(map(_problems, SETTINGS)), []
    for backend in rf.available_backends():
        device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
        for name in problems[0]:
            passed.append(_report(name, [each[name] for each in problems], backend, device))
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return all(passed)

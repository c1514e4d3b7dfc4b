"""Tests each usable backend against the reference, on the user's own machine."""

import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import resrgat_fast as rf

from .backends import NAMES, why_unavailable

NODES, EDGES, RELATIONS, HOPS, HEADS, WIDTH = 9, 31, 3, 3, 2, 10
# Of the largest error, over the largest expected value.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}
_ROW = "{:<10} {:<21} {:>9} {:>9}  {:<9}  {}"


class Problem(NamedTuple):
    """`call(index, *tensors)` takes a `HopIndex`, which also serves as a `Graph`."""

    call: Callable[..., Any]
    tensors: list[Tensor]


def _op(call: Callable[..., Any], *shapes: tuple[int, ...]) -> Problem:
    return Problem(call, [torch.randn(shape) for shape in shapes])


def _layer(layer: nn.Module, arguments: Callable[..., Any], *lines: int) -> Problem:
    parameters = dict(layer.named_parameters())

    def call(index: rf.HopIndex, *tensors: Tensor) -> Tensor:
        state = dict(zip(parameters, tensors[len(lines) :], strict=True))
        return torch.func.functional_call(layer, state, arguments(index, *tensors[: len(lines)]))

    return Problem(call, [*(torch.randn(n, WIDTH) for n in lines), *parameters.values()])


def _edge_mlp(index: rf.HopIndex, x: Tensor, gain: Tensor, shift: Tensor, *rest: Tensor) -> Tensor:
    return rf.edge_mlp(x, index, *rest, norm_weight=gain, norm_bias=shift)


def _problems() -> dict[str, Problem]:
    nodes, edges, types = (NODES, WIDTH), (EDGES, WIDTH), (RELATIONS, WIDTH)
    heads, weights = (NODES, HEADS, WIDTH), (RELATIONS, HOPS)
    norm = [(2 * WIDTH,)] * 2
    mlp = [(WIDTH, 2 * WIDTH), (WIDTH,), (WIDTH, WIDTH), (WIDTH,)]
    conv = rf.ResRGATConv(WIDTH, HEADS, RELATIONS, dropout=0.2, attention_dropout=0.2)
    stack = rf.ResRGAT(WIDTH, 1, 2, heads=HEADS, edge_dim=WIDTH, input_dropout=0.2)
    admpe = rf.ADMPEConv(WIDTH, RELATIONS, WIDTH, max_hops=HOPS, init_hops=2.5)
    problems = {
        "segment_softmax": _op(lambda index, src: rf.segment_softmax(src, index.graph), edges),
        "scatter_softmax": _op(
            lambda index, src: rf.scatter_softmax(src, index.graph.edge_index[1], 0), edges
        ),
        "edge_mlp": _op(_edge_mlp, nodes, *norm, types, *mlp),
        "segment_attention": _op(
            lambda index, q, k, v: rf.segment_attention(q, k, v, index), heads, heads, heads
        ),
        "khop_propagate": _op(lambda index, v, w: rf.khop_propagate(v, w, index), edges, weights),
        "khop_propagate_types": _op(
            lambda index, v, w: rf.khop_propagate_types(v, w, index), types, weights
        ),
        "SGRU": _layer(rf.SGRU(WIDTH, 0.2), lambda index, i, h: (i, h), NODES, NODES),
        "ResRGATConv": _layer(conv, lambda index, x: (x, index), NODES),
        "ResRGAT": _layer(stack, lambda index, x, a: (x, index, None, a), NODES, EDGES),
        "ADMPEConv": _layer(admpe, lambda index, x, a: (x, index, None, a), NODES, EDGES),
    }
    for kind in (rf.TransformerConv, rf.GATConv, rf.GATv2Conv):
        layer = kind(WIDTH, WIDTH, HEADS, edge_dim=WIDTH, dropout=0.2)
        problems[kind.__name__] = _layer(layer, lambda index, x, a: (x, index, a), NODES, EDGES)
    return problems


def _as_function(problem: Problem, device: str) -> Callable[[Tensor], Tensor]:
    """A function of all inputs joined into one vector, with one graph and one dropout mask."""
    torch.manual_seed(0)
    edges = torch.randint(NODES, (2, EDGES)), torch.randint(RELATIONS, (EDGES,))
    index = rf.HopIndex(edges[0].to(device), edges[1].to(device), NODES, HOPS)

    def function(vector: Tensor) -> Tensor:
        parts = vector.split([tensor.numel() for tensor in problem.tensors])
        tensors = [part.view_as(like) for part, like in zip(parts, problem.tensors, strict=True)]
        torch.manual_seed(0)
        return problem.call(index, *tensors)

    return function


def _results(function: Callable[[Tensor], Tensor], vector: Tensor) -> tuple[Tensor, Tensor]:
    out = function(vector)
    return out.detach(), torch.autograd.grad(out, vector, out.detach().sin())[0]


def _measure(problem: Problem, backend: str, device: str) -> tuple[list[float], bool]:
    """The error in each dtype, and whether the gradient agrees with finite differences."""
    vector = torch.cat([tensor.detach().flatten() for tensor in problem.tensors])
    vector = vector.to(device, torch.float64).requires_grad_()
    with rf.use_backend("reference"):
        expected = _results(_as_function(problem, device), vector)
    with rf.use_backend(backend):
        function, errors = _as_function(problem, device), []
        for dtype in TOLERANCE:
            pairs = zip(_results(function, vector.to(dtype)), expected, strict=True)
            shares = [(found - truth).abs().max() / truth.abs().max() for found, truth in pairs]
            errors.append(torch.stack(shares).max().item())
        options = {"fast_mode": True, "check_undefined_grad": False, "raise_exception": False}
        return errors, torch.autograd.gradcheck(function, vector, **options)  # type: ignore[arg-type]


def _report(name: str, problem: Problem, backend: str, device: str) -> bool:
    try:
        errors, smooth = _measure(problem, backend, device)
    except Exception as error:  # one kernel that cannot run should not hide the other rows
        print(_ROW.format(backend, name, "", "", "", f"FAILED: {type(error).__name__}: {error}"))
        return False
    close = all(error <= limit for error, limit in zip(errors, TOLERANCE.values(), strict=True))
    verdicts = ("ok" if passed else "FAILED" for passed in (smooth, smooth and close))
    print(_ROW.format(backend, name, *(f"{error:.1e}" for error in errors), *verdicts), flush=True)
    return smooth and close


def _describe_machine() -> None:
    versions = [f"resrgat_fast {rf.__version__}", f"Python {platform.python_version()}"]
    versions += [f"torch {torch.__version__}"]
    for package in ("torch-geometric", "triton"):
        versions += [
            f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)
        ][:1]
    print(", ".join(versions))
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter"
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    for backend, where in zip(NAMES, ("plain PyTorch", cpu, gpu), strict=True):
        reason = why_unavailable(backend)
        print(f"{backend:<10}", f"usable: {where}" if reason is None else f"unavailable: {reason}")


def check() -> bool:
    """Prints a report, and returns whether every usable backend agrees with the reference."""
    _describe_machine()
    print("\nLargest relative error of outputs and gradients, against the float64 reference:\n")
    print(_ROW.format("backend", "op", "float64", "float32", "gradcheck", "result"))
    torch.manual_seed(0)
    problems, passed = _problems(), []
    for backend in rf.available_backends():
        device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
        passed += [_report(name, problem, backend, device) for name, problem in problems.items()]
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return all(passed)

"""The method: check that contenders agree, measure their memory, then time them in turns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from resrgat_fast.core.meters import time_in_turns, with_peak_memory
from resrgat_fast.nn.searches import forget_searches
from resrgat_fast.ops.prepare import forget_recent

OURS = "ours"
MB = 1e6


def as_tensors(out: Any) -> Sequence[Tensor]:
    return [out] if isinstance(out, Tensor) else out


@dataclass
class Contender:
    """One way to do a case's work. A ratio is against the fastest member of a `family`."""

    family: str
    form: str
    forward: Callable[[], Any]
    leaves: Sequence[Tensor] = ()  # backward runs to these; with none there is no backward
    results: Callable[[Any], Sequence[Tensor]] | None = as_tensors  # None: not comparable
    compiled: bool = False
    memory: bool = True  # False where PyTorch's allocator does not see it

    @property
    def name(self) -> str:
        return f"{self.family}, {self.form}" if self.form else self.family


@dataclass
class Timing:
    """What was measured of one contender. The spread is the interquartile range."""

    name: str
    family: str
    runs: int = 0
    median_ms: float | None = None
    spread_ms: float | None = None
    peak_mb: float | None = None
    saved_mb: float | None = None
    difference: float | None = None
    failure: str | None = None


@dataclass
class Case:
    """Contenders for the same work, which must agree with the first baseline.

    Where the baselines are themselves too rough, ours must agree with `truth`. Theirs is then a
    difference that is only reported: to drop a baseline for it would flatter the ratio.
    """

    name: str
    workload: str
    sizes: dict[str, Any]
    contenders: list[Contender]
    truth: Contender | None = None
    tolerance: float = 1e-3
    # Dropout masks differ between contenders, so they are compared with this module in eval mode.
    stochastic: torch.nn.Module | None = None
    derive: Callable[[list[Timing]], dict[str, float]] | None = None  # figures beyond the ratios


@dataclass
class Step:
    """A contender's forward and backward, with a fixed random gradient for its output."""

    contender: Contender
    device: torch.device
    # Shared by a case's steps, so that no contender's peak memory includes making them.
    gradients: dict[tuple[torch.Size, torch.dtype], Tensor] = field(default_factory=dict)

    def __call__(self) -> tuple[Any, Sequence[Tensor]]:
        leaves = self.contender.leaves
        with torch.set_grad_enabled(bool(leaves)):
            out = self.contender.forward()
        if not leaves:
            return out, ()
        outs = as_tensors(out)
        return out, torch.autograd.grad(outs, leaves, [self._gradient(t) for t in outs])

    def _gradient(self, out: Tensor) -> Tensor:
        key = (out.shape, out.dtype)
        if key not in self.gradients:
            seeded = torch.Generator().manual_seed(0)
            self.gradients[key] = torch.randn(out.shape, generator=seeded).to(out)
        return self.gradients[key]


@contextlib.contextmanager
def tf32(allowed: bool = True) -> Iterator[None]:
    """Whether a GPU's float32 products may round to TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def difference(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The largest relative error, in the 2-norm, of any tensor; NaN if one holds a NaN."""
    norms = [torch.linalg.vector_norm(t.double()) for t in want]
    # A gradient that is zero in exact arithmetic (a key's bias) holds rounding error alone.
    least = 1e-3 * torch.stack(norms).max()
    errors = [
        torch.dist(a.double().flatten(), b.double().flatten()) / norm.maximum(least)
        for a, b, norm in zip(got, want, norms, strict=True)
    ]
    return torch.stack(errors).max().item()


@contextlib.contextmanager
def _saved_memory(timing: Timing) -> Iterator[None]:
    """Every storage saved for backward, counted once, inputs and parameters included."""
    sizes: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = (tensor if tensor.layout is torch.strided else tensor.values()).untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield
    timing.saved_mb = sum(sizes.values()) / MB


@contextlib.contextmanager
def _record_failure(timing: Timing) -> Iterator[None]:
    """One contender that fails, say for lack of memory, must not cost the rest of a long run."""
    try:
        yield
    except Exception as error:
        timing.failure = f"{type(error).__name__}: {error}"


def _inspect(step: Step, timing: Timing, case: Case) -> list[Tensor] | None:
    """Measures memory, and returns the outputs and gradients that are to be compared."""
    contender = step.contender
    if contender.memory:
        # What an earlier step kept would be freed in this one, and lower its peak.
        forget_recent()
        forget_searches()
        with _saved_memory(timing):
            (out, grads), peak = with_peak_memory(step, step.device)
        timing.peak_mb = peak / MB
    else:
        out, grads = step()
    if contender.results is None:
        return None
    if case.stochastic is not None:
        case.stochastic.eval()
        try:
            with torch.compiler.set_stance("force_eager"):
                out, grads = step()
        finally:
            case.stochastic.train()
    return [t.detach() for t in (*contender.results(out), *grads)]


def _check(case: Case, steps: list[Step], timings: list[Timing]) -> None:
    """Warms every contender up, and fails those that disagree with the truth."""
    pairs = sorted(zip(steps, timings, strict=True), key=lambda pair: pair[1].family == OURS)
    for step, timing in pairs:
        # These compile or fill caches in their first call. The others warm up when inspected.
        if step.contender.compiled or timing.family == OURS:
            with _record_failure(timing):
                step()
    want = None
    if case.truth is not None:
        want = _inspect(Step(case.truth, steps[0].device), Timing("", ""), case)
    for step, timing in pairs:
        if timing.failure:
            continue
        with _record_failure(timing):
            got = _inspect(step, timing, case)
            if got is not None and want is not None:
                timing.difference = difference(got, want)
                held = case.truth is None or timing.family == OURS
                if held and not timing.difference <= case.tolerance:
                    timing.failure = f"differs by {timing.difference:.1e}, over {case.tolerance}"
            elif got is not None and timing.family != OURS:
                want, timing.difference = got, 0.0


def measure(case: Case, device: torch.device, seconds: float) -> list[Timing]:
    """One `Timing` per contender. One that fails or disagrees is reported, and not timed."""
    # Dynamo runs a function eagerly once it has compiled it for a few shapes.
    if any(contender.compiled for contender in case.contenders):
        torch.compiler.reset()
    gradients: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
    steps = [Step(contender, device, gradients) for contender in case.contenders]
    timings = [Timing(contender.name, contender.family) for contender in case.contenders]
    _check(case, steps, timings)
    sound = [i for i, timing in enumerate(timings) if timing.failure is None]
    samples = time_in_turns([steps[i] for i in sound], device, seconds)
    for i, times in zip(sound, samples, strict=True):
        low, median, high = (1e3 * np.percentile(times, [25, 50, 75])).tolist()
        timings[i].runs, timings[i].median_ms, timings[i].spread_ms = len(times), median, high - low
    return timings


def fastest(timings: list[Timing]) -> dict[str, float]:
    """The best median of each family."""
    best: dict[str, float] = {}
    for timing in timings:
        if timing.median_ms is not None:
            best[timing.family] = min(timing.median_ms, best.get(timing.family, timing.median_ms))
    return best

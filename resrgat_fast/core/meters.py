"""How time and memory are measured, by the benchmarks and by `compare`."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

MIN_RUNS = 3
TURNS = 10


def with_peak_memory(call: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """The call's result, and the most bytes that PyTorch's allocator held beyond those before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    assert profile.kineto_results is not None
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return result, max(itertools.accumulate(changes, initial=0))


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def time_in_turns(
    calls: Sequence[Callable[[], Any]], device: torch.device, seconds: float
) -> list[list[float]]:
    """Each call's times. It gets an equal share of `seconds`, in several turns, or `MIN_RUNS`."""
    share = seconds / max(len(calls), 1)
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, times in zip(calls, samples, strict=True):
            if len(times) >= MIN_RUNS and sum(times) >= share:
                continue
            end = time.perf_counter() + share / TURNS
            times.append(_seconds(call, device))
            while time.perf_counter() < end:
                times.append(_seconds(call, device))
    return samples

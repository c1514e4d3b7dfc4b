"""Estimates of a GPU step's host and device times, made with no GPU by `tests/ptxsim`.

They are models, not measurements. The simulator replaces Triton's driver, so it gets a process.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import resrgat_fast as rf

from . import device_steps, host_steps
from .workloads import Loader, Workload

HOST = "Estimated host time, in microseconds, for four layers on a tiny graph"
DEVICE = "Estimated device time on an H100, in microseconds, for one layer on a prepared graph"
ROOT = Path(__file__).resolve().parents[1]

Rows = list[dict[str, Any]]


def _host_rows(ptxsim: Any, cases: Sequence[str], rounds: int) -> Iterator[dict[str, Any]]:
    for name, make in host_steps.cases().items():
        if not cases or name in cases:
            ours, stock = ptxsim.host_cost(make(), rounds).values()
            times = {"ours": ours.seconds * 1e6, "stock": stock.seconds * 1e6}
            notes = {"of ours": ours.note, "of stock": stock.note}
            yield {"case": name, **times, "stock / ours": stock.seconds / ours.seconds, **notes}


def _device_rows(ptxsim: Any, work: Workload, cases: Sequence[str]) -> Iterator[dict[str, Any]]:
    def estimate(step: device_steps.Step) -> tuple[float, int]:
        with ptxsim.device_steps() as steps:
            step()
        return sum(step.seconds for step in steps) * 1e6, sum(s.name != "wait" for s in steps)

    for name, make in device_steps.cases(work).items():
        if not cases or name in cases:
            (ours, launches), (theirs, _) = map(estimate, make())
            times = {"ours": ours, "stock": theirs, "stock / ours": theirs / ours}
            yield {"case": name, "workload": work.name, **times, "our launches": launches}


def _estimate(
    workloads: list[str], cases: list[str], rounds: int, data: str | None, **loader: Any
) -> dict[str, Rows]:
    sys.path.append(str(ROOT / "tests"))
    import ptxsim

    ptxsim.install()
    load: Callable[[str], Workload] = Loader(
        torch.device("cpu"), Path(data) if data else None, **loader
    )
    with rf.use_backend("triton"):
        host = list(_host_rows(ptxsim, cases, rounds))
        device = [row for name in workloads for row in _device_rows(ptxsim, load(name), cases)]
    return {title: rows for title, rows in ((HOST, host), (DEVICE, device)) if rows}


def report(**options: Any) -> dict[str, Rows]:
    """Tables by their titles. The options are those of `_estimate`."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "estimates.json")
        command = [sys.executable, "-m", "bench.gpu_static", json.dumps(options), str(file)]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        return json.loads(file.read_text())


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_estimate(**json.loads(sys.argv[1]))))

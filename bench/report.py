"""Results as Markdown tables, as JSON and as a plot."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import resrgat_fast as rf

from .measure import OURS, Case, Timing, fastest

PACKAGES = {"resrgat-fast", "torch", "triton", "torch-geometric", "scipy"}
PEERS = {"torch-scatter", "turbo-gnn"}


def environment(device: torch.device) -> dict[str, Any]:
    versions = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": rf.backend_for(device),
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "vector instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "float32 matmul": torch.get_float32_matmul_precision(),
        "python": platform.python_version(),
        **{name: versions[name] for name in sorted((PACKAGES | PEERS) & versions.keys())},
    }


@dataclass
class Result:
    suite: str
    case: str
    workload: str
    sizes: dict[str, Any]
    timings: list[Timing]
    speedups: dict[str, float]  # a family's best time over the time of our first form
    figures: dict[str, float]

    @classmethod
    def of(cls, suite: str, case: Case, timings: list[Timing]) -> "Result":
        ours = timings[0].median_ms
        best = fastest(timings).items()
        speedups = {family: ms / ours for family, ms in best if ours and family != OURS}
        figures = case.derive(timings) if case.derive else {}
        return cls(suite, case.name, case.workload, case.sizes, timings, speedups, figures)

    def markdown(self) -> str:
        ours = self.timings[0].median_ms
        rows = [
            {
                "": t.name,
                "ms": t.median_ms,
                "spread": t.spread_ms,
                "runs": t.runs,
                "/ ours": t.median_ms / ours if t.median_ms and ours else None,
                "peak MB": t.peak_mb,
                "saved MB": t.saved_mb,
                "difference": "unchecked" if t.difference is None else f"{t.difference:.0e}",
            }
            for t in self.timings
        ]
        figures = {f"{family} / ours": ratio for family, ratio in self.speedups.items()}
        parts = [
            f"## {self.case} on {self.workload} ({pairs(self.sizes)})",
            table(rows),
            pairs(figures | self.figures),
            *(f"FAILED {t.name}: {t.failure}" for t in self.timings if t.failure),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def pairs(values: dict[str, Any]) -> str:
    return "; ".join(f"{name}: {_cell(value)}" for name, value in values.items())


def table(rows: Sequence[dict[str, Any]]) -> str:
    """An aligned Markdown table with a column for every key of any row."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, line, widths)) for line in cells)
    return "\n".join(f"| {line} |" for line in lines)


@dataclass
class Report:
    command: str
    environment: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    estimates: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # tables, by title

    @property
    def failed(self) -> bool:
        return any(timing.failure for result in self.results for timing in result.timings)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").write_text(json.dumps(asdict(self), indent=1) + "\n")
        parts = [f"`{self.command}`\n\n{pairs(self.environment)}\n"]
        parts += [self.summary(), *(result.markdown() for result in self.results)]
        (folder / "results.md").write_text(
            "\n".join([*parts, self.estimates_markdown()]), "utf-8", "backslashreplace"
        )

    def summary(self) -> str:
        """A line for each case, against its first baseline."""
        rows = [
            {"case": r.case, "workload": r.workload, "ours, ms": r.timings[0].median_ms}
            | {"baseline": family, "baseline / ours": ratio}
            for r in self.results
            for family, ratio in list(r.speedups.items())[:1]
        ]
        return f"## Summary\n\n{table(rows)}\n" if rows else ""

    def estimates_markdown(self) -> str:
        return "\n".join(f"## {title}\n\n{table(rows)}\n" for title, rows in self.estimates.items())

    def plot(self, path: Path) -> None:
        """One bar per case: our speed-up over the best form of its first baseline."""
        from matplotlib.figure import Figure

        results = [result for result in self.results if result.speedups]
        if not results:
            path.unlink(missing_ok=True)  # an earlier run's plot would pass for this one's
            return
        rivals = [next(iter(result.speedups.items())) for result in results]
        suites = list(dict.fromkeys(result.suite for result in results))
        figure = Figure(figsize=(9, 1.3 + 0.26 * len(results)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            range(len(results)),
            [ratio - 1 for _, ratio in rivals],
            left=1,
            color=[f"C{suites.index(result.suite)}" for result in results],
            tick_label=[f"{result.case}, {result.workload}" for result in results],
        )
        axes.bar_label(bars, [f" {ratio:.1f}x {family} " for family, ratio in rivals], fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.25, y=0.01)
        axes.invert_yaxis()
        axes.set_xlabel("speed-up over the baseline's fastest form")
        shown = ("device", "cpu", "threads", "torch")
        axes.set_title(pairs({key: self.environment[key] for key in shown}), fontsize=9)
        figure.savefig(path, dpi=130)

"""Times the kernels beside their baselines, forward and backward, after checking that they agree.

Writes results.md, results.json and speedups.png. Exits with 1 if a contender fails or disagrees.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import resrgat_fast as rf

from . import gpu_static
from .baselines import installed
from .measure import OURS, Case, measure
from .report import Report, Result, environment, pairs
from .suites import SUITES
from .workloads import WORKLOADS, Loader

GPU_STATIC = "gpu-static"


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add, suites = parser.add_argument, [*SUITES, GPU_STATIC]
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(suites)} (default: all)")
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, help="in place of each suite's own")
    add("-c", "--cases", nargs="+", metavar="CASE", help="only these, such as sgru or GATConv")
    add("--data", type=Path, metavar="FOLDER", help="real graphs as .npz (default: generated)")
    add("--device", type=torch.device, default="cpu", help="cpu (default) or cuda")
    add("--width", type=int, help="in place of each workload's own")
    add("--heads", type=int, help="in place of each workload's own")
    add("--scale", type=float, default=1.0, help="multiplies the size of every graph")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: PyTorch's")
    add("--seconds", type=float, default=3.0, help="per case (default: 3); at least 3 runs each")
    add("--no-compile", action="store_true", help="skip the torch.compile baselines")
    add("--ours-only", action="store_true", help="skip all baselines, and so the agreement check")
    add("--out", type=Path, default="bench-results", metavar="FOLDER", help="default: %(default)s")
    args = parser.parse_args(argv)

    if unknown := set(args.suites) - set(suites):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}; choose from {', '.join(suites)}")
    # The estimates need Triton, and a GPU's own times make them needless.
    estimates = args.device.type == "cpu" and installed("triton")
    args.suites = args.suites or (suites if estimates else list(SUITES))
    for name in ("width", "heads", "scale", "threads"):
        if (value := getattr(args, name)) is not None and value <= 0:
            parser.error(f"--{name} must be positive, got {value}")
    if args.data is not None and not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but PyTorch sees no GPU")
    if "cpu" not in rf.available_backends():
        parser.error(
            f"the C++ extension is missing from {Path(rf.__file__).parent}, so this would time the"
            " fallback; build it with `pip install -e .`"
        )
    if rf.backend_for(args.device) == "reference":
        parser.error(f"there are no kernels for {args.device}, so this would time the fallback")
    return args


def _selected_cases(args: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    load = Loader(args.device, args.data, args.scale, args.width, args.heads)
    for name in filter(SUITES.__contains__, args.suites):
        for workload in args.workloads or SUITES[name].workloads:
            for case in SUITES[name].cases(load, workload):
                if args.cases and case.name not in args.cases:
                    continue
                if args.no_compile:
                    case.contenders = [c for c in case.contenders if not c.compiled]
                if args.ours_only:
                    case.contenders = [c for c in case.contenders if c.family == OURS]
                    case.truth = None
                yield name, case


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    torch.set_num_threads(args.threads)
    report = Report(shlex.join(["python", "-m", "bench", *argv]), environment(args.device))
    print(pairs(report.environment), end="\n\n")

    for suite, case in _selected_cases(args):
        report.results.append(Result.of(suite, case, measure(case, args.device, args.seconds)))
        print(report.results[-1].markdown(), flush=True)
        report.write(args.out)  # after each case, so that a run cut short keeps what it has
    report.plot(args.out / "speedups.png")

    if GPU_STATIC in args.suites:
        report.estimates = gpu_static.report(
            workloads=args.workloads or ["molecules"],
            cases=args.cases or [],
            rounds=1 + int(100 * args.seconds),
            data=args.data and str(args.data.resolve()),
            **{name: getattr(args, name) for name in ("scale", "width", "heads")},
        )
        print(report.estimates_markdown())
        report.write(args.out)
    found = {result.case for result in report.results}
    found |= {row["case"] for rows in report.estimates.values() for row in rows}
    if unknown := set(args.cases or ()) - found:
        sys.exit(f"no case named {', '.join(sorted(unknown))} in {', '.join(args.suites)}")
    print(f"Results are in {args.out}")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

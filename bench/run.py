"""Times the kernels beside their baselines, forward and backward, after checking that they agree.

Writes results.md, results.json and speedups.png. Exits with 1 if a contender fails or disagrees.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

import resrgat_fast as rf

from .baselines import installed
from .graph_file import BadGraph, read_graph
from .measure import OURS, Case, measure
from .report import Report, Result, environment, pairs
from .suites import QUICK, SUITES
from .workloads import IN_CHECKOUT, OWN, OWN_SIZES, WORKLOADS, Edges, Loader

GPU_STATIC = "gpu-static"
# Tensors with a line for each edge and node, that the plain layer holds at its peak, and ours.
PLAIN_TENSORS, OUR_TENSORS = 16, 3


def _parser(program: str, default: str, suites: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=__doc__)
    add = parser.add_argument
    listed = f"quick (about a minute), all, or of {', '.join(suites)} (default: {default})"
    add("suites", nargs="*", metavar="SUITE", help=listed)
    graphs = parser.add_mutually_exclusive_group().add_argument
    graphs("--graph", type=Path, metavar="FILE", help="your own: .npz, or .pt of a dict or Data")
    listed = f"of {', '.join(WORKLOADS)}, in place of each suite's own"
    graphs("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=listed)
    add("-c", "--cases", nargs="+", metavar="CASE", help="only these, such as sgru or GATConv")
    add("--data", type=Path, metavar="FOLDER", help="real graphs as .npz (default: generated)")
    add("--device", type=_device, default="cpu", help="cpu (default) or cuda")
    add("--width", type=int, help="in place of each workload's own")
    add("--heads", type=int, help="in place of each workload's own")
    add("--scale", type=float, default=1.0, help="multiplies the size of every generated graph")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: PyTorch's")
    add("--seconds", type=float, help="per case (default: 3; quick: 1); at least 3 runs each")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="the torch.compile baselines (default: on, but off for quick)",
    )
    add("--ours-only", action="store_true", help="skip all baselines, and so the agreement check")
    add("--out", type=Path, default="bench-results", metavar="FOLDER", help="default: %(default)s")
    return parser


def _device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu or cuda") from None


def _parse(argv: Sequence[str], program: str, default: str) -> argparse.Namespace:
    suites = [*SUITES, *[GPU_STATIC] * IN_CHECKOUT]
    parser = _parser(program, default, suites)
    args = parser.parse_args(argv)

    named = args.suites or ["quick" if args.graph else default]
    if unknown := set(named) - {"quick", "all", *suites}:
        parser.error(f"unknown suite {', '.join(sorted(unknown))}; choose from {', '.join(suites)}")
    if args.graph and (unfit := {"all", "scaling", GPU_STATIC} & set(named)):
        parser.error(f"the suite {unfit.pop()} needs generated graphs, so it takes no --graph")
    # The estimates need Triton, and a GPU's own times make them needless.
    estimates = args.device.type == "cpu" and installed("triton")
    groups = {"quick": ["common"] if args.graph else QUICK, "all": suites if estimates else SUITES}
    args.suites = list(dict.fromkeys(name for key in named for name in groups.get(key, [key])))
    args.quick = named == ["quick"]
    args.compile = not args.quick if args.compile is None else args.compile
    args.seconds = (1.0 if args.quick else 3.0) if args.seconds is None else args.seconds

    for name in ("width", "heads", "scale", "threads"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, got {value}")
    if args.data is not None and not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    if "syntax-trees" in (args.workloads or ()) and not IN_CHECKOUT:
        parser.error("syntax-trees is built by the examples, which only a checkout has")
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


def _own_graph(args: argparse.Namespace) -> Edges:
    try:
        edges = read_graph(args.graph)
    except BadGraph as error:
        sys.exit(f"--graph {args.graph} {error}")
    # On a CPU, a process that outgrows the memory is killed without a word.
    lines = edges.index.shape[1] + edges.num_nodes + edges.num_relations
    tensor = 4 * lines * (args.width or OWN_SIZES[0])
    needed = tensor * (OUR_TENSORS if args.ours_only else PLAIN_TENSORS)
    if args.device.type == "cpu" and needed > (free := psutil.virtual_memory().available):
        sys.exit(
            f"--graph {args.graph}: {edges.num_nodes} nodes and {edges.index.shape[1]} edges need "
            f"about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free; lower --width"
            + ("" if args.ours_only else ", or pass --ours-only")
        )
    return edges


def _steps(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each suite with each of its workloads."""
    for name in filter(SUITES.__contains__, args.suites):
        own = QUICK[name] if args.quick else SUITES[name].workloads
        for workload in [OWN] if args.graph else args.workloads or own:
            if workload != "syntax-trees" or IN_CHECKOUT:
                yield name, workload


def _selected_cases(args: argparse.Namespace, load: Loader) -> Iterator[tuple[str, Case]]:
    steps = list(_steps(args))
    for number, (name, workload) in enumerate(steps, 1):
        for case in SUITES[name].cases(load, workload):
            if args.cases and case.name not in args.cases:
                continue
            if not args.compile:
                case.contenders = [c for c in case.contenders if not c.compiled]
            if args.ours_only:
                case.contenders = [c for c in case.contenders if c.family == OURS]
                case.truth = None
            print(f"[{number}/{len(steps)}] {name}: {case.name} on {workload}", file=sys.stderr)
            yield name, case


def _add_estimates(args: argparse.Namespace, report: Report) -> None:
    from . import gpu_static

    report.estimates = gpu_static.report(
        workloads=args.workloads or ["molecules"],
        cases=args.cases or [],
        rounds=1 + int(100 * args.seconds),
        data=args.data and str(args.data.resolve()),
        **{name: getattr(args, name) for name in ("scale", "width", "heads")},
    )
    print(report.estimates_markdown())


def run(argv: Sequence[str], program: str, default: str) -> int:
    args = _parse(argv, program, default)
    own = _own_graph(args) if args.graph else None
    load = Loader(args.device, args.data, args.scale, args.width, args.heads, own)
    for _, workload in _steps(args):
        width, heads = load.sizes(workload)
        if width % heads:
            sys.exit(f"--heads {heads} does not divide --width {width}")
    torch.set_num_threads(args.threads)
    report = Report(f"{program} {shlex.join(argv)}".strip(), environment(args.device))
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        print(pairs(report.environment), end="\n\n", flush=True)
        for suite, case in _selected_cases(args, load):
            report.results.append(Result.of(suite, case, measure(case, args.device, args.seconds)))
            print(report.results[-1].markdown(), flush=True)
            report.write(args.out)  # after each case, so that a run cut short keeps what it has
    except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
        sys.exit(f"{error.filename}: {error.strerror}; see --data and --out")
    report.plot(args.out / "speedups.png")

    if GPU_STATIC in args.suites:
        _add_estimates(args, report)
        report.write(args.out)
    found = {result.case for result in report.results}
    found |= {row["case"] for rows in report.estimates.values() for row in rows}
    if unknown := set(args.cases or ()) - found:
        sys.exit(f"no case named {', '.join(sorted(unknown))} in {', '.join(args.suites)}")
    print(report.summary())
    if not (args.compile or args.ours_only):
        print(
            "The baselines ran eagerly. --compile adds their compiled forms, which can be faster."
        )
    print(f"Results are in {args.out}")
    return int(report.failed)

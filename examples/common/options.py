"""The command-line options that every example takes."""

import argparse
import io
import sys
from pathlib import Path

import torch

from common.run_folders import CHECKPOINT, CURVE, MODEL, RESULTS


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def typed_text(text: str) -> str:
    """In an ASCII locale, Python leaves the other bytes of an argument undecoded."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def make_parser(doc: str | None) -> argparse.ArgumentParser:
    """A parser with the training options. An example sets its own values with `set_defaults`."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument_group("training").add_argument
    add("--seed", type=int, default=0, help="for weights, batch order and generated data")
    add("--device", default="cpu", help="cpu, cuda, cuda:1, ...")
    add("--epochs", type=positive_int, default=100, help="passes over the training data")
    add("--batch-size", type=positive_int, default=20, help="graphs per step")
    add("--lr", type=positive_float, default=1e-3, help="the highest learning rate")
    add(
        "--schedule",
        choices=["constant", "cosine", "plateau"],
        default="cosine",
        help="cosine warms up, then falls to 0; plateau halves after 20 flat epochs, to 1e-5",
    )
    add("--weight-decay", type=float, default=0.0, help="decoupled, as in AdamW")
    add(
        "--muon",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="train the linear layers' matrices with Muon, and the rest with AdamW",
    )
    add("--clip", type=float, default=3.0, help="largest gradient norm; inf for no clipping")
    add("--output", type=Path, default=Path("runs"), help="each run gets a folder in here")
    add("--results", type=Path, help="also write the results, as JSON, to this file")
    add("--resume", action="store_true", help="go on from the run's last finished epoch")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parses the options and seeds PyTorch, so call it before building a model."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a user's letters
    args = parser.parse_args(argv)
    if args.results:
        path = args.results.resolve()
        of_a_run = path.name == RESULTS and path.with_name(CURVE).exists()
        if path.exists() and (of_a_run or path.name in (CHECKPOINT, MODEL)):
            parser.error(f"--results {args.results} would replace a file of a run")
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {args.device} cannot be used: {error}")
    torch.manual_seed(args.seed)
    return args

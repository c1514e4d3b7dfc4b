"""The command line: `python -m resrgat_fast check` and `python -m resrgat_fast bench`."""

import argparse
import sys

from .bench.__main__ import main as bench
from .check import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m resrgat_fast")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="test each usable backend against the reference")
    commands.add_parser("bench", help="time the layers beside their baselines, in about a minute")
    if sys.argv[1:2] == ["bench"]:  # it has a parser of its own
        return bench(sys.argv[2:], f"{parser.prog} bench", "quick")
    parser.parse_args()
    return 0 if check() else 1


if __name__ == "__main__":
    sys.exit(main())

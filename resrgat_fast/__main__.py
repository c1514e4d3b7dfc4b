"""The command line: `python -m resrgat_fast check`."""

import argparse
import sys

from .check import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m resrgat_fast")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="test each usable backend against the reference")
    parser.parse_args()
    return 0 if check() else 1


if __name__ == "__main__":
    sys.exit(main())

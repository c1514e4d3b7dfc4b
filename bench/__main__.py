"""The way in, which names a missing package before anything imports it."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec


def main(argv: Sequence[str], program: str = "python -m bench", default: str = "all") -> int:
    if missing := [name for name in ("matplotlib", "scipy") if find_spec(name) is None]:
        sys.exit(f"The benchmarks need {' and '.join(missing)}: pip install 'resrgat-fast[bench]'")
    from .run import run

    return run(argv, program, default)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""What the tests of the examples share. Importing it makes the examples importable."""

import json
import math
import socket
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

from common import training  # noqa: E402

SMALL = "--width 8 --heads 2 --layers 2"
RECALL = f"{SMALL} --length 3 --per-class 1"


@pytest.fixture(autouse=True)
def offline_in_scratch_folder(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("an example tried to use the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)


def run(example, options):
    results = example.main(["--epochs", "1", "--results", "out/results.json", *options.split()])
    assert json.loads(Path("out/results.json").read_text()) == results
    assert math.isfinite(results["test"])
    return results


def interrupt(example, options):
    """Presses Ctrl-C after one epoch."""
    save = training._Run.save

    def save_and_interrupt(self, path):
        save(self, path)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="Interrupted"):
        patch.setattr(training._Run, "save", save_and_interrupt)
        run(example, options)


def write_table(rows, header="smiles,y", name="table.csv"):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")

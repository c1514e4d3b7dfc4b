"""Gives each run a folder of its own, and finds the run that `--resume` means."""

import io
import json
import pickle
import re
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

FORMAT = 2  # of a checkpoint; format 1 has no "format" and no "data"
CHECKPOINT, CURVE, MODEL, RESULTS = "checkpoint.pt", "curve.png", "model.pt", "results.json"
LEFT_OUT = "unreadable.csv"  # --check writes it too, so alone it is no run
MAY_CHANGE_ON_RESUME = {"device", "epochs", "output", "results", "resume", "skip_odd_targets"}
# What a checkpoint that does not list these options was trained with.
IMPLIED_SETTINGS = {
    "pool": "mean",
    "shuffle_patches": False,
    "muon": False,
    "reach_boost": 1.0,
    "huber_weight": 0.0,
    "positive": None,
}


class CannotResume(SystemExit):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(
            f"Cannot resume {folder}: {reason}. Without --resume, a new run starts in a new folder."
        )


class Checkpoint(NamedTuple):
    folder: Path
    state: dict[str, Any]

    @property
    def begun_in_format(self) -> int:
        return self.state.get("begun_in_format", 1)

    def results(self) -> dict[str, Any] | None:
        """Of this run, if it has finished. In format 1, another run's can lie beside it."""
        path = self.folder / RESULTS
        if not path.exists():
            return None
        try:
            results = json.loads(path.read_bytes())
        except ValueError as error:
            raise CannotResume(self.folder, f"{RESULTS} is damaged ({error})") from None
        return results if results.get("history") == self.state["history"] else None


def settings_of(args: Namespace) -> dict[str, Any]:
    return json.loads(json.dumps(vars(args), default=str))


def holds_a_model(folder: Path) -> bool:
    """Nothing may be written to such a folder."""
    return (folder / MODEL).exists() or (folder / RESULTS).exists()


def _folder(name: str, args: Namespace, number: int) -> Path:
    return Path(args.output, f"{name}-seed{args.seed}" + (f"-run{number}" if number > 1 else ""))


def _taken_numbers(name: str, args: Namespace) -> list[int]:
    pattern = re.compile(re.escape(_folder(name, args, 1).name) + r"(?:-run([1-9]\d*))?")
    return sorted(
        int(match[1] or 1)
        for path in args.output.glob("*")
        if (match := pattern.fullmatch(path.name))
        and (path.is_file() or any(file.name != LEFT_OUT for file in path.iterdir()))
    )


def next_folder(name: str, args: Namespace) -> Path:
    return _folder(name, args, max(_taken_numbers(name, args), default=0) + 1)


def claim_folder(name: str, args: Namespace, state: dict[str, Any]) -> Path:
    """Puts a first checkpoint in the next folder. Of runs that start together, one gets it."""
    content = io.BytesIO()
    torch.save(state, content)
    while True:
        folder = next_folder(name, args)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(folder / CHECKPOINT, "xb") as file:
                file.write(content.getbuffer())
        except FileExistsError:
            continue
        return folder


def _read_checkpoint(folder: Path) -> Checkpoint:
    try:
        state = torch.load(folder / CHECKPOINT, map_location="cpu")
    except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError) as error:
        raise CannotResume(folder, f"{CHECKPOINT} is damaged ({error!r})") from None
    if state.get("format", 1) > FORMAT:
        raise CannotResume(folder, f"its format {state['format']} needs a newer version")
    return Checkpoint(folder, state)


def find_checkpoint(name: str, args: Namespace) -> Checkpoint | None:
    """With --resume, that of the newest run with the same settings."""
    if not args.resume:
        return None
    settings, refusals = settings_of(args), []
    for number in reversed(_taken_numbers(name, args)):
        folder = _folder(name, args, number)
        if not (folder / CHECKPOINT).exists():
            continue
        checkpoint = _read_checkpoint(folder)
        changed = [
            f"--{key.replace('_', '-')} was {value}"
            for key, value in (IMPLIED_SETTINGS | checkpoint.state["settings"]).items()
            if key not in MAY_CHANGE_ON_RESUME and settings.get(key, value) != value
        ]
        if not changed:
            return checkpoint
        if checkpoint.state["history"]:
            refusals.append(CannotResume(folder, ", ".join(changed)))
    if refusals:
        raise refusals[0]
    return None

"""The training loop of all the examples."""

import copy
import json
import math
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torch_geometric.data import Batch, Data
from tqdm import tqdm

import resrgat_fast as rf
from common import format_1
from common.fingerprint import fingerprint
from common.objectives import Objective
from common.optimizer import Optimizer
from common.options import typed_text
from common.run_folders import (
    CHECKPOINT,
    CURVE,
    FORMAT,
    MODEL,
    RESULTS,
    CannotResume,
    Checkpoint,
    claim_folder,
    find_checkpoint,
    holds_a_model,
    settings_of,
)

Results = dict[str, Any]
Graphs = Sequence[Data]


class Splits(NamedTuple):
    train: Graphs
    valid: Graphs
    test: Graphs

    @classmethod
    def cut(cls, graphs: Graphs, held_out: float) -> "Splits":
        """The last two `held_out` fractions become the validation and the test set."""
        size = int(len(graphs) * held_out)
        if size == 0:
            raise SystemExit(f"{len(graphs)} graphs are too few to hold any out")
        return cls(graphs[: -2 * size], graphs[-2 * size : -size], graphs[-size:])


class Loaders(NamedTuple):
    train: Any  # a DataLoader or a list of batches
    valid: Iterable[Batch]
    test: Iterable[Batch]


def make_loaders(splits: Splits, batch_size: int, collate: Any = None) -> Loaders:
    """Each batch carries its prepared graph as `batch.graph`, which all layers then share."""
    collate = collate or rf.Collate()
    train, valid, test = (cast(Dataset[Data], split) for split in splits)
    sampler: DistributedSampler[Data] | None = None
    if dist.is_initialized():
        sampler = DistributedSampler(train, seed=torch.initial_seed())
    return Loaders(
        DataLoader(train, batch_size, shuffle=sampler is None, sampler=sampler, collate_fn=collate),
        list(DataLoader(valid, batch_size, collate_fn=collate)),
        list(DataLoader(test, batch_size, collate_fn=collate)),
    )


@torch.no_grad()
def evaluate(
    model: nn.Module, batches: Iterable[Batch], objective: Objective, device: str
) -> dict[str, float]:
    model.eval()
    on_device = (batch.to(device) for batch in batches)
    return objective.scores((model(batch), batch) for batch in on_device)


def fit(
    name: str,
    model: nn.Module,
    loaders: Loaders,
    objective: Objective,
    args: Namespace,
    on_start: Callable[[Path], None] = lambda folder: None,
    on_finish: Callable[[Path, Results], None] = lambda folder, results: None,
) -> Results:
    """Trains `model(batch)`, leaves it at its best validation epoch, and tests it there, once.

    An example adds files and results in `on_start` and `on_finish`. After them the run is
    finished, and its folder never changes.
    """
    run = _Run(model.to(args.device), loaders, objective, args)
    if args.results:  # a bad path should fail before the training, not after it
        args.results.parent.mkdir(parents=True, exist_ok=True)
    checkpoint = find_checkpoint(name, args)
    if checkpoint:
        run.load(checkpoint)
    elif args.resume:
        print(
            f"{args.output} has no checkpoint of this run, so training starts from the beginning."
        )
    results = checkpoint.results() if checkpoint and run.done() else None
    if dist.is_initialized():
        dist.barrier()  # all processes must have read before the first one writes

    if run.rank > 0:
        run.train(name, None)
        return run.finish()
    if checkpoint and results:
        print(f"{checkpoint.folder} has finished already.")
        model.load_state_dict(run.best["weights"])
        results["folder"] = str(checkpoint.folder)
    else:
        if checkpoint and not holds_a_model(checkpoint.folder):
            folder = checkpoint.folder
        else:
            folder = claim_folder(name, args, run.state())
        print(f"Files go to {folder}")
        on_start(folder)
        run.train(name, folder / CHECKPOINT)
        results = run.finish() | {"folder": str(folder)}
        _plot_curve(results, name, folder / CURVE)
        on_finish(folder, results)
        _write_whole(folder / MODEL, lambda path: torch.save(model.state_dict(), path))
        _write_whole(folder / RESULTS, lambda path: write_results(results, path))
    write_results(results, args.results)
    scores = ", ".join(f"{key} {value:#.4g}" for key, value in results["test_scores"].items())
    print(
        f"test {scores} (valid {results['valid']:#.4g} at epoch {results['best_epoch']}); "
        f"{results['parameters']:,} parameters; files in {results['folder']}"
    )
    return results


def write_results(results: Results, path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")


def _write_whole(path: Path, write: Callable[[Path], None]) -> None:
    """An interruption leaves `path` as it was."""
    partial = path.with_suffix(".partial")
    write(partial)
    partial.replace(path)


class _Run:
    """Everything that changes during training, and so goes into a checkpoint."""

    def __init__(
        self, model: nn.Module, loaders: Loaders, objective: Objective, args: Namespace
    ) -> None:
        self.model, self.loaders, self.objective, self.args = model, loaders, objective, args
        self.settings = settings_of(args)
        self.data = fingerprint(getattr(loaders.train, "dataset", loaders.train), *loaders[1:])
        self.begun_in_format = FORMAT
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.trained = DistributedDataParallel(model) if dist.is_initialized() else model
        self.optimizer = Optimizer(model, args)
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Any] = {"merit": -math.inf}

    def done(self) -> bool:
        return len(self.history) >= self.args.epochs or self.optimizer.converged()

    def train(self, name: str, checkpoint: Path | None) -> None:
        batches = len(self.loaders.train)
        total, initial = self.args.epochs * batches, len(self.history) * batches
        with tqdm(
            desc=name, total=total, initial=initial, unit="step", disable=self.rank > 0
        ) as bar:
            try:
                while not self.done():
                    self.epoch(bar)
                    if checkpoint:
                        self.save(checkpoint)
            except KeyboardInterrupt:
                raise SystemExit(
                    "Interrupted. Add --resume to the same command to go on."
                ) from None

    def validate(self) -> float:
        scores = evaluate(self.model, self.loaders.valid, self.objective, self.args.device)
        return next(iter(scores.values()))

    def epoch(self, bar: tqdm) -> None:
        start = time.perf_counter()
        loss = self.steps(bar)
        seconds = time.perf_counter() - start
        if not math.isfinite(loss):
            raise SystemExit(f"The loss is {loss} in epoch {len(self.history) + 1}. Lower --lr.")

        valid = self.validate()
        merit = valid if self.objective.higher_is_better else -valid
        self.history.append({"loss": loss, "valid": valid, "seconds": seconds})
        if merit >= self.best["merit"]:
            weights = copy.deepcopy(self.model.state_dict())
            self.best = {"merit": merit, "epoch": len(self.history), "weights": weights}
        self.optimizer.end_epoch(merit)
        bar.set_postfix(epoch=len(self.history), loss=loss, valid=valid)

    def steps(self, bar: tqdm) -> float:
        args, batches, epoch = self.args, self.loaders.train, len(self.history)
        # Each epoch has its own seed, so a resumed run repeats an unbroken one exactly.
        torch.manual_seed(random.Random(f"{args.seed} {epoch} {self.rank}").getrandbits(32))
        if dist.is_initialized():
            batches.sampler.set_epoch(epoch)
        self.trained.train()
        losses = []
        for step, batch in enumerate(batches):
            batch = batch.to(args.device)
            loss = self.objective.loss(self.trained(batch), batch)
            self.optimizer.step(loss, (epoch + (step + 0.5) / len(batches)) / args.epochs)
            losses.append(loss.detach())
            bar.update()
        return torch.stack(losses).mean().item()

    def finish(self) -> Results:
        self.model.load_state_dict(self.best["weights"])
        scores = evaluate(self.model, self.loaders.test, self.objective, self.args.device)
        metric = next(iter(scores))
        return {
            "metric": metric,
            "test": scores[metric],
            "valid": self.history[self.best["epoch"] - 1]["valid"],
            "test_scores": scores,
            "best_epoch": self.best["epoch"],
            "epochs": len(self.history),
            "train_seconds": sum(epoch["seconds"] for epoch in self.history),
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "backend": rf.backend_for(self.args.device),
            "settings": self.settings,
            "history": self.history,
        }

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, **self.optimizer.parts()}

    def state(self) -> dict[str, Any]:
        state = {key: part.state_dict() for key, part in self._parts().items()}
        state.update(format=FORMAT, begun_in_format=self.begun_in_format, data=self.data)
        return state | {"settings": self.settings, "history": self.history, "best": self.best}

    def save(self, path: Path) -> None:
        _write_whole(path, lambda partial: torch.save(self.state(), partial))

    def load(self, checkpoint: Checkpoint) -> None:
        folder, state = checkpoint
        if not (
            state["data"] == self.data if "data" in state else format_1.fits_the_data(self, state)
        ):
            raise CannotResume(folder, "the data changed")
        if "data" not in state:
            print(f"{folder} has no digest of its data, so only some changes to it would show.")
        for key, part in self._parts().items():
            part.load_state_dict(state[key])
        self.history, self.best = state["history"], state["best"]
        self.begun_in_format = checkpoint.begun_in_format


def _plot_curve(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle(typed_text(title), parse_math=False)
    labels = {"loss": "training loss", "valid": f"validation {results['metric']}"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        values = [epoch[key] for epoch in results["history"]]
        axes.plot(range(1, len(values) + 1), values, marker=".")
        axes.axvline(results["best_epoch"], color="grey", linestyle=":")
        axes.set(xlabel="epoch", ylabel=label)
    figure.savefig(path)

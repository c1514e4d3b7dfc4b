"""The training loop of all the examples."""

import copy
import json
import math
import random
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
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
from common.objectives import Objective
from common.optimizer import Optimizer

Results = dict[str, Any]
Graphs = Sequence[Data]
MAY_CHANGE_ON_RESUME = {"device", "epochs", "output", "results", "resume"}
# What a checkpoint that does not list these options was trained with.
IMPLIED_SETTINGS = {"muon": False, "reach_boost": 1.0, "huber_weight": 0.0}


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


def run_folder(name: str, args: Namespace) -> Path:
    return Path(args.output, f"{name}-seed{args.seed}")


def fit(
    name: str, model: nn.Module, loaders: Loaders, objective: Objective, args: Namespace
) -> Results:
    """Trains `model(batch)`, leaves it at its best validation epoch, and tests it there, once."""
    run = _Run(model.to(args.device), loaders, objective, args)
    folder = run_folder(name, args)
    folder.mkdir(parents=True, exist_ok=True)
    if args.results:  # a bad path should fail before the training, not after it
        args.results.parent.mkdir(parents=True, exist_ok=True)
    if args.resume:
        run.load(folder / "checkpoint.pt")

    steps = len(loaders.train)
    with tqdm(
        desc=name,
        total=args.epochs * steps,
        initial=len(run.history) * steps,
        unit="step",
        disable=run.rank > 0,
    ) as bar:
        try:
            while len(run.history) < args.epochs and not run.optimizer.converged():
                run.epoch(bar)
                if run.rank == 0:
                    run.save(folder / "checkpoint.pt")
        except KeyboardInterrupt:
            raise SystemExit("Interrupted. Add --resume to the same command to go on.") from None

    results = run.finish()
    if run.rank == 0:
        torch.save(model.state_dict(), folder / "model.pt")
        _plot_curve(results, name, folder / "curve.png")
        write_results(results, folder / "results.json", args.results)
        scores = ", ".join(f"{key} {value:.4f}" for key, value in results["test_scores"].items())
        print(
            f"test {scores} (valid {results['valid']:.4f} at epoch {results['best_epoch']}); "
            f"{results['parameters']:,} parameters; files in {folder}"
        )
    return results


def write_results(results: Results, *paths: Path | None) -> None:
    for path in filter(None, paths):
        path.write_text(json.dumps(results, indent=1) + "\n")


class _Run:
    """Everything that changes during training, and so goes into a checkpoint."""

    def __init__(
        self, model: nn.Module, loaders: Loaders, objective: Objective, args: Namespace
    ) -> None:
        self.model, self.loaders, self.objective, self.args = model, loaders, objective, args
        self.settings = json.loads(json.dumps(vars(args), default=str))
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.trained = DistributedDataParallel(model) if dist.is_initialized() else model
        self.optimizer = Optimizer(model, args)
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Any] = {"merit": -math.inf}

    def epoch(self, bar: tqdm) -> None:
        start = time.perf_counter()
        loss = self._train(bar)
        seconds = time.perf_counter() - start
        if not math.isfinite(loss):
            raise SystemExit(f"The loss is {loss} in epoch {len(self.history) + 1}. Lower --lr.")

        scores = evaluate(self.model, self.loaders.valid, self.objective, self.args.device)
        valid = next(iter(scores.values()))
        merit = valid if self.objective.higher_is_better else -valid
        self.history.append({"loss": loss, "valid": valid, "seconds": seconds})
        if merit >= self.best["merit"]:
            weights = copy.deepcopy(self.model.state_dict())
            self.best = {"merit": merit, "epoch": len(self.history), "weights": weights}
        self.optimizer.end_epoch(merit)
        bar.set_postfix(epoch=len(self.history), loss=loss, valid=valid)

    def _train(self, bar: tqdm) -> float:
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

    def save(self, path: Path) -> None:
        state = {key: part.state_dict() for key, part in self._parts().items()}
        state.update(settings=self.settings, history=self.history, best=self.best)
        partial = path.with_suffix(".partial")  # an interruption must not spoil the last one
        torch.save(state, partial)
        partial.replace(path)

    def load(self, path: Path) -> None:
        if not path.exists():
            print(f"{path} does not exist yet, so training starts from the beginning.")
            return
        state = torch.load(path, map_location="cpu")
        changed = [
            f"--{key.replace('_', '-')} was {value}"
            for key, value in (IMPLIED_SETTINGS | state["settings"]).items()
            if key not in MAY_CHANGE_ON_RESUME and self.settings.get(key, value) != value
        ]
        if changed:
            raise SystemExit(f"Cannot resume {path} with other settings: {', '.join(changed)}")
        for key, part in self._parts().items():
            part.load_state_dict(state[key])
        self.history, self.best = state["history"], state["best"]


def _plot_curve(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle(title)
    labels = {"loss": "training loss", "valid": f"validation {results['metric']}"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        values = [epoch[key] for epoch in results["history"]]
        axes.plot(range(1, len(values) + 1), values, marker=".")
        axes.axvline(results["best_epoch"], color="grey", linestyle=":")
        axes.set(xlabel="epoch", ylabel=label)
    figure.savefig(path)

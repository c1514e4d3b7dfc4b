"""Tells whether a checkpoint of format 1, which has no digest of its data, fits a run's data."""

import copy
import math
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from tqdm import tqdm

if TYPE_CHECKING:
    from common.training import _Run

MOST_REPLAYED_STEPS = 20  # over more, rounding alone could change the loss


def fits_the_data(run: "_Run", state: dict[str, Any]) -> bool:
    """`run` must be untrained, and is left with other weights."""
    if not dist.is_initialized() and not (_same_steps(run, state) and _same_start(run, state)):
        return False
    history, best = state["history"], state["best"]
    for weights, epoch in [(best["weights"], best["epoch"]), (state["model"], len(history))]:
        try:
            run.model.load_state_dict(weights)
        except RuntimeError:  # a vocabulary of another size
            return False
        if not math.isclose(run.validate(), history[epoch - 1]["valid"], rel_tol=1e-3):
            return False
    return True


def _same_steps(run: "_Run", state: dict[str, Any]) -> bool:
    batches = run.loaders.train
    steps = max(moments["step"] for moments in state["optimizer"]["state"].values())
    packed_anew = getattr(batches, "batch_size", 1) is None
    return packed_anew or steps == len(state["history"]) * len(batches)


def _same_start(run: "_Run", state: dict[str, Any]) -> bool:
    """On few graphs, other data can give the same score. There the first epoch is run again."""
    settings, history = state["settings"], state["history"]
    noisy = any(value for key, value in settings.items() if "dropout" in key or key == "muon")
    if noisy or len(run.loaders.train) > MOST_REPLAYED_STEPS:
        return True
    # The cosine schedule depends on --epochs, and the run may have been extended before.
    shorter = range(1, len(history) + 1) if settings["schedule"] == "cosine" else []
    for epochs in [settings["epochs"], *shorter]:
        args = copy.copy(run.args)
        args.epochs = epochs
        replay = type(run)(copy.deepcopy(run.model), run.loaders, run.objective, args)
        if math.isclose(replay.steps(tqdm(disable=True)), history[0]["loss"], rel_tol=1e-4):
            return True
    return False

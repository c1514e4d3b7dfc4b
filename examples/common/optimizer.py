"""The optimisers of a run, under one learning-rate schedule."""

import math
from argparse import Namespace
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import ReduceLROnPlateau

import resrgat_fast as rf

MIN_LR = 1e-5  # where the plateau schedule stops
WARM_UP = 0.05  # share of the steps, in the cosine schedule


class Optimizer:
    """AdamW for every weight, except those that `--muon` and `--reach-boost` take from it."""

    def __init__(self, model: nn.Module, args: Namespace) -> None:
        self.model, self.args = model, args
        self.others: dict[str, torch.optim.Optimizer] = {}
        if args.muon:
            linears = (m for m in model.modules() if isinstance(m, nn.Linear))
            self.others["muon"] = Muon(
                [linear.weight for linear in linears if linear.out_features > 1],
                args.lr,
                args.weight_decay,
                adjust_lr_fn="match_rms_adamw",  # so that one rate suits both
            )
        reaches = [m.reach for m in model.modules() if isinstance(m, rf.ADMPEConv)]
        if reaches and args.reach_boost != 1:
            self.others["reach"] = AdamW(reaches, args.lr * args.reach_boost, weight_decay=0)

        taken = {p for other in self.others.values() for p in other.param_groups[0]["params"]}
        rest = [parameter for parameter in model.parameters() if parameter not in taken]
        self.adamw = AdamW(rest, args.lr, weight_decay=args.weight_decay, fused=True)
        self.plateau = ReduceLROnPlateau(self.adamw, "max", 0.5, 20, threshold=0)

    def parts(self) -> dict[str, Any]:
        """Whatever has a state dict, by its name in a checkpoint."""
        return {"optimizer": self.adamw, "plateau": self.plateau, **self.others}

    def step(self, loss: torch.Tensor, progress: float) -> None:
        """One update. `progress` runs from 0 to 1 over the whole training."""
        args, group = self.args, self.adamw.param_groups[0]
        if args.schedule == "cosine":
            factor = min(progress / WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
            group["lr"] = args.lr * factor
        self.model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), args.clip, foreach=True)
        self.adamw.step()
        for other in self.others.values():
            other.param_groups[0]["lr"] = other.defaults["lr"] * group["lr"] / args.lr
            other.step()

    def end_epoch(self, merit: float) -> None:
        if self.args.schedule == "plateau":
            self.plateau.step(merit)

    def converged(self) -> bool:
        return self.args.schedule == "plateau" and self.adamw.param_groups[0]["lr"] < MIN_LR

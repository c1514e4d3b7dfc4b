"""Losses and scores. The first score of an objective is its headline."""

from collections.abc import Iterable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch

Outputs = Iterable[tuple[Tensor, Batch]]
UNLABELLED = -100  # what cross_entropy ignores
HUBER_DELTA = 3.0  # about what one seven-membered ring takes off a ZINC target


class Objective(Protocol):
    higher_is_better: bool

    def loss(self, output: Tensor, batch: Batch) -> Tensor: ...

    def scores(self, outputs: Outputs) -> dict[str, float]: ...


def _join(outputs: Outputs) -> tuple[Tensor, Tensor]:
    predictions, targets = zip(*((output, batch.y) for output, batch in outputs), strict=True)
    return torch.cat(predictions), torch.cat(targets)


class Classification:
    higher_is_better = True

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(output, batch.y, label_smoothing=self.label_smoothing)

    def scores(self, outputs: Outputs) -> dict[str, float]:
        logits, y = _join(outputs)
        return {"accuracy": (logits.argmax(-1) == y)[y != UNLABELLED].float().mean().item()}


class BinaryClassification:
    higher_is_better = True

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(output, batch.y)

    def scores(self, outputs: Outputs) -> dict[str, float]:
        from sklearn.metrics import roc_auc_score  # slow to import, and few examples need it

        logits, y = _join(outputs)
        return {"roc_auc": float(roc_auc_score(y.cpu(), logits.cpu()))}


class Regression:
    higher_is_better = False

    def __init__(self, huber_weight: float = 0.0, unit: float = 1.0) -> None:
        """The Huber term makes rare, large errors pull harder than they do under MAE alone.

        The loss is counted in `unit`, as gradients far from 1 meet Adam's epsilon or --clip.
        """
        self.huber_weight, self.unit = huber_weight, unit

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        output, y = output / self.unit, batch.y / self.unit
        huber = F.huber_loss(output, y, delta=HUBER_DELTA)
        return F.l1_loss(output, y) + self.huber_weight * huber

    def scores(self, outputs: Outputs) -> dict[str, float]:
        return {"mae": F.l1_loss(*_join(outputs)).item()}

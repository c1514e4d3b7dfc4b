"""The network of smiles.py, for training and for predicting."""

from argparse import Namespace
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.utils.smiles import e_map, x_map

from common.encoders import build_encoder
from common.molecule_model import MoleculeModel


class Rescaled(nn.Module):
    """Lets the network work near 0 and 1 whatever the unit of the targets."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, targets: Tensor) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = (
            nn.Buffer(targets.mean().float()),
            nn.Buffer(targets.std(correction=0).float()),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.mean + self.std * self.model(batch)


def build_model(args: Namespace) -> nn.Module:
    """It gives a logit. For regression, wrap it in `Rescaled`."""
    encoder = build_encoder(args, len(e_map["bond_type"]), repeats=1)
    return MoleculeModel([len(kinds) for kinds in x_map.values()], args.width, encoder)


@torch.no_grad()
def predictions(model: nn.Module, batches: Iterable[Batch], device: str) -> list[float]:
    """Targets, or the probabilities of class 1."""
    output = torch.cat([model(batch.to(device)) for batch in batches])
    return (output if isinstance(model, Rescaled) else output.sigmoid()).tolist()

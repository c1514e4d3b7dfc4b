"""Embeds the categorical features of atoms, bonds and syntax nodes."""

from itertools import accumulate

import torch
from torch import Tensor, nn


class FeatureEmbedding(nn.Module):
    """The sum of one learned row for each categorical column."""

    offsets: Tensor

    def __init__(self, sizes: list[int], width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(sum(sizes), width)
        nn.init.normal_(self.table.weight, std=len(sizes) ** -0.5)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(sizes[:-1])]))

    def forward(self, features: Tensor) -> Tensor:
        return self.table(features + self.offsets).sum(1)

"""A layer's `x`: one set of nodes, or a pair (sources, targets)."""

import torch
from torch import Tensor

Nodes = Tensor | tuple[Tensor, Tensor]


def are_same_nodes(source: Tensor, target: Tensor) -> bool:
    """Values decide: checkpointing, for one, makes two tensors of `(x, x)`."""
    if source is target:
        return True
    if source.shape != target.shape or source.dtype != target.dtype or source.is_meta:
        return False
    return torch.allclose(source.detach(), target.detach(), 0, 0, equal_nan=True)

"""Puts an existing model's PyG attention layers on our kernels."""

from typing import TypeVar

import torch_geometric.nn as pyg
from torch import nn

from .pyg_layers import GATConv, GATv2Conv, TransformerConv

Model = TypeVar("Model", bound=nn.Module)

_FUSED = {pyg.TransformerConv: TransformerConv, pyg.GATConv: GATConv, pyg.GATv2Conv: GATv2Conv}


def accelerate(model: Model) -> Model:
    """Makes each stock `TransformerConv`, `GATConv` and `GATv2Conv` in `model` one of ours.

    It works in place, and returns `model`. Modules, parameters and hooks stay the same objects,
    so optimisers and checkpoints keep working. Subclasses of the three are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) in _FUSED:
            module.__class__ = _FUSED[type(module)]
    return model

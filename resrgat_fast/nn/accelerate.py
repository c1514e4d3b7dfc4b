"""Puts an existing model's PyG layers on our kernels."""

from typing import TypeVar

from torch import nn

from .pyg_layers import DROP_INS

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes each stock PyG layer in `model` that has a drop-in one of ours.

    It works in place, and returns `model`. Modules, parameters and hooks stay the same objects,
    so optimisers and checkpoints keep working. Subclasses of PyG's layers are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) in DROP_INS:
            module.__class__ = DROP_INS[type(module)]
    return model

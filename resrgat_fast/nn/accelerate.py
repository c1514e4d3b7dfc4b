"""Puts an existing model's PyG layers on our kernels, and takes them off again."""

import warnings
from typing import TypeVar

from torch import nn
from torch_geometric.nn import MessagePassing

from ..core.private import become
from .pyg_layers import DROP_INS, DropIn

Model = TypeVar("Model", bound=nn.Module)

_PACKAGE = __name__.partition(".")[0]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def is_ours(module: nn.Module) -> bool:
    return any(kind.__module__.partition(".")[0] == _PACKAGE for kind in type(module).__mro__)


def swap(model: Model, to_ours: bool) -> Model:
    kinds: dict[type, type] = {**DROP_INS} if to_ours else {v: k for k, v in DROP_INS.items()}
    for module in model.modules():
        if type(module) in kinds:
            become(module, kinds[type(module)])
    return model


def why_left(layer: nn.Module) -> str:
    """Why `accelerate` leaves a message-passing layer as it is."""
    if is_ours(layer):
        return "is a layer of resrgat_fast already"
    parent = next((kind for kind in type(layer).__mro__ if kind in DROP_INS), None)
    return "has no drop-in" if parent is None else f"is a subclass of {parent.__name__}"


def accelerate(model: Model) -> Model:
    """Makes each stock PyG layer in `model` that has a drop-in one of ours.

    It works in place, and returns `model`. Modules, parameters and hooks stay the same objects,
    so optimisers and checkpoints keep working. Subclasses of PyG's layers are left alone. It warns
    if the model then holds no drop-in.
    """
    check_model(model)
    layers = [each for each in swap(model, True).modules() if isinstance(each, MessagePassing)]
    if not any(isinstance(layer, DropIn) for layer in layers):
        found = sorted({f"{type(layer).__name__} {why_left(layer)}" for layer in layers})
        warnings.warn(
            f"accelerate found nothing to swap in {type(model).__name__}: "
            f"{'; '.join(found) or 'it holds no message-passing layer'}. "
            f"It swaps {', '.join(sorted(kind.__name__ for kind in DROP_INS))}.",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Makes each drop-in in `model` PyG's own layer, in place, and returns `model`.

    It warns if modules remain that a pickle of the model would need this package for.
    """
    check_model(model)
    if left := {type(each).__name__ for each in swap(model, False).modules() if is_ours(each)}:
        warnings.warn(
            f"the model still needs resrgat_fast: PyG has no class for {', '.join(sorted(left))}",
            stacklevel=2,
        )
    return model

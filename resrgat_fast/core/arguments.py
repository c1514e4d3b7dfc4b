"""Checks of callers' arguments. None of them reads a tensor's values."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index

from .precision import autocasting

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _dense(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    return tensor


def check_shape(name: str, tensor: Tensor, shape: tuple[int | str, ...]) -> None:
    """A string in `shape` names a size that is free."""
    fits = tensor.ndim == len(shape)
    for size, expected in zip(tensor.shape, shape):  # noqa: B905 (the keyword is slow)
        fits = fits and (type(expected) is str or size == expected)
    if not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")


def check_indices(name: str, tensor: object, shape: tuple[int | str, ...] | None) -> Tensor:
    """Returns the indices as a plain tensor."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        unwrapped = tensor.as_tensor() if isinstance(tensor, (EdgeIndex, Index)) else tensor
        tensor = _dense(name, unwrapped)
    if name == "edge_type" and (tensor.ndim > 1 or tensor.is_floating_point()):
        raise ValueError(
            f"edge_type must be one integer per edge, got {tensor.dtype} of shape "
            f"{list(tensor.shape)}; pass edge features as edge_attr="
        )
    if tensor.dtype not in _INTEGERS:
        raise ValueError(f"{name} must hold integers, got {tensor.dtype}")
    if shape is not None:
        check_shape(name, tensor, shape)
    return tensor


def check_features(
    name: str, tensor: object, shape: tuple[int | str, ...] | None, like: Tensor | None = None
) -> None:
    """`like` gives the device and, outside autocast, the dtype."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        tensor = _dense(name, tensor)
    if (dtype := tensor.dtype) not in FLOATS:
        raise ValueError(f"{name} must be floating point, got {dtype}")
    if shape is not None:
        check_shape(name, tensor, shape)
    if like is None or (dtype is like.dtype and tensor.device == like.device):
        return
    check_device(name, tensor, like.device)
    if not autocasting(like.device) or torch.float64 in (dtype, like.dtype):
        raise ValueError(f"{name} has dtype {dtype}, but {like.dtype} is expected")


def check_probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if not (isinstance(value, Tensor) and torch.jit.is_tracing()):  # there, a size is a tensor
            value = operator.index(value)
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value


def check_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (hasattr(value, "__index__") and value >= 1):
            raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_range(name: str, what: str, lowest: int, highest: int, limit: int) -> None:
    """Takes the extremes of some ids, which the caller has read."""
    if lowest < 0 or highest >= limit:
        raise ValueError(
            f"{name} holds the {what} {lowest if lowest < 0 else highest}, "
            f"which is outside [0, {limit})"
        )

"""Hands tensors to a C++ kernel, which sees only addresses and sizes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..signatures import Gradients
from .extension import native
from .memory import empty


def launch(name: str, dtype: torch.dtype, inputs: Any = None, **fields: Any) -> None:
    """Runs a kernel on the fields of the named tuple `inputs`, and on `fields`.

    Inputs may have any strides; outputs are contiguous. Floating tensors all have `dtype`.
    """
    if inputs is not None:
        fields = dict(zip(inputs._fields, inputs, strict=True), **fields)
    alive = []
    for key, value in fields.items():
        if isinstance(value, Tensor):
            if not value.is_cpu or (value.dtype != dtype and value.is_floating_point()):
                raise ValueError(f"{key} is {value.dtype} on {value.device}, not {dtype} on cpu")
            if not value.is_contiguous() or value.is_neg():
                value = empty(value.shape, value.dtype).copy_(value)
            alive.append(value)
            shape = value.shape
            rows, cols = shape if len(shape) == 2 else (1, value.numel())
            fields[key] = (value.data_ptr(), rows, cols)
    getattr(native, name)(fields, dtype == torch.float64, torch.get_num_threads())


def launch_backward(
    name: str, inputs: Any, differentiable: Iterable[str], needs: set[str], **fields: Any
) -> Gradients:
    """The kernel fills `grad_<field>` for each field in `needs`, and gets None for the others."""
    dtype = inputs[0].dtype
    grads = {key: empty(getattr(inputs, key).shape, dtype) for key in needs}
    outputs = {f"grad_{key}": grads.get(key) for key in differentiable}
    launch(name, dtype, inputs, **(outputs | fields))
    return grads

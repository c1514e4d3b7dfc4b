"""Hands tensors to a C++ kernel, which sees only addresses and sizes."""

from collections.abc import Iterable
from typing import Any

import torch

from ..signatures import Gradients
from .extension import native
from .memory import empty_like


def launch(name: str, dtype: torch.dtype, inputs: Any = None, **fields: Any) -> None:
    """Runs a kernel on the fields of the named tuple `inputs`, and on `fields`.

    Inputs may have any strides; outputs are contiguous. Floating tensors all have `dtype`.
    """
    if inputs is not None:
        fields = dict(zip(inputs._fields, inputs, strict=True), **fields)
    kernel = getattr(native, name)
    while strided := kernel(fields, dtype is torch.float64, torch.get_num_threads()):
        for key in strided:
            fields[key] = empty_like(fields[key]).copy_(fields[key])


def launch_backward(
    name: str, inputs: Any, differentiable: Iterable[str], needs: set[str], **fields: Any
) -> Gradients:
    """The kernel fills `grad_<field>` for each field in `needs`, and gets None for the others."""
    grads = {key: empty_like(getattr(inputs, key)) for key in needs}
    outputs = {f"grad_{key}": grads.get(key) for key in differentiable}
    launch(name, inputs[0].dtype, inputs, **(outputs | fields))
    return grads

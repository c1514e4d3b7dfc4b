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
    _run(name, dtype, fields if inputs is None else inputs._asdict() | fields)


def _run(name: str, dtype: torch.dtype, fields: dict[str, Any]) -> None:
    kernel = getattr(native, name)
    while strided := kernel(fields, dtype is torch.float64, torch.get_num_threads()):
        for key in strided:
            fields[key] = empty_like(fields[key]).copy_(fields[key])


def launch_backward(
    name: str, inputs: Any, differentiable: Iterable[str], needs: set[str], **fields: Any
) -> Gradients:
    """The kernel fills `grad_<field>` for each field in `needs`, and gets None for the others."""
    arguments = inputs._asdict()
    grads = {key: empty_like(arguments[key]) for key in needs}
    for key in differentiable:
        arguments["grad_" + key] = grads.get(key)
    _run(name, inputs[0].dtype, arguments | fields)
    return grads

"""Hands tensors to a C++ kernel, which sees only addresses and sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from ..core.layout import Gradients
from .extension import native

_NO_GRADIENTS: Gradients = {}


def launch(
    kernel: str,
    inputs: Any = None,
    into: Gradients = _NO_GRADIENTS,
    names: Sequence[str] | None = None,
    /,
    **others: Any,
) -> None:
    """Runs a kernel on `others`, and on the fields of `inputs` or its attributes `names`."""
    names = getattr(inputs, "_fields", ()) if names is None else names
    getattr(native, kernel)(inputs, names, others, into, torch.get_num_threads())

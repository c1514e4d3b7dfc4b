"""Which implementation runs: Triton kernels, C++ kernels or the PyTorch reference."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

from .checks import is_exporting
from .cpu.extension import LOAD_ERROR

NAMES = ("reference", "cpu", "triton")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_choice = _Choice()
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if LOAD_ERROR is not None:
    warnings.warn(f"resrgat_fast runs the slower reference on the CPU: {LOAD_ERROR}", stacklevel=2)


def why_unavailable(name: str) -> str | None:
    """The reason that a backend cannot run here, or None if it can."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    if name == "cpu":
        return LOAD_ERROR
    if name == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if name == "triton" and not (_INTERPRETED or torch.cuda.is_available()):
        return "there is no GPU, and TRITON_INTERPRET=1 is not set"
    return None


def available_backends() -> list[str]:
    return [name for name in NAMES if why_unavailable(name) is None]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward, on one backend."""
    if (reason := why_unavailable(name)) is not None:
        raise RuntimeError(f"backend {name!r} is unavailable: {reason}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def needs_plain_pytorch() -> bool:
    """Whether export, tracing or a `torch.func` transform must see standard ops only."""
    return is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def backend_for(device: torch.device | str) -> str:
    """The backend that a call on `device` would use now."""
    kind = (torch.device(device) if isinstance(device, str) else device).type
    name = _choice.name
    if name == "reference" or kind == "meta" or needs_plain_pytorch():
        return "reference"
    if name is None:
        if kind == "cpu" and LOAD_ERROR is None:
            return "cpu"
        return "triton" if kind == "cuda" and _HAS_TRITON else "reference"
    if kind == ("cpu" if name == "cpu" else "cuda") or (name == "triton" and _INTERPRETED):
        return name
    raise ValueError(f"backend {name!r} cannot run tensors on device {device}")


@functools.cache
def kernels(name: str) -> ModuleType:
    """The launchers of a kernel backend. Triton is first imported here."""
    return importlib.import_module(".cpu.api" if name == "cpu" else ".kernels", __package__)

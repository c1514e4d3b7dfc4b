"""Which implementation runs: Triton kernels, C++ kernels or the PyTorch reference."""

import contextlib
import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from . import cpu
from .core.private import innermost_checkpoint, is_recorded, needs_standard_ops, wrap_recomputation
from .cpu.extension import LOAD_ERROR

if TYPE_CHECKING:
    from . import kernels

Launchers: TypeAlias = "type[cpu.Launchers] | type[kernels.Launchers]"

NAMES = ("reference", "cpu", "triton")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.checkpoint: Any = None  # the one that was running when `name` was chosen


_choice = _Choice()
_HAS_TRITON = importlib.util.find_spec("triton") is not None

if LOAD_ERROR is not None:
    warnings.warn(f"resrgat_fast runs the slower reference on the CPU: {LOAD_ERROR}", stacklevel=2)


@functools.cache
def launchers(name: str) -> Launchers:
    """Those of a kernel backend. Triton is first imported here."""
    if name == "cpu":
        return cpu.Launchers
    from . import kernels

    return kernels.Launchers


def _why_not_triton(device: torch.device | None) -> str | None:
    """Without a device, it asks of the one that Triton would use."""
    if not _HAS_TRITON:
        return "Triton is not installed"
    try:
        from .kernels.probe import probe

        return probe(device)
    except Exception as error:  # a missing compiler, header or driver can raise anything
        return f"Triton cannot run here ({type(error).__name__}: {error})"


_triton_refusals: dict[torch.device, str | None] = {}


@torch.compiler.assume_constant_result
def _triton_refusal(device: torch.device) -> str | None:
    """Asked once for each GPU, since the answer takes a compilation."""
    if device in _triton_refusals:
        return _triton_refusals[device]
    reason = _why_not_triton(device)
    if reason is None or device.type == "cuda":  # a driver for the CPU may yet be installed
        _triton_refusals[device] = reason
    if reason is not None and device.type == "cuda" and _HAS_TRITON:
        warnings.warn(f"resrgat_fast runs the slower reference on {device}: {reason}", stacklevel=2)
    return reason


def why_unavailable(name: str) -> str | None:
    """The reason that a backend cannot run here, or None if it can."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    if name == "triton":
        return None if None in _triton_refusals.values() else _why_not_triton(None)
    return LOAD_ERROR if name == "cpu" else None


def available_backends() -> list[str]:
    return [name for name in NAMES if why_unavailable(name) is None]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward, on one backend."""
    if (reason := why_unavailable(name)) is not None:
        raise RuntimeError(f"backend {name!r} is unavailable: {reason}")
    with _chosen(name):
        yield


@contextlib.contextmanager
def _chosen(name: str) -> Iterator[None]:
    previous = _choice.name, _choice.checkpoint
    _choice.name = name
    _choice.checkpoint = None if torch.compiler.is_dynamo_compiling() else innermost_checkpoint()
    try:
        yield
    finally:
        _choice.name, _choice.checkpoint = previous


def _under_checkpoint(name: str) -> str | None:
    """Both passes of a checkpoint must save the same tensors, wherever backward is called.

    A checkpoint inside the block takes `name` along. So a rerun that has chosen no backend
    belongs to a checkpoint outside all blocks.
    """
    running = innermost_checkpoint()
    if running is None or running is _choice.checkpoint:
        return name
    return name if wrap_recomputation(running, _chosen(name)) else None


def is_free_to_choose() -> bool:
    """Whether a call may choose its path by its sizes: no backend is chosen, and nothing traces."""
    if is_recorded(or_counted=True) or needs_standard_ops():
        return False
    return _choice.name is None or _under_checkpoint(_choice.name) is None


def backend_of(tensor: Tensor) -> str:
    """The backend that a call on `tensor` uses."""
    return _choose(tensor.device, tensor.is_cpu)


def backend_for(device: torch.device | str) -> str:
    """The backend that a call on `device` would use now."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return _choose(device, device.type == "cpu")


def _choose(device: torch.device, on_cpu: bool) -> str:
    name = _choice.name
    if name is not None and not torch.compiler.is_dynamo_compiling():
        name = _under_checkpoint(name)
    if name == "reference" or needs_standard_ops():
        return "reference"
    if on_cpu and name != "triton":
        return "cpu" if LOAD_ERROR is None else "reference"
    reason = "it has kernels for the CPU alone" if name == "cpu" else _triton_refusal(device)
    if reason is None:
        return "triton"
    if name is None or device.type == "meta":
        return "reference"
    raise ValueError(f"backend {name!r} cannot run tensors on device {device}: {reason}")

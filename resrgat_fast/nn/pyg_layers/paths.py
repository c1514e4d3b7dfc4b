"""Which path each call of a drop-in takes: the kernels, or PyG's own code and why."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import nn


class Removable(NamedTuple):
    """A reason to run PyG's code that the user can remove, and still get the same results."""

    cause: str
    remedy: str


Reason: TypeAlias = str | Removable | None  # None where the kernels run
Paths: TypeAlias = dict[nn.Module, list[Reason]]

FASTER = "PyG's own code is faster on this input"


class _Record(threading.local):
    paths: Paths | None = None


_record = _Record()
_warned: set[tuple[type, Removable]] = set()


@contextlib.contextmanager
def recording() -> Iterator[Paths]:
    """Gives the path of each of this thread's eager calls, by layer, in place of warnings."""
    previous, _record.paths = _record.paths, {}
    try:
        yield _record.paths
    finally:
        _record.paths = previous


def note(layer: nn.Module, reason: Reason) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if _record.paths is not None:
        _record.paths.setdefault(layer, []).append(reason)
    elif isinstance(reason, Removable) and (type(layer), reason) not in _warned:
        _warned.add((type(layer), reason))
        warnings.warn(
            f"{type(layer).__name__} runs PyG's own code, because {reason.cause}. "
            f"To run the kernels of resrgat_fast, {reason.remedy}.",
            stacklevel=6,  # the caller of the layer
        )

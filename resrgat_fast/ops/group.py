"""Checks a caller's `index` or `ptr`, and turns it into segments."""

from typing import Any

import torch
from torch import Tensor

from ..backends import backend_of, launchers
from ..core.layout import Groups
from ..reference import prepare as reference
from .op import READS_VALUES, is_symbolic

NO_LIMIT = 2**63 - 1


def _num_segments(index: Tensor, limit: int | None) -> Any:
    """Ids are renumbered where they far outnumber the lines: memory never follows an id's size."""
    return index.size(0) if limit is None else torch.sym_min(limit, 4 * index.size(0))


def _group(index: Tensor, limit: int | None, backend: str) -> Groups:
    by = reference if backend == "reference" else launchers(backend).prepare
    return by.group(index, NO_LIMIT if limit is None else limit, _num_segments(index, limit))


def _check_ptr(ptr: Tensor, lines: int) -> Groups:
    ptr = ptr.long()
    steps = ptr.diff(prepend=ptr[:1])
    first, last, shortest, longest = torch.stack([ptr[0], ptr[-1], *steps.aminmax()]).tolist()
    if shortest < 0:
        at = int(steps.argmin())
        raise ValueError(f"ptr must not fall, got {int(ptr[at - 1])} and then {int(ptr[at])}")
    if first != 0 or last != lines:
        raise ValueError(f"ptr must run from 0 to {lines}, the size of src, got {first} to {last}")
    return Groups(ptr.int(), None, longest)


@torch.library.custom_op("resrgat_fast::group", mutates_args=(), tags=READS_VALUES)
def _group_op(index: Tensor, limit: int | None, backend: str) -> tuple[Tensor, Tensor]:
    return _group(index, limit, backend)[:2]  # type: ignore[return-value]


@_group_op.register_fake
def _(index: Tensor, limit: int | None, backend: str) -> tuple[Tensor, Tensor]:
    ptr = index.new_empty(_num_segments(index, limit) + 1, dtype=torch.int32)
    return ptr, index.new_empty(index.shape, dtype=torch.int32)


@torch.library.custom_op("resrgat_fast::check_ptr", mutates_args=(), tags=READS_VALUES)
def _ptr_op(ptr: Tensor, lines: int) -> Tensor:
    return _check_ptr(ptr, lines).ptr


_ptr_op.register_fake(lambda ptr, lines: ptr.new_empty(ptr.shape, dtype=torch.int32))


def group(index: Tensor, limit: int | None) -> Groups:
    """A segment for each id that occurs, and perhaps empty ones."""
    if is_symbolic(index):
        return Groups(*_group_op(index, limit, backend_of(index)), index.size(0))  # type: ignore[call-arg]
    return _group(index, limit, backend_of(index))


def check_ptr(ptr: Tensor, lines: int) -> Groups:
    return Groups(_ptr_op(ptr, lines), None, lines) if is_symbolic(ptr) else _check_ptr(ptr, lines)

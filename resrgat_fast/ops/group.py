"""Checks a caller's `index` or `ptr`, and turns it into segments."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels
from ..checks import check_range
from ..reference.prepare import pointers
from .prepare import uses_cpp
from .primitive import READS_VALUES, is_symbolic

NO_LIMIT = 2**63 - 1


def _num_segments(index: Tensor, limit: int | None) -> Any:
    """Ids are renumbered where they outnumber the lines, so memory never follows an id's size."""
    return index.size(0) if limit is None else torch.sym_min(limit, index.size(0))


def _group(index: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    index, highest = index.long().contiguous(), -1
    if len(index):
        lowest, highest = torch.stack(index.aminmax()).tolist()
        check_range("index", "id", lowest, highest, NO_LIMIT if limit is None else limit)
    size = _num_segments(index, limit)
    if uses_cpp(index.device) and highest < 8 * len(index):
        return kernels("cpu").group(index, highest + 1, size)
    ids, members = index.sort(stable=True)
    rank = (ids.diff(prepend=ids[:1]) != 0).cumsum(0)
    return pointers(rank, size).int(), members.int()


def _check_ptr(ptr: Tensor, lines: int) -> Tensor:
    ptr = ptr.long()
    first, last, step = torch.stack([ptr[0], ptr[-1], ptr.diff(prepend=ptr[:1]).min()]).tolist()
    if step < 0:
        at = int(ptr.diff().argmin())
        raise ValueError(f"ptr must not fall, got {int(ptr[at])} and then {int(ptr[at + 1])}")
    if first != 0 or last != lines:
        raise ValueError(f"ptr must run from 0 to {lines}, the size of src, got {first} to {last}")
    return ptr.int()


_group_op = torch.library.custom_op(
    "resrgat_fast::group", _group, mutates_args=(), tags=READS_VALUES
)
_ptr_op = torch.library.custom_op(
    "resrgat_fast::check_ptr", _check_ptr, mutates_args=(), tags=READS_VALUES
)
_ptr_op.register_fake(lambda ptr, lines: ptr.new_empty(ptr.shape, dtype=torch.int32))


@_group_op.register_fake
def _(index: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    ptr = index.new_empty(_num_segments(index, limit) + 1, dtype=torch.int32)
    return ptr, index.new_empty(index.shape, dtype=torch.int32)


def group(index: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    """`ptr` and `members` of the ids that occur, in order, followed by empty segments."""
    return (_group_op if is_symbolic(index) else _group)(index, limit)


def check_ptr(ptr: Tensor, lines: int) -> Tensor:
    return (_ptr_op if is_symbolic(ptr) else _check_ptr)(ptr, lines)

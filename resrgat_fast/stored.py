"""The stored form of `Graph` and `HopIndex`. Kernels trust their contents, so loading verifies."""

import copy
import functools
import zlib
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from torch import Tensor

from .core.private import fills_tensors_later
from .ops.op import is_symbolic

FORMAT_VERSION = 3  # in 2 a HopIndex always has counts; 1 is as 2, with no checksum

_WORDS = 1024  # in a line of the checksum

State = dict[str, Any]


def _checksum(sizes: Any, tensors: Iterable[Tensor]) -> int:
    """A CRC of the sums of lines and of columns, which take a fraction of the time of a CRC."""
    crc = zlib.crc32(np.array(sizes, np.int64).tobytes())
    for tensor in tensors:
        crc = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        data = tensor.cpu().numpy().ravel().view(np.uint8)
        if whole := len(data) - len(data) % (8 * _WORDS):
            lines = data[:whole].view(np.uint64).reshape(-1, _WORDS)
            crc = zlib.crc32(lines.sum(0).tobytes() + lines.sum(1).tobytes(), crc)
        crc = zlib.crc32(data[whole:].data, crc)
    return crc


def _assemble(kind: type["Stored"], fields: State) -> "Stored":
    stored = kind.__new__(kind)
    stored.__dict__.update(fields)
    return stored


class Stored:
    """Pickles with a format version and a checksum. Copies and other processes need neither."""

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, lambda stored: (_assemble, stored._parts()))

    def _state(self) -> State:
        raise NotImplementedError

    def _restore(self, state: State) -> None:
        raise NotImplementedError

    def _contents(self) -> tuple[list[int], list[Tensor]]:
        """All that the checksum covers."""
        raise NotImplementedError

    def _is_as_rebuilt(self) -> bool:
        """Whether building it again from its edges gives the same."""
        raise NotImplementedError

    def _parts(self) -> tuple[type["Stored"], State]:
        return type(self), self.__dict__

    def __copy__(self) -> "Stored":
        return _assemble(*self._parts())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return _assemble(*copy.deepcopy(self._parts(), memo))

    def __getstate__(self) -> State:
        sizes, tensors = self._contents()
        checksum = None if is_symbolic(tensors[0]) else _checksum(sizes, tensors)
        return {"version": FORMAT_VERSION, "checksum": checksum, **self._state()}

    def __setstate__(self, state: State) -> None:
        name = type(self).__name__
        if state["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"this {name} has format version {state['version']}, and this release reads "
                f"versions up to {FORMAT_VERSION}: upgrade resrgat_fast"
            )
        if fills_tensors_later():
            self.__dict__["unread"] = state
            self.__class__ = _unread(type(self))  # type: ignore[arg-type]
            return
        damaged = ValueError(f"this stored {name} is damaged: build it again from its edges")
        try:
            self._restore(state)
            sizes, tensors = self._contents()
            if any(map(is_symbolic, tensors)):  # as with map_location="meta"
                return
            if state["version"] == 1:
                intact = all(t.is_contiguous() for t in tensors) and self._is_as_rebuilt()
            else:
                intact = state["checksum"] == _checksum(sizes, tensors)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise damaged from error
        if not intact:
            raise damaged


@functools.cache
def _unread(kind: type[Stored]) -> type[Stored]:
    """The class of an object whose tensors are still to be read. Its first use verifies it."""

    def verified(stored: Any, name: str) -> Any:
        if name.startswith("__") and name != "__reduce_ex__":
            return object.__getattribute__(stored, name)
        ready = kind.__new__(kind)
        ready.__setstate__(stored.__dict__["unread"])
        stored.__dict__, stored.__class__ = ready.__dict__, kind
        return getattr(stored, name)

    return type(kind.__name__, (kind,), {"__getattribute__": verified})

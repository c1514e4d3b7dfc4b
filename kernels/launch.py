"""Launches a kernel without Triton's own look at each argument.

A kernel takes one argument, `op`, a named tuple. Its *plan*, a cached function of widths and
options, makes a `Launch` that names the fields and fixes the constants. A call then passes only
tensors and sizes, and goes straight to the compiled kernel.

A width or stride is a constant, which is what lets loads be 16 bytes wide at widths such as 300.
A size is a 64-bit argument on which nothing is specialised, so no batch compiles anew.
"""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import Arrays, View, starts, unpack
from ..core.replay import looked_up, repeated
from ..core.tape import fixed

Planner = TypeVar("Planner", bound=Callable[..., Any])
Tensors = tuple[Tensor | None, ...]

INTERPRETED: bool = triton.knobs.runtime.interpret

_SIZES = ("num_edges", "num_rows", "num_self", "self_offset")
# `op.graph`: a pointer to each of the graph's arrays, and some of its view.
_Graph = collections.namedtuple("_Graph", [*Arrays._fields, *_SIZES])  # type: ignore[misc]
# Triton specialises on 1 and on multiples of 16, and takes an integer's type from its value.
_ANY_INT32, _ANY_INT64 = 3, 2**40 + 3


def plan(planner: Planner) -> Planner:
    cached = functools.lru_cache(maxsize=1024)(planner)
    return functools.wraps(cached)(lambda *args: cached(*fixed(args)))  # type: ignore[return-value]


class Columns(NamedTuple):
    """In a plan: `width` columns from `first` on, of lines that are `stride` apart."""

    width: int
    stride: int
    first: int = 0


class Matrix(NamedTuple):
    """In a kernel: the same, with its tensor. A vector is one line."""

    data: Any
    width: tl.constexpr
    stride: tl.constexpr
    first: tl.constexpr


class _StandIn:
    """All that the compiler may know of a tensor. For AMD it would also note a small size."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype, self.data_ptr = dtype, lambda: 0 if aligned else 1


class _Compiled(NamedTuple):
    kernel: Any
    device: int
    constants: tuple[Any, ...]


@functools.lru_cache(maxsize=64)
def _graph_at(address: int, view: tuple[int, ...]) -> tuple[int, ...]:
    view = View(*view)
    arrays = [address + 4 * start for start in starts(view)[:-1]]
    return *arrays, *[getattr(view, name) for name in _SIZES]


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_constant, value))
    if isinstance(value, torch.dtype):
        value = getattr(tl, str(value).removeprefix("torch."))
    return None if value is None else tl.constexpr(value)


class Launch:
    """One kernel with one set of constants.

    Args:
        matrices: each floating tensor's name, and its width or `Columns`.
        ids, sizes: the names of the integer tensors, and of the integers.
        constants: numbers, dtypes, None, or named tuples of them.
        options: Triton's, such as `num_warps`.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        matrices: Mapping[str, int | Columns],
        ids: Sequence[str] = (),
        sizes: Sequence[str] = (),
        constants: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.kernel, self.ids, self.sizes, self.options = kernel, ids, sizes, options
        self.matrices = {
            k: v if isinstance(v, Columns) else Columns(v, v) for k, v in matrices.items()
        }
        self.constants = {name: _constant(value) for name, value in (constants or {}).items()}
        self.compiled: dict[tuple[Any, ...], _Compiled] = {}

    def __call__(
        self,
        programs: int,
        column_tiles: int,
        matrices: Tensors,
        ids: Tensors = (),
        sizes: tuple[int, ...] = (),
        graph: Tensor | None = None,
        view: View | None = None,
    ) -> None:
        """Takes the grid, then the fields in the plan's order. Any tensor may be None, not all."""
        if not programs or not column_tiles:
            return
        if INTERPRETED:
            repeated(self._interpret, (programs, column_tiles), matrices, ids, sizes, graph, view)
            return
        # A compiled kernel assumes its device, which tensors it has, their dtypes, and which
        # matrices start on 16 bytes. Triton's launcher skips the value of a constant.
        key: list[Any] = []
        op: list[Any] = []
        for tensor in matrices:
            key.append(None if tensor is None else (tensor.dtype, not tensor.data_ptr() & 15))
            if tensor is not None:
                op.append((tensor.data_ptr(), None, None, None))
                device = tensor.device
        for tensor in ids:
            key.append(None if tensor is None else tensor.dtype)
            if tensor is not None:
                op.append(tensor.data_ptr())
                device = tensor.device
        assumed = device, (*key,), graph is not None
        compiled = self.compiled.get(assumed)
        if compiled is None:
            compiled = self.compiled[assumed] = self._compile(*assumed)
        arrays = None if graph is None else looked_up(_graph_at, graph.data_ptr(), view)
        op += [arrays, *sizes, *compiled.constants]

        kernel, driver = compiled.kernel, triton.runtime.driver.active
        stream = looked_up(driver.get_current_stream, compiled.device)
        if looked_up(_is_usual, compiled.device):
            handles = stream, kernel.function, kernel.packed_metadata
            repeated(kernel.run, programs, column_tiles, 1, *handles, None, None, None, tuple(op))
        else:
            repeated(_launch_with_care, compiled, (programs, column_tiles, 1), tuple(op))

    def _op(self, tensors: Sequence[Any], graph: Any, sizes: Sequence[int]) -> Any:
        """The tensors that are present come first, and all constants last."""
        named = dict(zip((*self.matrices, *self.ids), tensors, strict=True))
        absent = {name: None for name, tensor in named.items() if tensor is None}
        present = {
            name: Matrix(tensor, *_constant(self.matrices[name]))
            if name in self.matrices
            else tensor
            for name, tensor in named.items()
            if tensor is not None
        }
        integers = dict(zip(self.sizes, sizes, strict=True))
        fields = {**present, "graph": graph, **integers, **absent, **self.constants}
        # Triton's cache compares tuples without their names. And version 3.6 forgets the constants
        # of inner tuples that come after the last outer one. A digest of the names mends both.
        fields["names"] = tl.constexpr(zlib.crc32(" ".join(fields).encode()))
        return _op_type(tuple(fields))(**fields)

    def _interpret(
        self, grid: Any, matrices: Tensors, ids: Tensors, sizes: Any, graph: Any, view: Any
    ) -> None:
        for (name, columns), tensor in zip(self.matrices.items(), matrices, strict=True):
            assert tensor is None or _fits(tensor, columns), f"{name} is not as its plan says"
        if graph is not None:
            view = View(*view)
            graph = _Graph._make([*unpack(graph, view), *(getattr(view, n) for n in _SIZES)])
        self.kernel[grid](self._op(matrices + ids, graph, sizes))

    def _compile(self, device: torch.device, key: tuple[Any, ...], has_graph: bool) -> _Compiled:
        """From the key alone, so that the kernel can assume nothing else."""
        matrices, ids = key[: len(self.matrices)], key[len(self.matrices) :]
        tensors = [kind and _StandIn(*kind) for kind in matrices]
        tensors += [dtype and _StandIn(dtype, aligned=False) for dtype in ids]
        arrays = [_StandIn(torch.int32, aligned=False)] * len(Arrays._fields)
        graph = _Graph(*arrays, *[_ANY_INT32] * len(_SIZES)) if has_graph else None
        op = self._op(tensors, graph, [_ANY_INT64] * len(self.sizes))
        with on_device(device):
            kernel = self.kernel.warmup(op, grid=(1,), **self.options)
            kernel[1, 1, 1]  # loads it
            index = triton.runtime.driver.active.get_current_device()
        constants = op[op._fields.index("graph") + 1 + len(self.sizes) :]
        blanks = tuple((None,) * len(c) if isinstance(c, tuple) else None for c in constants)
        return _Compiled(kernel, index, blanks)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _is_usual(device: int) -> bool:
    """Whether it is the current device, and no profiler wants to hear of each launch."""
    hooks = getattr(triton.knobs.runtime.launch_enter_hook, "calls", True)
    return not hooks and triton.runtime.driver.active.get_current_device() == device


def _launch_with_care(compiled: Any, grid: tuple[int, int, int], op: tuple[Any, ...]) -> None:
    kernel, device, _ = compiled
    with torch.cuda.device(device) if torch.cuda.is_available() else contextlib.nullcontext():
        kernel[grid](op)


@functools.cache
def _op_type(fields: tuple[str, ...]) -> Any:
    assert not {"values", "type"} & set(fields), "a compiled tuple has these attributes itself"
    return collections.namedtuple("Op", fields)


def _fits(tensor: Tensor, columns: Columns) -> bool:
    if not tensor.numel():
        return True
    if tensor.ndim != 2:
        return tensor.is_contiguous() and tensor.numel() % columns.stride == 0
    (lines, width), (stride, step) = tensor.shape, tensor.stride()
    inside = columns.first + columns.width <= width
    return inside and (step == 1 or width == 1) and (stride == columns.stride or lines == 1)

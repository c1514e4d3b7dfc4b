"""Makes Triton's interpreter stricter, and closer to a GPU. Set TRITON_INTERPRET=1 first."""

import functools
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)

launches = []  # the name of each kernel that has run; a test may clear it
_extents = []  # the first and last byte of each tensor of the running launch
_patched = set()  # the modules whose view of triton.language is the interpreter's


def _tensors(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, (tuple, list)):
        for part in argument:
            yield from _tensors(part)


def _check_tuples(argument):
    """What only Triton 3.6's compiler would refuse: see `Launch._op`."""
    inner = [part for part in argument if isinstance(part, tuple)]
    if 0 < len(inner) < len(argument) and not isinstance(argument[-1], tl.constexpr | None):
        raise TypeError(f"{type(argument).__name__} must end with a constant")
    for part in inner:
        _check_tuples(part)


def _extent(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _check(kind, pointers, mask):
    """All of an access must lie within one tensor of the launch."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(first <= low and high <= last for first, last in _extents):
            raise IndexError(f"{kind} out of bounds in {launches[-1]}")


def _widen(handle):
    """bfloat16 is held as its bits."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _wrap(owner):
    def replace(wrapper):
        original = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, lambda *args, **kw: wrapper(original, *args, **kw))

    return replace


@functools.cache
def install():
    """Adds bounds checks and bfloat16 rounding. Calling it again does nothing."""

    @_wrap(GridExecutor)
    def __call__(original, self, *args, **kwargs):
        launches.append(self.fn.__name__)
        _patched.clear()
        _check_tuples((*args, *kwargs.values(), None))
        # Masked lanes overflow and divide by zero freely, as on a GPU.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            warnings.filterwarnings("ignore", "Conversion of an array with ndim > 0")
            return original(self, *args, **kwargs)

    @_wrap(GridExecutor)
    def _init_args_hst(original, self, args, kwargs):
        args, kwargs = original(self, args, kwargs)
        _extents[:] = [_extent(t) for t in _tensors([*args, *kwargs.values()]) if t.numel()]
        return args, kwargs

    @_wrap(InterpreterBuilder)
    def create_masked_load(original, self, pointers, mask, *rest):
        _check("load", pointers, mask)
        return original(self, pointers, mask, *rest)

    @_wrap(InterpreterBuilder)
    def create_masked_store(original, self, pointers, value, mask, *rest):
        _check("store", pointers, mask)
        return original(self, pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder)
    def cast_impl(original, self, src, dtype):
        src = _widen(src)
        if dtype.scalar != tl.bfloat16:
            return original(self, src, dtype)
        rounded = torch.from_numpy(src.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    @_wrap(InterpreterBuilder)
    def create_dot(original, self, a, b, *rest):
        return original(self, _widen(a), _widen(b), *rest)

    def call_inside_kernel(self, *args, **kwargs):
        # Triton patches the language again on every call, which takes most of its time.
        if self.fn.__module__ not in _patched:
            _patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call_inside_kernel
    # Overflow checks are computed for every integer op, though only asserted in debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )

"""Tensors and sizes that write down what is done with them, as lines of Python. See `replay.py`."""

import itertools
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LONGEST_SIZE = 24  # characters; a longer expression gets a name
_OPTIONS = (type(None), bool, float, str, torch.dtype, torch.device)


class Tape:
    """The lines of one program. The *early* ones follow from the arguments, and come first."""

    def __init__(self) -> None:
        self.early: list[str] = []
        self.late: list[str] = []
        self.constants: dict[str, Any] = {}
        self._known: dict[str, Any] = {}  # by the text that reads it, so that none is read twice
        self._names = (f"v{number}" for number in itertools.count())

    def text(self, value: Any) -> str:
        if isinstance(value, Tracked):
            return value.text
        if isinstance(value, (tuple, list)):
            return f"({''.join(f'{self.text(item)}, ' for item in value)})"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        assert not isinstance(value, Tensor), "make tensors from the arguments, or with `repeated`"
        for name, constant in self.constants.items():
            if type(constant) is type(value) and constant == value:
                return name
        stem = getattr(value, "__name__", type(value).__name__).strip("<>")
        self.constants[name := f"{stem}_{len(self.constants)}"] = value
        return name

    def write(self, line: str, early: bool) -> None:
        frame: Any = sys._getframe()
        while frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        place = "/".join(Path(frame.f_code.co_filename).parts[-2:])
        (self.early if early else self.late).append(f"{line}  # {place}:{frame.f_lineno}")

    def assume(self, condition: str, holds: bool) -> None:
        self._known[condition] = holds

    def guard(self, condition: str, holds: bool, early: bool) -> bool:
        if condition not in self._known:
            self.assume(condition, holds)
            self.write(f"if {'not ' * holds}({condition}): return None", early)
        return holds

    def track(self, text: str, value: Any, early: bool, unpack: bool = True) -> Any:
        """Names the value of `text`. An option, such as a flag or a dtype, must stay as it is."""
        if isinstance(value, tuple) and unpack:
            names = [next(self._names) for _ in value]
            self.write(f"[{', '.join(names)}] = {text}", early)
            return alike(
                value, [self.track(*pair, early) for pair in zip(names, value, strict=True)]
            )
        if isinstance(value, _OPTIONS):
            test = "==" if isinstance(value, (float, str, torch.device)) else "is"
            self.guard(f"{text} {test} {self.text(value)}", True, early)
            return value
        if not text.isidentifier():
            self.write(f"{(name := next(self._names))} = {text}", early)
            text = name
        return (TrackedTensor if isinstance(value, Tensor) else TrackedSize)(
            self, text, value, early
        )

    def read(self, text: str, value: Any, early: bool, unpack: bool = True) -> Any:
        if text not in self._known:
            self._known[text] = self.track(text, value, early, unpack)
        return self._known[text]

    def call(self, text: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs something that allocates or launches."""
        named = [f"{name}={self.text(value)}" for name, value in kwargs.items()]
        text = f"{text}({', '.join([*map(self.text, args), *named])})"
        result = function(*real(args), **{name: real(value) for name, value in kwargs.items()})
        if result is None or "out" in kwargs:
            self.write(text, early=False)
            return kwargs.get("out")
        return self.track(text, result, early=False)


class Tracked:
    __hash__ = None  # type: ignore[assignment]  # a cache must take `fixed` arguments

    def __init__(self, tape: Tape, text: str, value: Any, early: bool) -> None:
        self.tape, self.text, self.value, self.early = tape, text, value, early


def _arithmetic(symbol: str, function: Callable[..., Any], reverse: bool = False) -> Any:
    def method(self: "TrackedSize", other: Any) -> Any:
        tape, pair = self.tape, (other, self) if reverse else (self, other)
        (first, second), value = map(tape.text, pair), function(*real(pair))
        text, early = f"{first} {symbol} {second}", self.early and getattr(other, "early", True)
        if (first + second).isdigit() or (first == second and isinstance(value, bool)):
            return value
        if isinstance(value, bool):
            return tape.guard(text, value, early)
        if text in (f"{self.text} * 1", f"{self.text} + 0", f"0 + {self.text}"):
            return self
        if len(text) > _LONGEST_SIZE:
            return tape.read(text, value, early)
        return TrackedSize(tape, f"({text})", value, early)

    return method


class TrackedSize(Tracked):
    """It has no `__index__`: what would make a program serve one size alone is an error."""

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __and__ = _arithmetic("&", operator.and_)
    __eq__, __ne__ = _arithmetic("==", operator.eq), _arithmetic("!=", operator.ne)
    __lt__, __le__ = _arithmetic("<", operator.lt), _arithmetic("<=", operator.le)
    __gt__, __ge__ = _arithmetic(">", operator.gt), _arithmetic(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0


class TrackedTensor(Tracked):
    """A tensor's methods and `torch`'s functions take it; Python's operators do not."""

    sizes: Any = None  # its shape, where that is known without asking

    def __getattr__(self, name: str) -> Any:
        tape, found = self.tape, getattr(self.value, name)
        if name in ("dtype", "device"):
            return found
        if name == "shape" and self.sizes is not None:
            return self.sizes
        if name in ("data_ptr", "stride", "is_contiguous"):
            return lambda: tape.read(f"{self.text}.{name}()", found(), self.early)
        if callable(found):
            return lambda *args, **kwargs: tape.call(f"{self.text}.{name}", found, args, kwargs)
        if isinstance(found, Tensor):  # such as `.T`
            return tape.track(f"{self.text}.{name}", found, early=False)
        return tape.read(f"{self.text}.{name}", found, self.early)

    def __getitem__(self, at: Any) -> Any:
        return self.tape.track(f"{self.text}[{self.tape.text(at)}]", self.value[real(at)], False)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0][0] if isinstance(args[0], (tuple, list)) else args[0]
        result = first.tape.call(first.tape.text(function), function, args, kwargs or {})
        return result._as_new(first.shape) if function is torch.empty_like else result

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "TrackedTensor":
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        kwargs = {} if dtype in (None, self.dtype) else {"dtype": dtype}
        new = self.tape.call(f"{self.text}.new_empty", self.value.new_empty, shape, kwargs)
        return new._as_new(shape)

    def _as_new(self, shape: Any) -> "TrackedTensor":
        """Notes what need not be asked of a new tensor: its shape, and that it is aligned."""
        self.sizes = shape
        self.tape.assume(f"({self.data_ptr().text} & 15) != 0", False)
        return self

    def split_with_sizes(self, widths: Any, dim: int) -> tuple["TrackedTensor", ...]:
        widths = fixed(widths)
        firsts = itertools.accumulate(widths, initial=0)
        return tuple(map(_Part, itertools.repeat(self), itertools.repeat(dim), firsts, widths))

    def __del__(self) -> None:
        if (
            self.text.isidentifier() and not self.early
        ):  # memory is freed where the launcher frees it
            self.tape.late.append(f"del {self.text}")


class _Part(TrackedTensor):
    """A slice of a last dimension. A kernel needs only its address, so the view is seldom made."""

    def __init__(self, whole: TrackedTensor, dim: int, first: int, width: int) -> None:
        text = f"{whole.text}.narrow({dim}, {first}, {width})"
        super().__init__(whole.tape, text, whole.value.narrow(dim, first, width), whole.early)
        assert dim == len(whole.shape) - 1 and whole.value.is_contiguous()
        self.whole, self.first, self.sizes = whole, first, (*whole.shape[:-1], width)

    def stride(self) -> Any:
        return self.whole.stride()

    def data_ptr(self) -> Any:
        return self.whole.data_ptr() + self.first * self.dtype.itemsize

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> TrackedTensor:
        return self.whole.new_empty(*shape, dtype=dtype)

    def as_strided(self, shape: Any, strides: Any) -> TrackedTensor:
        return self.whole.as_strided(shape, strides, self.whole.storage_offset() + self.first)


def alike(model: Any, items: Any) -> tuple[Any, ...]:
    """A named tuple stays one."""
    return getattr(model, "_make", tuple)(items)


def real(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return alike(value, map(real, value))
    if isinstance(value, slice):
        return slice(*real((value.start, value.stop, value.step)))
    return value.value if isinstance(value, Tracked) else value


def fixed(value: Any) -> Any:
    """A size, or a tuple of them, as plain integers. The program then serves those alone."""
    if isinstance(value, tuple):
        return alike(value, map(fixed, value))
    if not isinstance(value, TrackedSize):
        return int(value) if isinstance(value, Tensor) else value  # a size under `torch.jit.trace`
    if not value.text.isdigit():
        value.tape.guard(f"{value.text} == {value.value}", True, value.early)
        value.text = str(value.value)
    return value.value

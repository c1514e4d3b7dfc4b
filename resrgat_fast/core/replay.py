"""Runs a launcher's Python once for each configuration, and after that only its effects.

Most of a launcher decides things: which kernels run, with which constants, on what scratch. For a
batch of molecules those decisions take longer than the GPU does. So the first call runs on the
stand-ins of `tape.py`, which write each allocation, product and launch as one line of Python, and
each comparison as a guard. A later call that passes the guards would have taken the same path, so
it runs those lines alone, with its own tensors and sizes.

`Replay.sources()` shows the lines, each with the place that it came from; so do tracebacks.
"""

import itertools
import linecache
import threading
from collections.abc import Callable, Hashable
from typing import Any

from .tape import Tape, TrackedTensor, fixed, real

Program = Callable[[tuple[Any, ...]], Any]  # it returns None if a guard fails

_MOST_PROGRAMS = 32  # for one hint
_numbers = itertools.count()


class _Recording(threading.local):
    tape: Tape | None = None


_recording = _Recording()


def repeated(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that a program must call too, such as one that launches a kernel."""
    if (tape := _recording.tape) is None:
        return function(*args, **kwargs)
    return tape.call(tape.text(function), function, args, kwargs)


def looked_up(function: Callable[..., Any], *args: Any) -> Any:
    """The same for a function that only reads, such as a setting. A program calls it once."""
    if (tape := _recording.tape) is None:
        return function(*args)
    text, early = (
        tape.text(function) + tape.text(args),
        all(getattr(a, "early", True) for a in args),
    )
    return tape.read(text, function(*real(args)), early, unpack=False)


class Replay:
    """`function(*args)`, whose arguments and result are tuples of tensors, sizes and options.

    The function may change no tensor but its own, and must reach any other state through
    `repeated` or `looked_up`.

    Args:
        check: run on the real arguments before each recording, so that errors can name them.
    """

    def __init__(
        self, function: Callable[..., Any], check: Callable[..., Any] | None = None
    ) -> None:
        self.function, self.check = function, check
        self.programs: dict[Hashable, tuple[Program, ...]] = {}

    def __call__(self, hint: Hashable, *args: Any) -> Any:
        """`hint`, such as a width, only shortens the search for a program."""
        programs = self.programs.get(hint, ())
        for program in programs:
            if (result := program(args)) is not None:
                return result
        if self.check is not None:
            self.check(*args)
        program, result = self._record(args)
        self.programs[hint] = program, *programs[: _MOST_PROGRAMS - 1]
        for dropped in programs[_MOST_PROGRAMS - 1 :]:
            linecache.cache.pop(dropped.__code__.co_filename, None)
        return result

    def sources(self) -> list[str]:
        programs = itertools.chain(*self.programs.values())
        return ["".join(linecache.getlines(program.__code__.co_filename)) for program in programs]

    def _record(self, args: tuple[Any, ...]) -> tuple[Program, Any]:
        tape = _recording.tape = Tape()
        try:
            tracked = tape.track("args", args, early=True)
            _guard_kinds(tracked)
            result = self.function(*tracked)
        finally:
            _recording.tape = None
        lines = [
            "def program(args):",
            "    try:",
            *(f"        {line}" for line in tape.early),
            "    except (AttributeError, TypeError, ValueError):  # None, or another length",
            "        return None",
            *(f"    {line}" for line in tape.late),
            f"    return {tape.text(result)}",
        ]
        name, source = f"<replay {next(_numbers)}>", "\n".join(lines) + "\n"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), tape.constants)
        return tape.constants["program"], real(result)


def _guard_kinds(value: Any) -> None:
    """A program serves one dtype, device and width of each argument. All others follow."""
    if isinstance(value, tuple):
        for item in value:
            _guard_kinds(item)
    elif isinstance(value, TrackedTensor):
        for name in ("dtype", "device"):
            value.tape.track(f"{value.text}.{name}", getattr(value, name), early=True)
        if value.dtype.is_floating_point and value.shape:
            value.sizes = *value.shape[:-1], fixed(value.shape[-1])

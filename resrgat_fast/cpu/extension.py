"""Loads the build of the C++ kernels that suits this processor."""

import ctypes
import importlib
import importlib.util
from typing import Any

import torch

from ..core.private import TORCH_LIBRARY

# Best first. Only x86-64 has the first two.
_BUILDS = {"AVX512": ("avx512", "avx2", "generic"), "AVX2": ("avx2", "generic")}


def usable_builds() -> list[str]:
    """The modules that were built and that this processor can run, best first."""
    builds = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("generic",))
    names = [f"{__package__}._{build}" for build in builds]
    return [name for name in names if importlib.util.find_spec(name)]


def load(name: str) -> Any:
    module = importlib.import_module(name)
    parallel_for = ctypes.CDLL(TORCH_LIBRARY).torch_parallel_for
    module.connect(ctypes.cast(parallel_for, ctypes.c_void_p).value, torch.Tensor)
    return module


native: Any = None
LOAD_ERROR: str | None = None
try:
    if not (_usable := usable_builds()):
        raise ImportError("it was not built; install a C++17 compiler and reinstall the package")
    native = load(_usable[0])
except (ImportError, OSError, AttributeError) as error:
    LOAD_ERROR = f"the C++ extension did not load ({error})"

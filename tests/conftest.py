"""Where there is no GPU, Triton's kernels are interpreted; with TRITON_INTERPRET=0, simulated."""

import collections
import contextlib
import dataclasses
import importlib.util
import os
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, and PyG imports Triton
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SIMULATED = not (HAS_GPU or INTERPRETED)

import resrgat_fast as rf  # noqa: E402
from resrgat_fast import backends  # noqa: E402
from resrgat_fast.core.tape import real  # noqa: E402
from resrgat_fast.ops.op import Op  # noqa: E402

if not HAS_GPU and importlib.util.find_spec("triton"):
    importlib.import_module("interpreter" if INTERPRETED else "ptxsim").install()


def pytest_configure(config):
    for marker in (
        "no_kernel: the test may end before any kernel is launched",
        "gpu(count=1): the test needs that many GPUs",
        "compiled: the test needs compiled kernels, on a GPU or in the simulator",
        "simulated: the test needs the simulator",
    ):
        config.addinivalue_line("markers", marker)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (count := mark.args[0] if mark.args else 1):
            pytest.skip(f"needs {count} GPU(s)")
    if item.get_closest_marker("compiled") and INTERPRETED:
        pytest.skip("needs a GPU, or TRITON_INTERPRET=0")
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs TRITON_INTERPRET=0, and no GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@dataclasses.dataclass
class Backend:
    name: str
    device: torch.device
    launched: collections.Counter  # each op's runs on the kernels, as "name" and "name_backward"

    @property
    def interpreted(self):
        """Whether kernels run on the host's processor, which suits tens of nodes."""
        return self.name == "triton" and not HAS_GPU


@contextlib.contextmanager
def poisoned_memory():
    """In deterministic mode `torch.empty` is filled with NaN, which shows unwritten outputs."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def count_runs(name, launched, monkeypatch):
    def counted(run, suffix):
        def method(op, backend, *args):
            # On a GPU that mode would also hide a launcher's use of atomics.
            with contextlib.nullcontext() if HAS_GPU else poisoned_memory():
                results = run(op, backend, *args)
            launched.update([op.signature.op + suffix] * (backend == name))
            return results

        return method

    monkeypatch.setattr(Op, "_run_forward", counted(Op._run_forward, ""))
    monkeypatch.setattr(Op, "_run_backward", counted(Op._run_backward, "_backward"))


@pytest.fixture(params=backends.NAMES)
def backend(request, monkeypatch):
    """Runs a test on each backend, and fails it if a kernel backend launched nothing.

    For fewer: `@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)`.
    """
    name, launched = request.param, collections.Counter()
    if reason := backends.why_unavailable(name):
        pytest.skip(reason)
    count_runs(name, launched, monkeypatch)
    device = torch.device("cuda", 0) if name == "triton" and HAS_GPU else torch.device("cpu")
    with rf.use_backend(name):
        yield Backend(name, device, launched)
    if name != "reference" and not request.node.get_closest_marker("no_kernel"):
        assert launched, f"no {name} kernel was launched"


@pytest.fixture
def splits(monkeypatch):
    """Lowers Triton's limits, so that small graphs have hubs and span programs.

    It lists the number of pieces in each split.
    """
    from resrgat_fast.kernels import segments, tiles

    seen, original = [], segments.scratch_for

    def forget_plans():
        for module in [m for key, m in sys.modules.items() if key.startswith("resrgat_fast.")]:
            for item in vars(module).values():
                if hasattr(cached := getattr(item, "__wrapped__", None), "cache_clear"):
                    cached.cache_clear()
                if isinstance(item, Op):
                    item.replayed_forward.programs.clear()
                    item.replayed_backward.programs.clear()

    def record(pieces, *args):
        seen.append(real(pieces))
        return original(pieces, *args)

    monkeypatch.setattr(segments, "PIECE", 1)
    monkeypatch.setattr(tiles, "MOST_LINES", 8)
    for key, module in list(sys.modules.items()):
        if key.startswith("resrgat_fast.kernels.") and hasattr(module, "scratch_for"):
            monkeypatch.setattr(module, "scratch_for", record)
    forget_plans()
    yield seen
    forget_plans()

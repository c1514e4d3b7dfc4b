import collections
import contextlib
import dataclasses
import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and PyG imports Triton

import resrgat_fast as rf  # noqa: E402
from resrgat_fast import backends  # noqa: E402
from resrgat_fast.ops import primitive  # noqa: E402

if not HAS_GPU and importlib.util.find_spec("triton"):
    import interpreter

    interpreter.install()


def pytest_configure(config):
    config.addinivalue_line("markers", "no_kernel: the test may end before any kernel is launched")
    config.addinivalue_line("markers", "gpu(count=1): the test needs that many GPUs")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (count := mark.args[0] if mark.args else 1):
            pytest.skip(f"needs {count} GPU(s)")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@dataclasses.dataclass
class Backend:
    name: str
    device: torch.device
    launched: collections.Counter  # calls of each launcher, by name

    @property
    def interpreted(self):
        """Whether kernels run in Triton's interpreter, which suits tens of nodes."""
        return self.name == "triton" and not HAS_GPU


@contextlib.contextmanager
def poisoned_memory():
    """In deterministic mode `torch.empty` is filled with NaN, which shows unwritten outputs."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class CountedLaunchers:
    def __init__(self, name, launched):
        self.module, self.launched = backends.kernels(name), launched

    def __getattr__(self, name):
        launcher = getattr(self.module, name)

        def launch(*args, **kwargs):
            self.launched[name] += 1
            # On a GPU that mode would also hide a launcher's use of atomics.
            with contextlib.nullcontext() if HAS_GPU else poisoned_memory():
                return launcher(*args, **kwargs)

        return launch


@pytest.fixture(params=backends.NAMES)
def backend(request, monkeypatch):
    """Runs a test on each backend, and fails it if a kernel backend launched nothing.

    For fewer: `@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)`.
    """
    name = request.param
    if reason := backends.why_unavailable(name):
        pytest.skip(reason)
    launched = collections.defaultdict(collections.Counter)
    monkeypatch.setattr(primitive, "kernels", lambda by: CountedLaunchers(by, launched[by]))
    device = torch.device("cuda", 0) if name == "triton" and HAS_GPU else torch.device("cpu")
    with rf.use_backend(name):
        yield Backend(name, device, launched[name])
    if name != "reference" and not request.node.get_closest_marker("no_kernel"):
        assert launched[name], f"no {name} kernel was launched"

"""Where Triton is installed but cannot run, the reference does."""

import types
import warnings

import pytest
import torch

import resrgat_fast as rf
from resrgat_fast import backends

triton = pytest.importorskip("triton")

from resrgat_fast.kernels import probe  # noqa: E402

GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """Gives Triton a driver with a compute capability, whose kernels load or raise."""

    def install(capability, error=None):
        def load(**_):
            if error:
                raise error
            return {(1, 1, 1): None}

        driver = types.SimpleNamespace(
            get_active_torch_device=lambda: GPU,
            get_current_target=lambda: types.SimpleNamespace(backend="cuda", arch=capability),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(probe, "_nothing", types.SimpleNamespace(warmup=load))

    monkeypatch.setattr(probe, "INTERPRETED", False)
    monkeypatch.setattr(probe, "on_device", lambda _: warnings.catch_warnings())
    monkeypatch.setattr(backends, "_triton_refusals", {})
    return install


@pytest.mark.parametrize(
    "capability, error, reason",
    [(61, None, "the GPU has 6.1"), (90, RuntimeError("Failed to find C compiler"), "C compiler")],
)
def test_one_warning_and_then_the_reference(gpu, capability, error, reason):
    gpu(capability, error)
    with pytest.warns(UserWarning, match=f"slower reference on cuda:0: .*{reason}") as caught:
        assert [rf.backend_for(GPU), rf.backend_for(GPU)] == ["reference"] * 2
    assert len(caught) == 1
    assert "triton" not in rf.available_backends()
    with pytest.raises(RuntimeError, match=reason), rf.use_backend("triton"):
        pass


def test_a_gpu_that_works_takes_no_cpu_tensors(gpu):
    gpu(80)
    assert rf.backend_for(GPU) == "triton"
    with rf.use_backend("triton"), pytest.raises(ValueError, match="driver serves cuda"):
        rf.backend_for("cpu")

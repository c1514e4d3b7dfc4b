"""Whether Triton can run here at all."""

import torch
import triton

from .launch import INTERPRETED, on_device

_OLDEST_NVIDIA = 80  # the compute capability from which Triton is supported


@triton.jit
def _nothing() -> None:
    pass


def probe(device: torch.device | None) -> str | None:
    """Why kernels cannot run on `device`, or None. It builds and loads one, which may raise."""
    if INTERPRETED:
        return None if device is None or device.type in ("cpu", "cuda") else "it is interpreted"
    if device is not None and device.type not in ("cpu", "cuda"):
        return "it has kernels for CUDA and ROCm alone"
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:
        if torch.cuda.is_available():
            raise
        return "there is no GPU, and TRITON_INTERPRET=1 is not set"
    served = driver.get_active_torch_device()
    if device is not None and device.type != served.type:
        return f"Triton's driver serves {served.type}"
    with on_device(device or served):
        target = driver.get_current_target()
        if target.backend == "cuda" and target.arch < _OLDEST_NVIDIA:
            return f"Triton needs compute capability 8.0, and the GPU has {target.arch / 10}"
        _nothing.warmup(grid=(1,))[1, 1, 1]
    return None

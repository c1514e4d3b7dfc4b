"""What can be known of the GPU path with no GPU: launches, synchronisations and compiled code.

A case runs forward and backward on CPU tensors, while each Triton launch is compiled for a GPU
and not run. That needs a process of its own, since Triton may be set to interpret in this one.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import resrgat_fast as rf
from resrgat_fast import backends

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
BENCHMARK_SHAPES = ((100, 2), (128, 4), (300, 4))  # width and heads

_RELATIONS, _HUB_DEGREE = 474, 7615  # as in FB15k-237 with inverse edges
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Case(NamedTuple):
    op: str = "layer"  # a key of OPS
    width: int = 128
    heads: int = 4
    dtype: str = "float32"  # halves run under autocast
    target: str = "sm_90"
    hubs: bool = True
    nodes: int = 300
    precision: str = "highest"  # of float32 products


class Kernel(NamedTuple):
    name: str
    variant: str
    shared: int  # bytes
    has_float32: bool
    widest_load: int | None  # bytes; this and the rest for NVIDIA only
    registers: int | None
    spilled: int | None  # bytes of stack


class Trace(NamedTuple):
    launches: list[str]  # kernels, and PyTorch ops other than views and allocations
    synchronisations: list[str]
    kernels: list[Kernel]


Step = Callable[[], Any]


def _graph(case: Case, relations: int) -> rf.Graph:
    """A ring, and with `hubs`, a node of high in-degree and one of high out-degree."""
    ring = torch.arange(case.nodes)
    parts = [torch.stack([ring, ring.roll(shift)]) for shift in (1, -1)]
    if case.hubs:
        others = torch.arange(_HUB_DEGREE) % case.nodes
        parts += [torch.stack([others, others * 0]), torch.stack([others * 0, others])]
    edge_index = torch.cat(parts, 1)
    return rf.Graph(edge_index, torch.arange(edge_index.size(1)) % relations, case.nodes)


def _leaf(case: Case, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=getattr(torch, case.dtype), requires_grad=True)


def _layer(case: Case, edge_attr: bool = False, weights: bool = False, **options: Any) -> Step:
    relations = _RELATIONS if case.hubs else 4
    dtype = torch.float64 if case.dtype == "float64" else torch.float32
    conv = rf.ResRGATConv(case.width, case.heads, relations, **options).to(dtype)
    graph = _graph(case, relations)
    x = torch.randn(case.nodes, case.width, dtype=dtype, requires_grad=True)
    attr = torch.randn(graph.num_edges, case.width, dtype=dtype) if edge_attr else None

    def step() -> Any:
        half = getattr(torch, case.dtype) if case.dtype.endswith("16") else None
        with torch.autocast("cpu", half, enabled=half is not None):
            result = conv(x, graph, None, attr, weights)
        return (result[0], result[1][1]) if weights else result

    return step


def _attention(case: Case) -> Step:
    graph, head = _graph(case, 1), (case.heads, case.width // case.heads)
    query, key, value = (_leaf(case, case.nodes, *head) for _ in range(3))
    edge_key = _leaf(case, graph.num_edges, *head)
    options: dict[str, Any] = {"edge_key": edge_key, "return_attention_weights": True}
    return lambda: rf.segment_attention(query, key, value, graph, **options)


def _gatv2(case: Case) -> Step:
    graph, x = _graph(case, 1), _leaf(case, case.nodes, case.width)
    conv = rf.GATv2Conv(case.width, case.width // case.heads, case.heads).to(x.dtype)
    return lambda: conv(x, graph)


def _raw_edges(case: Case) -> Step:
    edge_index, src = _graph(case, 1).edge_index, _leaf(case, case.nodes, 1, case.width)
    return lambda: rf.segment_attention(src, src, src, edge_index)


def _softmax(case: Case) -> Step:
    graph = _graph(case, 1)
    src = _leaf(case, graph.num_edges, case.heads)
    return lambda: rf.segment_softmax(src, graph)


def _propagate(case: Case) -> Step:
    graph = _graph(case, 4)
    index = rf.HopIndex(graph.edge_index, graph.edge_type, case.nodes, 2)
    by_edge, by_type = _leaf(case, graph.num_edges, case.width), _leaf(case, 4, case.width)
    weight = _leaf(case, 4, 2)
    return lambda: (
        rf.khop_propagate(by_edge, weight, index),
        rf.khop_propagate_types(by_type, weight, index),
    )


OPS: dict[str, Callable[[Case], Step]] = {
    "layer": _layer,
    "layer, dropout, SGRU": functools.partial(
        _layer, weights=True, dropout=0.1, attention_dropout=0.1, update="sgru"
    ),
    "layer, input_dropout": functools.partial(_layer, input_dropout=0.1, value_transform=True),
    "layer, edge_attr": functools.partial(_layer, edge_attr=True),
    "segment_attention": _attention,
    "GATv2Conv": _gatv2,
    "segment_softmax": _softmax,
    "raw edge_index": _raw_edges,
    "khop_propagate": _propagate,
}


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not op.is_view and name not in _ALLOCATIONS and name != "promote_types":
            self.trace.launches.append(name)
        if _READS_DATA.intersection(op.tags):
            self.trace.synchronisations.append(name)
        return op(*args, **(kwargs or {}))


@functools.cache
def _describe(compiled: Any) -> Kernel:
    import triton

    has_float32 = re.search(r"(?<![a-wyz])f32\b", compiled.asm["ttir"]) is not None
    common = compiled.name.lstrip("_"), compiled.hash, compiled.metadata.shared, has_float32
    if "cubin" not in compiled.asm:
        return Kernel(*common, None, None, None)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = compiled.asm["ptx"]
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in loads]
    sizes += [int(n, 0) for n in re.findall(r"cp\.async\.c\S+ \[.*?\], \[.*?\], (\w+)", ptx)]
    return Kernel(*common, max(sizes), int(usage["REG"]), int(usage["STACK"]))


@contextlib.contextmanager
def recording(target_name: str) -> Iterator[Trace]:
    """Compiles each Triton launch as a GPU would, in place of running it."""
    import triton
    from triton.backends.compiler import GPUTarget

    trace, target = Trace([], [], []), GPUTarget(*TARGETS[target_name])
    run = triton.runtime.JITFunction.run
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target_name,
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        trace.kernels.append(_describe(run(kernel, *args, warmup=True, **kwargs)))
        trace.launches.append(trace.kernels[-1].name)

    def watched(name: str) -> Any:  # on CPU tensors these read data without dispatching an op
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            trace.synchronisations.append(name)
            return getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)

        return read

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.runtime.JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", "yes" if target.backend == "hip" else None),
        mock.patch.object(backends, "_INTERPRETED", True),  # lets the kernels take CPU tensors
        mock.patch.multiple(Tensor, **{name: watched(name) for name in ("tolist", "numpy", "cpu")}),
        rf.use_backend("triton"),
        _Recorder(trace),
    ):
        yield trace


def _trace(case: Case) -> Trace:
    torch.set_float32_matmul_precision(case.precision)
    with rf.use_backend("reference"):  # graphs are sorted as on a GPU
        step = OPS[case.op](case)
    with recording(case.target) as trace:
        result = step()
        outputs = result if isinstance(result, tuple) else (result,)
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return trace


def trace(cases: Sequence[Case]) -> list[Trace]:
    """Forward and backward of each case."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "bench.gpu_static", json.dumps(cases), file.name]
        subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
        found = json.loads(Path(file.name).read_text())
    return [Trace(ops, waits, [Kernel(*k) for k in kernels]) for ops, waits, kernels in found]


def report() -> list[dict[str, Any]]:
    """The default layer on sm_90, at the benchmark widths."""
    cases = [
        Case("layer", width, heads, dtype, hubs=hubs)
        for dtype in ("float32", "bfloat16")
        for width, heads in BENCHMARK_SHAPES
        for hubs in (False, True)
    ]
    return [
        {
            "dtype": case.dtype,
            "width": case.width,
            "heads": case.heads,
            "hubs": "yes" if case.hubs else "no",
            "launches": len(launches),
            "Triton launches": len(kernels),
            "with 16-byte loads": sum(kernel.widest_load == 16 for kernel in kernels),
            "synchronisations": len(synchronisations),
            "most registers": max(kernel.registers or 0 for kernel in kernels),
            "spilled bytes": sum(kernel.spilled or 0 for kernel in kernels),
            "most shared bytes": max(kernel.shared for kernel in kernels),
        }
        for case, (launches, synchronisations, kernels) in zip(cases, trace(cases), strict=True)
    ]


if __name__ == "__main__":
    traces = [_trace(Case(*fields)) for fields in json.loads(sys.argv[1])]
    Path(sys.argv[2]).write_text(json.dumps(traces))

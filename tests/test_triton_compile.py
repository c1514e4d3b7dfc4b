"""Compiles the Triton kernels for real GPUs, and holds what can be counted without one."""

import importlib
import pkgutil

import pytest

from bench.gpu_static import BENCHMARK_SHAPES, TARGETS, Case, trace

triton = pytest.importorskip("triton")

from resrgat_fast import kernels  # noqa: E402

SHARED_LIMIT = 48 * 1024  # what every NVIDIA and AMD GPU gives a program

BENCHMARKS = [
    Case("layer", width, heads, dtype)
    for dtype in ("float32", "bfloat16")
    for width, heads in BENCHMARK_SHAPES
]
EVERY_KERNEL = {
    target: [
        Case("layer, dropout, SGRU", 32, 2, dtype, target, hubs=False),
        Case("segment_softmax", 32, 2, dtype, target),
        Case("khop_propagate", 32, 2, dtype, target, hubs=False),
    ]
    for target, dtype in zip(TARGETS, ("float16", "float64", "bfloat16"), strict=True)
}
OTHERS = [
    Case(width=1024, heads=16, hubs=False, precision="high"),
    Case(width=1, heads=1, hubs=False),
    Case("layer, edge_attr", hubs=False),
    Case("segment_attention", hubs=False),
    Case("GATv2Conv", hubs=False),
]
BATCHES = [Case(hubs=False, nodes=nodes) for nodes in (300, 2, 16, 17, 256, 1000, 4099)]
HUB_BATCHES = [Case(nodes=nodes) for nodes in (300, 64, 1001)]
RAW = Case("raw edge_index", 1, hubs=False)
CASES = [*BENCHMARKS, *sum(EVERY_KERNEL.values(), []), *OTHERS, *BATCHES, *HUB_BATCHES, RAW]


@pytest.fixture(scope="module")
def traces():
    return dict(zip(CASES, trace(CASES), strict=True))


def definitions():
    for module in pkgutil.iter_modules(kernels.__path__):
        yield from vars(importlib.import_module(f"{kernels.__name__}.{module.name}")).values()


def label(case):
    return "-".join(map(str, case))


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(traces, target):
    # A kernel, unlike a function that kernels call, names the sizes that vary.
    defined = {
        item.fn.__name__.lstrip("_")
        for item in definitions()
        if isinstance(item, triton.runtime.KernelInterface)
        and (getattr(item, "kwargs", None) or vars(item))["do_not_specialize"]
    }
    compiled = {kernel.name for case in EVERY_KERNEL[target] for kernel in traces[case].kernels}
    assert compiled == defined


def test_kernels_fit_in_shared_memory(traces):
    for case, found in traces.items():
        assert max(kernel.shared for kernel in found.kernels) <= SHARED_LIMIT, case


def test_float64_kernels_round_nothing_to_float32(traces):
    for case in EVERY_KERNEL["sm_90"]:
        assert [kernel.name for kernel in traces[case].kernels if kernel.has_float32] == []
    assert all(kernel.has_float32 for kernel in traces[Case()].kernels)


def test_no_tuple_field_is_hidden_by_the_compiler():
    """The interpreter would read such a field, and compiled code something else."""
    ours = [item for item in definitions() if isinstance(item, type) and issubclass(item, tuple)]
    fields = {
        f for item in ours if item.__module__.startswith(kernels.__name__) for f in item._fields
    }
    assert "stride" in fields
    assert not fields & set(dir(triton.language.tuple([])))


@pytest.mark.parametrize("case", [*BENCHMARKS[:3], BATCHES[0]], ids=label)
def test_the_layer_keeps_to_its_launch_budget(traces, case):
    launches = traces[case].launches
    assert len(launches) <= 28, launches
    assert launches.count("attend") == (4 if case.hubs else 2)  # forward and backward
    assert "mm" in launches


def test_only_raw_edges_synchronise(traces):
    assert {case: t.synchronisations for case, t in traces.items() if case != RAW} == {
        case: [] for case in traces if case != RAW
    }
    assert "tolist" in traces[RAW].synchronisations


@pytest.mark.parametrize("case", BENCHMARKS, ids=label)
def test_no_spills_and_wide_loads(traces, case):
    line_bytes = case.width * (4 if case.dtype == "float32" else 2)
    for kernel in traces[case].kernels:
        assert kernel.spilled == 0, kernel
        assert kernel.widest_load >= (8 if line_bytes % 16 else 16), kernel


@pytest.mark.parametrize("cases", [BATCHES, HUB_BATCHES], ids=["small", "hubs"])
def test_variants_do_not_grow_with_the_batch(traces, cases):
    """A graph with hubs uses every variant; any other uses some of the same."""
    variants = {kernel.variant for case in cases for kernel in traces[case].kernels}
    assert variants <= {kernel.variant for kernel in traces[Case()].kernels}

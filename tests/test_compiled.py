"""The compiled Triton kernels, by the real launch path: on a GPU, or else in the simulator.

`test_check.py` adds hubs, halves and wide loads for every op.
"""

import importlib
import pkgutil
import re
import subprocess
import tempfile

import pytest
import torch
from cases import CASES, PUBLIC, TOLERANCE, Edges, Trial, assert_close, each, on, random_edges

import resrgat_fast as rf
from bench.workloads import Loader
from resrgat_fast.core.replay import Replay
from resrgat_fast.ops.dropout import draw_seed, drop
from resrgat_fast.ops.resrgat import resrgat
from resrgat_fast.plain import PlainResRGAT

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.compiled, on("triton")]

import ptxsim  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from resrgat_fast import kernels  # noqa: E402
from resrgat_fast.kernels import edge_mlp, segment_attention  # noqa: E402
from resrgat_fast.kernels.launch import Launch  # noqa: E402

F32, WIDTH = torch.float32, 32
SHARED_LIMIT = 48 * 1024  # what every NVIDIA and AMD GPU gives a program


def hub_edges():
    edges = random_edges(40, 1200)
    edges.index[1, :560], edges.index[0, 560:1120] = 0, 1
    return edges


def star():
    """Every leaf is within two hops of every other."""
    spokes = torch.stack([torch.arange(1, 560), torch.zeros(559, dtype=torch.long)])
    return Edges(torch.cat([spokes, spokes.flip(0)], 1), torch.arange(1118) % 3, 560)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that the test's launches use. Nothing is replayed, so that each is seen."""
    seen, launch = {}, Launch.__call__

    def record(self, *args):
        launch(self, *args)
        seen.update({found.kernel.hash: found.kernel for found in self.compiled.values()})

    monkeypatch.setattr(Replay, "__call__", lambda self, hint, *args: self.function(*args))
    monkeypatch.setattr(Launch, "__call__", record)
    return seen


@each(CASES)
def test_the_first_call_and_later_ones_of_other_sizes(backend, name):
    trial = Trial(name, backend.device, dtype=F32, width=WIDTH)
    for edges in (random_edges(), random_edges(9, 30), random_edges(21, 70)):
        trial.use(edges)
        trial.verify()


@each(PUBLIC)
def test_misaligned_views_after_aligned_tensors(backend, name):
    trial = Trial(name, backend.device, dtype=F32, width=WIDTH)
    trial.verify()
    for parameter in trial.case.parameters():
        parameter.data = misaligned(parameter.data)

    def call(*inputs):
        out = trial.case(*(None if tensor is None else misaligned(tensor) for tensor in inputs))
        out.register_hook(misaligned)
        return out

    trial.verify(call=call)


def test_the_tiles_and_the_product_of_a_large_graph(backend, monkeypatch):
    """No other test has this width, so no program of smaller tiles is replayed."""
    monkeypatch.setattr(edge_mlp, "LARGE", 0)
    monkeypatch.setattr(segment_attention, "GATHERED_BYTE", 10**6)
    Trial("ResRGATConv", backend.device, hub_edges(), F32, width=108, heads=4).verify()


def test_a_hub_of_pairs(backend):
    trial = Trial("khop_propagate", backend.device, star(), F32, width=WIDTH)
    with rf.use_backend("reference"):
        expected = trial.run()
    assert_close(trial.run(), expected, TOLERANCE[F32])


def test_molecules_train_from_raw_edges_as_with_the_plain_layer(backend):
    def losses(wrap):
        torch.manual_seed(0)
        convs = [rf.ResRGATConv(WIDTH, 2, 4).to(backend.device) for _ in range(2)]
        model = torch.nn.ModuleList(map(wrap, convs))
        optimiser, found = torch.optim.SGD(model.parameters(), 0.1), []
        for scale in (0.1, 0.05, 0.08):
            work = Loader(backend.device, scale=scale, width=WIDTH)("molecules")
            x = work.random(work.num_nodes, WIDTH)
            for layer in model:
                x = layer(x, work.edge_index, work.edge_type)
            optimiser.zero_grad()
            (loss := (x - 1).square().mean()).backward()
            optimiser.step()
            found.append(loss.item())
        return found

    ours = losses(lambda conv: conv)
    assert ours == pytest.approx(losses(PlainResRGAT), rel=1e-5)
    assert ours[-1] < ours[0]


def test_new_sizes_need_no_new_kernel_or_program(backend, monkeypatch):
    trial = Trial("ResRGATConv", backend.device, random_edges(20, 50), F32, width=WIDTH)
    trial.run()
    before = resrgat.replayed_forward.sources() + resrgat.replayed_backward.sources()
    monkeypatch.setattr(Launch, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    for nodes in (16, 17, 32, 33, 64, 100):
        trial.use(random_edges(nodes, 3 * nodes))
        trial.verify()
    assert resrgat.replayed_forward.sources() + resrgat.replayed_backward.sources() == before


def test_a_profilers_hook_hears_of_each_launch(backend, monkeypatch):
    trial, hooks = Trial("ResRGATConv", backend.device, dtype=F32, width=WIDTH), []
    trial.verify()
    run = triton.compiler.CompiledKernel.launch_metadata
    monkeypatch.setattr(
        triton.compiler.CompiledKernel, "launch_metadata", lambda *a: hooks.append(a) or run(*a)
    )
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None])
    trial.verify(trial.prepared())
    assert {"_fold", "attend", "_fold_backward"} <= {kernel.name for kernel, *_ in hooks}


def steps_of(run):
    run()
    with ptxsim.device_steps() as steps:
        run()
    return [step.name for step in steps]


@pytest.mark.simulated
def test_the_layer_keeps_to_twenty_launches_on_molecules(backend):
    work = Loader(backend.device, width=WIDTH)("molecules")
    conv, x = rf.ResRGATConv(WIDTH, 2, 4), work.random(work.num_nodes, WIDTH)
    leaves, graph = [x, *conv.parameters()], work.graph
    steps = steps_of(lambda: torch.autograd.grad(conv(x, graph), leaves, x.detach()))
    assert len(steps) <= 20 and "attend" in steps and "wait" not in steps


@pytest.mark.simulated
@pytest.mark.parametrize("make", [random_edges, hub_edges])
@each(["segment_softmax", "segment_attention", "ResRGATConv", "GATConv"])
def test_a_raw_call_waits_once_and_a_prepared_one_never(backend, name, make):
    trial = Trial(name, edges=make(), dtype=F32, width=WIDTH)
    prepared = trial.prepared()

    def edited():
        trial.edge_index.data.copy_(trial.edge_index.roll(1, 1))
        trial.run()

    for run, waits in ((trial.run, 1), (edited, 1), (lambda: trial.run(prepared), 0)):
        assert steps_of(run).count("wait") == waits


def defined_kernels():
    """A kernel, unlike a function that kernels call, is named in a plan."""
    for found in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{found.name}")
        with open(module.__file__) as file:
            names = re.findall(r"(?:Launch|launch|Walk|walk|tiled)\(\s*(\w+),", file.read())
        yield from (name for name in names if hasattr(getattr(module, name, None), "warmup"))


def run_everything(dtype):
    for name in PUBLIC.keys() | {"ResRGATConv-input_dropout"}:
        Trial(name, dtype=dtype, width=WIDTH).run()
    logits, ids = torch.randn(300, 2, dtype=dtype), torch.zeros(300, dtype=torch.long)
    drop(rf.segment_softmax(logits, ids, num_nodes=1), draw_seed(logits.device), 0.5, 0)


def recompiled(kernel, target):
    options = {name: getattr(kernel.metadata, name) for name in ("num_warps", "num_stages")}
    if target.backend == "cuda":
        options["maxnreg"] = kernel.metadata.maxnreg
    return triton.compile(kernel.src, target=target, options=options)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "target, dtype",
    [(GPUTarget("cuda", 90, 32), torch.float64), (GPUTarget("hip", "gfx942", 64), torch.float16)],
    ids=["sm_90", "gfx942"],
)
def test_every_kernel_runs_and_also_compiles_for_other_gpus(backend, compiled, target, dtype):
    run_everything(dtype)
    one_of_each = {kernel.name: kernel for kernel in compiled.values()}
    assert one_of_each.keys() >= set(defined_kernels()) >= {"attend", "_survey", "_fold"}
    for name, kernel in one_of_each.items():
        found = recompiled(kernel, target)
        assert found.metadata.shared <= SHARED_LIMIT, name
        if dtype == torch.float64 and "f64" in found.asm["ttir"]:
            assert not re.search(r"(?<![a-wyz])f32\b", found.asm["ttir"]), f"{name} rounds"


@pytest.mark.simulated
@pytest.mark.parametrize("width, heads, half", [(128, 4, False), (300, 4, False), (100, 2, True)])
def test_the_layer_spills_nothing_and_loads_wide(backend, compiled, width, heads, half):
    trial = Trial("ResRGATConv", edges=random_edges(), dtype=F32, width=width, heads=heads)
    graph = trial.prepared()
    compiled.clear()
    trial.run(graph, torch.autocast("cpu", torch.bfloat16, enabled=half)(trial.case.forward))
    for kernel in compiled.values():
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            assert "STACK:0 " in subprocess.check_output(command, text=True), kernel.name
        assert re.search(r"ld\.global\S*\.v[24]\.b(32|64)|cp\.async", kernel.asm["ptx"]), (
            kernel.name
        )
        assert kernel.metadata.shared <= SHARED_LIMIT, kernel.name

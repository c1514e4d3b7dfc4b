"""Forked workers, distributed training, and what importing the package does."""

import copy
import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from cases import LAYERS, Trial, assert_close, on, random_edges
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def python(code):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


@on("cpu")
def test_a_forked_loader_worker(backend):
    trial = Trial("ResRGATConv", edges=random_edges(3000, 40000), width=16)

    def collate(_):
        with torch.no_grad():
            graph = trial.prepared()
            return graph, trial.case(*graph, *trial.features)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # the parent's thread pool must exist before the fork
    try:
        _, expected = collate(None)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
        ((graph, out),) = DataLoader([0], collate_fn=collate, **options)
    finally:
        torch.set_num_threads(threads)
    assert_close(out, expected, 1e-12)
    assert_close(trial.run(graph)["out"], expected, 1e-12)


def shards(name):
    """One model and two batches, of which the second has no edges."""
    torch.manual_seed(0)
    first = Trial(name)
    second = copy.copy(first)
    second.use(random_edges(4, 0))
    return first, second


def train(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    grads = {}
    for name in LAYERS:
        trial = shards(name)[rank]
        model = DistributedDataParallel(trial.case)
        for _ in range(2):  # an unused parameter shows in the second step
            model.zero_grad()
            model(*trial.raw(), *trial.features).square().sum().backward()
        grads[name] = {key: leaf.grad for key, leaf in trial.case.named_parameters()}
    torch.save(grads, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_give_the_gradients_of_the_joined_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    found = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name in LAYERS:
        first, second = shards(name)
        features = map(torch.cat, zip(first.features, second.features, strict=True))
        (first.case(*first.raw(), *features).square().sum() / 2).backward()
        expected = {key: leaf.grad for key, leaf in first.case.named_parameters()}
        for grads in found:
            assert_close(grads[name], expected, 1e-9)


def test_without_the_extension_the_reference_runs_after_one_warning():
    done = python("""
import sys, warnings, torch, torch_geometric
for build in ("avx512", "avx2", "generic"):
    sys.modules[f"resrgat_fast.cpu._{build}"] = None
warnings.simplefilter("always")
import resrgat_fast as rf
for _ in range(2):
    rf.ResRGATConv(4)(torch.randn(3, 4), torch.tensor([[0], [1]])).sum().backward()
print(rf.backend_for("cpu"), "cpu" in rf.available_backends())
""")
    assert done.stdout.split() == ["reference", "False"]
    assert done.stderr.count("resrgat_fast runs the slower reference") == 1
    assert "install a C++17 compiler" in done.stderr


def test_import_and_cpu_calls_leave_cuda_alone():
    done = python("""
import sys, torch, resrgat_fast as rf
rf.ResRGATConv(4)(torch.randn(3, 4), torch.tensor([[0], [1]])).sum().backward()
print(rf.backend_for("cpu"), torch.cuda.is_initialized(), "resrgat_fast.kernels" in sys.modules)
""")
    assert done.stdout.split() == ["cpu", "False", "False"]

"""The package's shape: which way imports go, and where private names of other packages stand."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg

import resrgat_fast as rf
from resrgat_fast.core import private
from resrgat_fast.nn.pyg_layers import DROP_INS, DropIn

ROOT = Path(rf.__file__).parent
# Each may import itself, and those on earlier lines.
LEVELS = [
    ["core"],
    ["reference"],
    ["cpu", "kernels"],
    ["backends"],
    ["ops"],
    ["stored"],
    ["graph"],
    ["hop_index"],
    ["functional", "collate", "transforms"],
    ["nn"],
    ["plain", "check"],
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
FILES = [
    file for name in LEVEL for file in (*ROOT.glob(f"{name}/**/*.py"), *ROOT.glob(f"{name}.py"))
]


def test_no_import_points_up():
    assert len(FILES) > 80
    for file in FILES:
        package = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(package):
                for name in (
                    [node.module.split(".")[0]] if node.module else [a.name for a in node.names]
                ):
                    assert name == package[0] or LEVEL[name] < LEVEL[package[0]], f"{file}: {name}"


def test_private_names_stand_in_one_file():
    foreign = re.compile(
        r"torch\._(?!_)|torch(\.\w+)+\._[a-z]|\._(explain|edge_mask|modules|parameters)\b|_hooks\"?\]?\b(?<!pre_hooks)"
    )
    assert [file.name for file in FILES if foreign.search(file.read_text())] == ["private.py"]


def test_each_private_name_still_does_its_job():
    assert Path(private.TORCH_LIBRARY).exists()
    assert private.matmul_precision("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision
    seen = {}

    class Probe(torch.nn.Module):
        def forward(self, x):
            seen.update(standard=private.needs_standard_ops(), exporting=private.is_exporting())
            seen.update(recorded=private.is_recorded())
            return x + 1

    def flags(run):
        run(Probe(), torch.ones(2))
        return {name for name, value in seen.items() if value}

    def dual(probe, x):
        with torch.autograd.forward_ad.dual_level():
            probe(x)

    assert flags(lambda probe, x: probe(x)) == set()
    assert flags(lambda probe, x: torch.vmap(probe)(x)) == flags(dual) == {"standard"}
    assert flags(lambda probe, x: torch.jit.trace(probe, x, check_trace=False)) == {"standard"}
    assert flags(lambda probe, x: torch.export.export(probe, (x,))) == set(seen)

    x, batched = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: batched.append(private.are_batched((grad,))))
    torch.autograd.grad(x * 2, x, torch.ones(2))
    torch.autograd.grad(x * 2, x, torch.eye(2), is_grads_batched=True)
    assert batched == [False, True]


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate", "edge_update"])
@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_each_of_pygs_hooks_is_seen(step, when):
    layer = pyg.GATConv(2, 2)
    assert not private.is_observed(layer)
    getattr(layer, f"register_{step}_{when}_hook")(lambda *_: None)
    assert private.is_observed(layer)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_of_torchs_hooks_is_seen(kind):
    module, everywhere = torch.nn.Linear(2, 2), torch.nn.modules.module
    for owner, name in ((module, kind), (everywhere, f"module_{kind}")):
        assert private.unhooked_parameters(module)["weight"] is module.weight
        with getattr(owner, f"register_{name}_hook")(lambda *_: None):
            assert private.unhooked_parameters(module) is None


def test_one_class_is_all_that_a_drop_in_needs(monkeypatch):
    monkeypatch.setitem(DROP_INS, pyg.SimpleConv, None)  # so that it is taken out again

    class SimpleConv(DropIn, pyg.SimpleConv, stock=pyg.SimpleConv):
        pass

    layer, x, edges = rf.accelerate(pyg.SimpleConv()), torch.ones(2, 2), torch.zeros(2, 1).long()
    assert type(layer) is SimpleConv and layer.why_stock(x, edges) is None
    assert layer.why_stock(x.to_sparse(), edges) == "x is not a dense matrix"

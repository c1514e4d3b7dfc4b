"""`torch.compile`, and the registered ops beneath it."""

import pytest
import torch
from cases import CASES, DROPOUT, OPTIONS, PUBLIC, Trial, each, on, random_edges
from torch.utils._python_dispatch import TorchDispatchMode

import resrgat_fast as rf
from resrgat_fast.core import private

FORMS = pytest.mark.parametrize("form", ["raw", "prepared"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # The same seeds as in eager mode, so that the oracle has the same masks.
    with torch._inductor.config.patch(fallback_random=True):
        yield


def verify_on_three_sizes(trial, form, compiler):
    compiled = torch.compile(trial.case, fullgraph=True, dynamic=True, backend=compiler)
    # On the first call the compiler takes sizes that happen to be equal for one size.
    trial.use(random_edges(17, 53))
    trial.verify(getattr(trial, form)(), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for edges in (random_edges(14, 22), random_edges(5, 8)):
            trial.use(edges)
            trial.verify(getattr(trial, form)(), compiled)


@on("cpu")
@FORMS
@each(PUBLIC)
def test_one_graph_serves_every_size(backend, name, form):
    verify_on_three_sizes(Trial(name), form, "aot_eager")


@on("cpu")
@each(OPTIONS | DROPOUT)
def test_options(backend, name):
    verify_on_three_sizes(Trial(name), "prepared", "aot_eager")


@on("reference", "triton")
@FORMS
def test_other_backends(backend, form):
    verify_on_three_sizes(Trial("ResRGATConv", backend.device), form, "aot_eager")


@on("cpu", pytest.param("triton", marks=pytest.mark.gpu))
@pytest.mark.parametrize(
    "name, form", [("ResRGATConv", "raw"), ("ResRGATConv-dropout", "prepared")]
)
def test_inductor(backend, name, form):
    verify_on_three_sizes(Trial(name, backend.device, dtype=torch.float32), form, "inductor")


@on("cpu")
def test_a_compiled_layer_checks_ids_and_sees_edits(backend):
    trial = Trial("ResRGATConv")
    compiled = torch.compile(trial.case, fullgraph=True, backend="aot_eager")
    trial.verify(call=compiled)
    trial.edge_index.numpy()[0, :5] = 2
    trial.verify(call=compiled)
    trial.edge_index[0, 0] = 6
    with pytest.raises(ValueError, match="source id 6"):
        trial.run(call=compiled)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "resrgat_fast":
            # One call for each choice of optional tensors.
            self.seen.setdefault((op, *(arg is None for arg in args)), (op, args))
        return op(*args, **(kwargs or {}))


def registered_ops():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.split("::")[1] for name in names if name.startswith("resrgat_fast::"))


@on("cpu", "triton")
def test_opcheck_of_every_registered_op(backend, monkeypatch):
    with monkeypatch.context() as patch, Calls() as calls:
        # Eager calls skip the registered ops, unless they believe that they are being traced.
        patch.setattr(private, "get_proxy_mode", lambda: True)
        for name in CASES:
            other_ops = name.endswith(("dropout", "repeats", "per_edge"))
            if name in PUBLIC or other_ops or not backend.interpreted:
                Trial(name, backend.device, random_edges(3, 5), torch.float32, width=4).run()
        edited = Trial("SGRU", backend.device, random_edges(3, 5), torch.float32, width=4)
        edited.case.layer.lin_gates.register_forward_hook(lambda *_: None)
        edited.run()
        x, edges = torch.randn(3, 4, device=backend.device), edited.edge_index
        conv = rf.ResRGATConv(4, dropout=0.3, attention_dropout=0.3).to(backend.device)
        conv(x, edges, return_attention_weights=True)[0].sum().backward()
        for kind in (rf.TransformerConv, rf.GATv2Conv):
            narrow = kind(4, 4, edge_dim=1).to(backend.device)
            narrow(x, edges, x.new_ones(5, 1), return_attention_weights=True)[0].sum().backward()
        conv.lin_query.register_forward_hook(lambda *_: None)
        conv(x, edges).sum().backward()
        src = torch.randn(3, device=backend.device)
        rf.segment_softmax(src, ptr=torch.tensor([0, 1, 3], device=backend.device))
        graph = rf.Graph(random_edges().index.to(backend.device), None, 6)
        torch.ops.resrgat_fast.graph_part(graph.buffer, graph.view, 3)
    missed = set(registered_ops()) - {op._opname for op, _ in calls.seen.values()}
    of_the_other_backend = {"sgru"} if backend.name == "cpu" else {"cpu_sgru", "node_update"}
    assert {name.removesuffix("_backward") for name in missed} == of_the_other_backend

    for op, args in calls.seen.values():
        differentiable = not op._opname.endswith("_backward")
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, on=differentiable: t.detach().requires_grad_(on and t.is_floating_point()),
            args,
        )
        # The slow check of tracing depends on the backend only through the fake's dtypes.
        quick = {"test_utils": ("test_schema", "test_faketensor")} if backend.interpreted else {}
        torch.library.opcheck(op, args, **quick)

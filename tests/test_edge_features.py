"""Edges with features or masks of their own: values, what is saved, and what is launched."""

import functools
import subprocess

import pytest
import torch
import torch_geometric.nn as pyg
from cases import (
    RELATIONS,
    TOLERANCE,
    Case,
    Conv,
    Trial,
    assert_close,
    having,
    on,
    random_edges,
)
from hop_cases import threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import resrgat_fast as rf
from resrgat_fast.core.layout import PER_EDGE
from resrgat_fast.core.meters import with_peak_memory
from resrgat_fast.functional.edge_mlp import messages_by_edge
from resrgat_fast.plain import PlainResRGAT

F64, F32 = torch.float64, torch.float32


class Narrow(Conv):
    """The layer gets the first `features` columns of the edges' feature."""

    def __init__(self, width, heads, features=3, typed=False, **options):
        super().__init__(width, heads, typed, edge_dim=features, **options)
        self.lines, self.features = ("node", "edge"), features

    def forward(self, edges, edge_type, x, attr):
        return super().forward(edges, edge_type, x, attr[:, : self.features])

    def expected(self, edge_index, edge_type, x, attr):
        return super().expected(edge_index, edge_type, x, attr[:, : self.features])


class NarrowPyg(Case):
    lines, features = ("node", "edge"), 3

    def __init__(self, width, heads, name, **options):
        super().__init__(width, heads)
        sizes, options = (width, width // heads, heads), options | {"edge_dim": self.features}
        self.layer = getattr(rf, name)(*sizes, **options)
        self.stock = [getattr(pyg, name)(*sizes, **options)]

    def forward(self, edges, edge_type, x, attr):
        return self.layer(x, edges, attr[:, : self.features])

    def expected(self, edge_index, edge_type, x, attr):
        state, inputs = (
            dict(self.layer.named_parameters()),
            (x, edge_index, attr[:, : self.features]),
        )
        return torch.func.functional_call(self.stock[0], state, inputs)


THREE = {
    "features": Narrow,
    "input_dropout": having(Conv, input_dropout=0.3),
    "value_dropout": having(Conv, value_transform=True, dropout=0.3),
}
RATES = {"input_dropout": 0.3, "dropout": 0.2, "attention_dropout": 0.1}
LAYERS = THREE | {
    "everything": having(Narrow, typed=True, value_transform=True, **RATES),
    "types_and_features": having(Narrow, typed=True, dropout=0.3),
    "bare": having(Narrow, self_edges=False, layer_norm=False, edge_in_key=False),
    "one_vector": having(Conv, typed=False, edge_dim=None, input_dropout=0.3, layer_norm=False),
}
DROP_INS = {
    "transformer": having(NarrowPyg, name="TransformerConv"),
    "transformer_by_steps": having(NarrowPyg, name="TransformerConv", beta=True),
    "gatv2": having(NarrowPyg, name="GATv2Conv"),
    "gat": having(NarrowPyg, name="GATConv"),
}


def among(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def hub_edges(nodes, count):
    edges = random_edges(nodes, count)
    edges.index[1, : count // 2], edges.index[0, count // 3 : count * 5 // 6] = 1, 2
    return edges


@among(LAYERS)
def test_the_layer_is_one_node_and_matches_the_dense_form(backend, case):
    trial = Trial(case, backend.device, random_edges(7, 40))
    trial.verify(trial.prepared())
    ops = {name.removesuffix("_backward") for name in backend.launched}
    assert backend.name == "reference" or ops in ({"edgewise_resrgat"}, {"resrgat"})


@among(DROP_INS)
def test_drop_ins_match_pyg(backend, case):
    Trial(case, backend.device, random_edges(7, 30), width=8).verify()
    assert not {"dot_attention", "gatv2_attention"} & set(backend.launched)


@on("triton")
@pytest.mark.parametrize("dtype, width, features", [(F64, 70, 35), (torch.bfloat16, 20, 5)])
def test_hubs_and_several_tiles(backend, splits, dtype, width, features):
    case = having(Narrow, typed=True, features=features, **RATES)
    Trial(case, backend.device, hub_edges(5, 36), dtype, width).verify()
    assert any(splits)


@pytest.mark.parametrize("case", [Narrow, LAYERS["everything"]], ids=["features", "everything"])
@on("cpu", "triton")
def test_each_gradient_alone(backend, case):
    trial = Trial(case, backend.device, random_edges(4, 9), width=4)
    leaves, expected = [*trial.features, *trial.case.parameters()], trial.oracle()
    for wanted in leaves[:: 3 if backend.interpreted else 1]:
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        found = trial.run()
        assert len(found) == 2
        assert_close(found, {key: expected[key] for key in found}, TOLERANCE[F64])


@on("cpu", "triton")
def test_features_with_a_large_mean_keep_their_variance(backend):
    trial = Trial(Narrow, backend.device, dtype=F32, width=16)
    with torch.no_grad():
        trial.case.layer.lin_query.weight.zero_()  # or the scores would be ill-conditioned
        for tensor in (*trial.features, trial.case.layer.self_vector):
            tensor += 1000
    found, expected = (results["out"] - 1000 for results in (trial.run(), trial.oracle()))
    assert_close(found, expected, 1e-3)


@on("cpu")
@pytest.mark.parametrize("name", [*LAYERS, *DROP_INS])
def test_hubs_cut_among_threads(backend, name):
    @settings(
        max_examples=8,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        nodes=st.sampled_from([3, 60, 1500]),
        count=st.sampled_from([1, 3, 7]),
        heads=st.sampled_from([1, 2, 5]),
        channels=st.sampled_from([6, 19]),
        seed=st.integers(0, 2**16),
    )
    def check(nodes, count, heads, channels, seed):
        torch.manual_seed(seed)
        case, edges = (LAYERS | DROP_INS)[name], hub_edges(nodes, 2000)
        trial = Trial(case, edges=edges, width=heads * channels, heads=heads)
        with threads(count):
            found = trial.run()
        with rf.use_backend("reference"):
            assert_close(found, trial.run(), TOLERANCE[F64])

    check()


def saved_lines(trial, width):
    """What a call saves for backward, in float32 tensors of `[E, width]`."""
    sizes, (x, attr) = {}, (*trial.features, None)[:2]
    narrow = [] if attr is None else [attr[:, : trial.case.features].contiguous()]

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    graph = trial.prepared()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        kept = trial.case(*graph, x, *narrow)
    assert kept.requires_grad
    return sum(sizes.values()) / (4 * width * trial.edge_index.size(1))


@on("cpu")
@pytest.mark.parametrize("name", [*THREE, *DROP_INS])
def test_no_line_of_full_width_is_saved_for_an_edge(backend, name):
    trial = Trial((THREE | DROP_INS)[name], edges=random_edges(100, 4000), dtype=F32, width=64)
    assert saved_lines(trial, 64) < (1.7 if name == "input_dropout" else 0.7)


@on("cpu")
def test_many_heads_need_less_than_half_of_the_plain_layers_memory(backend):
    trial = Trial(Conv, edges=random_edges(1500, 3200), dtype=F32, width=128, heads=64)
    plain = PlainResRGAT(trial.case.layer)
    ours, theirs = (
        with_peak_memory(functools.partial(trial.run, call=call), backend.device)[1]
        for call in (trial.case, lambda index, kind, x: plain(x, index, kind))
    )
    assert ours < theirs / 2


@pytest.mark.compiled
@on("triton")
@among({name: (LAYERS | DROP_INS)[name] for name in ("everything", "transformer")})
def test_compiled_kernels(backend, case):
    trial = Trial(case, backend.device, dtype=F32, width=32)
    for edges in (random_edges(), random_edges(21, 70)):
        trial.use(edges)
        trial.verify()


@pytest.mark.simulated
@on("triton")
@among(THREE)
def test_a_step_keeps_to_28_launches(backend, case):
    import ptxsim

    trial = Trial(case, edges=random_edges(600, 1300), dtype=F32, width=32)
    graph, (x, attr) = trial.prepared(), (*trial.features, None)[:2]
    narrow = [] if attr is None else [attr[:, :3].detach().contiguous()]
    for _ in range(2):
        with ptxsim.device_steps() as steps:
            out = trial.case(*graph, x, *narrow)
            torch.autograd.grad(out, [x, *trial.case.parameters()], x.detach())
    names = [step.name for step in steps]
    assert len(names) <= 28 and "wait" not in names, names


@pytest.mark.simulated
@on("triton")
@pytest.mark.parametrize("width, features, rate", [(100, 16, 0.0), (300, 300, 0.1)])
def test_the_kernels_spill_no_registers(backend, monkeypatch, tmp_path, width, features, rate):
    import triton

    from resrgat_fast.kernels.launch import Launch

    kernels, compile_kernel = [], Launch._compile
    monkeypatch.setattr(
        Launch, "_compile", lambda *args: kernels.append(compile_kernel(*args)) or kernels[-1]
    )
    conv, edges = rf.ResRGATConv(width, 1, RELATIONS, features), random_edges()
    graph, x = rf.Graph(edges.index, edges.type, edges.nodes), torch.randn(edges.nodes, width)
    first, second = (*conv.lin_a.parameters(), *conv.norm.parameters()), (*conv.lin_b.parameters(),)
    vectors = conv.relation_vectors, torch.randn(graph.num_edges, features), conv.self_vector
    view = graph.view.reading(PER_EDGE, edges.nodes)
    options = F32, torch.tensor([5]), rate, rate
    messages_by_edge(x, first, second, vectors, graph, view, *options)[0].sum().backward()

    ours = [found.kernel for found in kernels if "edgewise" in found.kernel.name]
    assert len(ours) == 2
    for kernel in ours:
        (file := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
        assert "STACK:0 " in subprocess.check_output(command, text=True), kernel.name

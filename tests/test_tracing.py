"""PyTorch's tools that trace, transform, recompute or count a layer's ops."""

import contextlib
import io
import threading

import pytest
import torch
from cases import LAYERS, OPTIONS, PUBLIC, Trial, assert_close, each, on, random_edges
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import resrgat_fast as rf

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
ATTENDING = ["ResRGATConv", "GATConv", "GATv2Conv", "TransformerConv"]


class OnTensors(torch.nn.Module):
    """A case whose arguments are all tensors."""

    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, edge_index, *others):
        return self.case(edge_index, *([] if self.case.typed else [None]), *others)


def tensors(trial):
    return tuple(tensor for tensor in (*trial.raw(), *trial.features) if tensor is not None)


@each(PUBLIC | OPTIONS)
def test_a_saved_trace_runs_on_another_graph(name):
    trial, file = Trial(name, edges=random_edges(9, 20)), io.BytesIO()
    torch.jit.save(torch.jit.trace(OnTensors(trial.case), tensors(trial)), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    for size in (14, 33), (5, 7):
        trial.use(random_edges(*size))
        with torch.jit.optimized_execution(False):
            assert_close(traced(*tensors(trial)), trial.oracle()["out"], 1e-9)


@each(["ResRGATConv", "ADMPEConv-types", "GATConv-bare"])
def test_a_trace_that_holds_a_prepared_graph_refuses_other_sizes(name):
    trial = Trial(name)
    edges, case, (x,) = trial.prepared(), trial.case.requires_grad_(False), trial.features
    traced = torch.jit.trace(lambda x: case(*edges, x), x)
    assert_close(traced(x + 1), case(*edges, x + 1), 1e-9)
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        traced(torch.cat([x, x]))


def softmaxes(src, index):
    graph = rf.Graph(index.expand(2, -1), None, src.size(0))
    both = torch.stack([index, index.flip(0)], 1)
    found = rf.segment_softmax(src, index), rf.segment_softmax(src, graph)
    return torch.stack([*found, rf.scatter_softmax(src, both, 0)])


def test_softmax_without_a_size_or_on_a_graph_built_inside():
    traced = torch.jit.trace(softmaxes, (torch.randn(9, 2), torch.arange(9) // 3))
    src, index = torch.randn(2, 14, 2), torch.randint(7, (2, 14))
    expected = torch.stack([*map(softmaxes, src, index)])
    torch.testing.assert_close(traced(src[0], index[0]), expected[0])
    torch.testing.assert_close(torch.vmap(softmaxes)(src, index), expected)


class Weighing(OnTensors):
    def forward(self, x, edge_index, edge_attr):
        return self.case(x, edge_index, edge_attr=edge_attr, return_attention_weights=True)


@each(ATTENDING)
def test_a_trace_of_returned_weights(name):
    options = {"fill_value": "max"} if name.startswith("GAT") else {}
    layer = getattr(rf, name)(*[4] * (1 if name == "ResRGATConv" else 2), edge_dim=3, **options)
    call = Weighing(layer)
    small, large = [
        (torch.randn(nodes, 4), random_edges(nodes, 2 * nodes).index, torch.randn(2 * nodes, 3))
        for nodes in (9, 14)
    ]
    torch.testing.assert_close(torch.jit.trace(call, small)(*large), call(*large))


@each(ATTENDING)
def test_a_trace_of_a_pair_of_inputs(name):
    def inputs(sources, targets):
        ids = torch.stack([torch.randint(size, (2 * sources,)) for size in (sources, targets)])
        return (torch.randn(sources, 4), torch.randn(targets, 4)), ids

    layer = rf.ResRGATConv(4) if name == "ResRGATConv" else getattr(rf, name)(4, 4)
    traced = torch.jit.trace(layer, inputs(9, 9))
    for other in inputs(14, 6), inputs(5, 12):
        torch.testing.assert_close(traced(*other), layer(*other))


@each(name for name in PUBLIC if "khop" not in name and name not in ("SGRU", "ADMPEConv"))
def test_vmap_over_a_stack_of_graphs(name):
    trial, graphs, expected = Trial(name), [], []
    for _ in range(3):
        trial.use(random_edges())
        graphs.append(tensors(trial))
        expected.append(trial.oracle()["out"])
    stack = [torch.stack(parts) for parts in zip(*graphs, strict=True)]
    assert_close(torch.vmap(OnTensors(trial.case))(*stack), torch.stack(expected), 1e-9)


def test_vmap_refuses_a_bad_id_in_any_graph():
    edges = torch.stack([random_edges().index for _ in range(3)], 2)
    edges[1, 4, 2] = 6
    with pytest.raises(ValueError, match="target id 6"):
        torch.vmap(rf.GATConv(4, 4), (None, 2))(torch.randn(6, 4), edges)


def test_vmap_says_why_it_cannot_search_a_stack_of_graphs():
    edges = torch.stack([random_edges().index for _ in range(3)])
    with pytest.raises(ValueError, match="join them in one graph"):
        torch.vmap(rf.ADMPEConv(4, 1), (None, 0))(torch.randn(6, 4), edges)


def assert_batched_gradients(out, leaves):
    def pull(grad, **options):
        return torch.autograd.grad(out, leaves, grad, retain_graph=True, **options)

    grads = torch.randn(2, *out.shape).to(out)
    expected = [torch.stack(parts) for parts in zip(*map(pull, grads), strict=True)]
    for found in torch.vmap(pull)(grads), pull(grads, is_grads_batched=True):
        assert_close(dict(enumerate(found)), dict(enumerate(expected)), 1e-9)


@on("cpu")
@each(PUBLIC | OPTIONS)
def test_batched_gradients(backend, name):
    trial = Trial(name)
    features = [
        f for f, kind in zip(trial.features, trial.case.lines, strict=True) if kind != "size"
    ]
    out = trial.case(*trial.raw(), *trial.features)
    assert_batched_gradients(out, [*features, *trial.case.parameters()])


@on("cpu")
@each(ATTENDING)
def test_batched_gradients_of_returned_weights(backend, name):
    layer = (rf.ResRGATConv(4) if name == "ResRGATConv" else getattr(rf, name)(4, 4)).double()
    x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    _, (_, weights) = layer(x, random_edges().index, return_attention_weights=True)
    assert_batched_gradients(weights, [x])


def test_a_typed_graph_is_built_while_another_thread_compiles():
    edges, built = random_edges(), []

    def build():
        built.append((torch.compiler.is_compiling(), rf.Graph(edges.index, edges.type, 6).view))

    def compiler(module, _):
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
        return module

    torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    ((flagged, view),) = built
    assert view == rf.Graph(edges.index, edges.type, 6).view
    if not flagged:
        pytest.skip("this torch does not raise its flag while a backend compiles")


def within(name):
    return contextlib.nullcontext() if name is None else rf.use_backend(name)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "forward, backward", [("reference", None), ("reference", "cpu"), ("cpu", "reference")]
)
def test_a_checkpoint_reruns_on_its_own_backend(reentrant, forward, backward):
    rerun(reentrant, forward, backward)


def test_a_checkpoint_outside_a_block_ignores_one_around_backward():
    rerun(False, None, "reference")


def rerun(reentrant, forward, backward):
    trial, seen = Trial("ResRGATConv"), []

    def function(x):
        seen.append(rf.backend_for("cpu"))
        out = trial.case(*trial.raw(), x)
        return rf.reference.segment_softmax(out, torch.arange(6) // 2)  # a block of its own

    (x,) = trial.features
    (expected,) = torch.autograd.grad(function(x).square().sum(), x)
    seen.clear()
    with within(forward):
        out = checkpoint(function, x, use_reentrant=reentrant)
    with within(backward):
        out.square().sum().backward()
    assert seen == [forward or "cpu"] * 2
    assert_close(x.grad, expected, 1e-9)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        out = function()
        forward = counter.get_total_flops()
        out.sum().backward()
    return out, forward, counter.get_total_flops()


@on("cpu", "triton")
def test_the_flops_of_a_layer(backend):
    trial = Trial("ResRGATConv", backend.device)
    (nodes, width), graph = trial.features[0].shape, trial.prepared()[0]
    out, forward, total = flops(lambda: trial.case(graph, None, *trial.features))
    # Four vectors through two maps, the nodes through three, and the distinct messages through one.
    products = (4 * 2 + 3 * nodes + graph.view.num_rows + nodes) * width**2
    assert forward == 2 * (products + (graph.num_edges + nodes) * 3 * width)
    assert total == 3 * forward
    assert_close(out, trial.oracle()["out"], 1e-9)


@on("cpu")
@each([*LAYERS, "edge_mlp", "ResRGAT-repeats", "ResRGATConv-all", "ADMPEConv-types"])
def test_flops_are_near_those_of_the_reference(backend, name):
    """On few edges the kernels save few products, and those along edges are a small part."""
    trial = Trial(name, edges=random_edges(20, 10), width=64)
    _, forward, _ = flops(lambda: trial.case(*trial.raw(), *trial.features))
    with rf.use_backend("reference"):
        _, expected, _ = flops(lambda: trial.case(*trial.raw(), *trial.features))
    assert 0.8 * expected <= forward <= 1.2 * expected


@on("cpu")
def test_a_users_global_hook_still_runs_while_flops_are_counted(backend):
    trial, seen = Trial("ResRGATConv"), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        flops(lambda: trial.case(*trial.raw(), *trial.features))
    assert trial.case.layer.lin_a in seen


@on("cpu")
def test_the_profiler_shows_kernels_under_the_packages_name(backend):
    trial = Trial("ResRGATConv-all")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trial.run()
    names = {event.name for event in profile.events()}
    for op in backend.launched:
        assert f"resrgat_fast::{op.replace('_backward', 'Backward')}" in names


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_tensor_scale_gets_a_gradient(backend, shape):
    options = {"dtype": torch.float64, "device": backend.device}
    query, key, value = torch.randn(3, 6, 2, 3, **options)
    edges, edge_key = random_edges().index.to(backend.device), torch.randn(13, 2, 3, **options)

    def attend(scale):
        out = rf.segment_attention(query, key, value, edges, edge_key=edge_key, scale=scale)
        return out.square().sum()

    scale = torch.nn.Parameter(torch.full(shape, 0.7, **options))
    (found := attend(scale)).backward()
    assert_close(found, attend(0.7), 1e-12)
    assert_close(scale.grad.sum(), (attend(0.7 + 1e-6) - attend(0.7 - 1e-6)) / 2e-6, 1e-7)
    with pytest.raises(ValueError, match=r"scale must be one number, got shape \[2\]"):
        attend(torch.ones(2))


@on("cpu")
def test_a_block_inside_and_outside_a_compiled_function(backend):
    trial = Trial("ResRGATConv")
    edges = trial.prepared()

    def function(x):
        return rf.reference.segment_softmax(trial.case(*edges, x), torch.arange(6) // 2)

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert_close(compiled(*trial.features), function(*trial.features), 1e-9)

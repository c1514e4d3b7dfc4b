"""Each op and layer against its dense form, and against finite differences."""

import dense
import pytest
import torch
from cases import (
    CASES,
    DROPOUT,
    PUBLIC,
    RELATIONS,
    Conv,
    Trial,
    assert_close,
    each,
    having,
    on,
    random_edges,
    results,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import resrgat_fast as rf
from resrgat_fast.plain import PlainResRGAT


@each(CASES)
def test_matches_the_dense_form(backend, name):
    trial = Trial(name, backend.device)
    trial.verify(trial.prepared())


@each(PUBLIC)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_lower_precision(backend, name, dtype):
    Trial(name, backend.device, dtype=dtype).verify()


@each(PUBLIC | DROPOUT)
def test_gradcheck(backend, name):
    function, inputs = Trial(name, backend.device, random_edges(4, 7), width=4).as_function()
    if backend.interpreted:  # fast mode still makes two calls for each input: join them
        function, inputs = of_one_vector(function, inputs)
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_undefined_grad=not backend.interpreted
    )


@on("reference", "cpu")  # on every backend, second derivatives are the reference's
@each(PUBLIC | DROPOUT)
def test_gradgradcheck(backend, name):
    trial = Trial(name, backend.device, random_edges(4, 7), width=4)
    function, inputs = of_one_vector(*trial.as_function())
    assert torch.autograd.gradgradcheck(
        function, inputs, fast_mode=True, check_undefined_grad=False, nondet_tol=1e-12
    )


def of_one_vector(function, inputs):
    def joined(vector):
        parts = vector.split([tensor.numel() for tensor in inputs])
        return function(*(part.view_as(like) for part, like in zip(parts, inputs, strict=True)))

    return joined, torch.cat([tensor.detach().flatten() for tensor in inputs]).requires_grad_()


@pytest.mark.parametrize("sizes", [(7, 4), (3, 6)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"self_edges": False}, {"dropout": 0.3, "attention_dropout": 0.3}, {"input_dropout": 0.3}],
    ids=str,
)
def test_bipartite_graphs_and_returned_weights(backend, sizes, options):
    conv = rf.ResRGATConv(4, 2, RELATIONS, **options).to(backend.device, torch.float64)
    x = tuple(torch.randn(n, 4).to(conv.lin_a.weight).requires_grad_() for n in sizes)
    *ends, edge_type = (torch.randint(n, (11,), device=backend.device) for n in (*sizes, RELATIONS))
    edge_index = torch.stack(ends)

    torch.manual_seed(1)
    out, (listed, alpha) = conv(x, edge_index, edge_type, return_attention_weights=True)
    found = results(torch.cat([out.flatten(), alpha.flatten()]), conv, x)
    torch.manual_seed(1)
    out, alpha = dense.resrgat(conv, x, edge_index, edge_type)
    assert_close(found, results(torch.cat([out.flatten(), alpha.flatten()]), conv, x), 1e-9)
    selves = [[v, v] for v in range(sizes[1] * conv.self_edges)]
    assert listed.T.tolist() == edge_index.T.tolist() + selves


def test_attention_with_other_value_width_scale_and_weights(backend):
    shapes = [(3, 2, 5), (6, 2, 5), (6, 2, 3)]
    like = {"device": backend.device, "dtype": torch.float64, "requires_grad": True}
    query, key, value = inputs = [torch.randn(shape, **like) for shape in shapes]
    source, target = (torch.randint(n, (12,), device=backend.device) for n in (6, 3))

    def everything(out, alpha):
        return results(torch.cat([out.flatten(), alpha.flatten()]), torch.nn.Module(), inputs)

    found = rf.segment_attention(
        *inputs, torch.stack([source, target]), scale=0.7, return_attention_weights=True
    )
    score = (query[target] * key[source]).sum(2) * 0.7
    expected = dense.attend(score, value[source].flatten(1), target, 3)
    assert_close(everything(*found), everything(*expected), 1e-9)


@each(name for name in CASES if name.startswith("ResRGATConv") and name not in DROPOUT)
def test_the_plain_baseline_is_the_same_layer(name):
    trial = Trial(name)
    plain = PlainResRGAT(trial.case.layer)
    trial.verify(call=lambda index, kind, x, attr=None: plain(x, index, kind, attr))


def test_initialisation():
    conv = rf.ResRGATConv(64, 4, 50, 16, update="sgru")
    assert 0.24 < conv.relation_vectors.abs().max() <= 0.25
    assert conv.sgru.lin_gates.bias.view(5, 64).mean(1).round().tolist() == [0, 0, 2, 0, 0]


RATES = st.sampled_from([0.0, 0.0, 0.4])
CONVS = st.builds(
    having,
    st.just(Conv),
    typed=st.booleans(),
    edge_attr=st.booleans(),
    self_edges=st.booleans(),
    update=st.sampled_from(["identity", "sgru"]),
    layer_norm=st.booleans(),
    edge_in_key=st.booleans(),
    value_transform=st.booleans(),
    skip_attention=st.booleans(),
    dropout=RATES,
    input_dropout=RATES,
    attention_dropout=RATES,
)


@pytest.mark.parametrize(
    "cases", [st.sampled_from(list(CASES)), CONVS], ids=["every op", "layer options"]
)
def test_random_problems(backend, cases):
    @settings(
        max_examples=6 if backend.interpreted else 120,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        case=cases,
        nodes=st.integers(0, 8 if backend.interpreted else 40),
        density=st.integers(0, 6),
        shape=st.sampled_from(["random", "star in", "star out"]),
        heads=st.integers(1, 5),
        head_width=st.integers(1, 19),
        dtype=st.sampled_from([torch.float64, torch.float32]),
        prepared=st.booleans(),
        seed=st.integers(0, 2**16),
    )
    def check(case, nodes, density, shape, heads, head_width, dtype, prepared, seed):
        torch.manual_seed(seed)
        edges, width = random_edges(nodes, nodes * density), heads * head_width
        if shape != "random":
            edges.index[int(shape == "star in")] = nodes - 1
        if width < 4:  # a norm of so few channels is ill-conditioned
            dtype = torch.float64
        trial = Trial(case, backend.device, edges, dtype, width, heads)
        trial.verify(trial.prepared() if prepared else None)

    check()

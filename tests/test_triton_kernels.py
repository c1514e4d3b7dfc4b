"""Each Triton launcher against the reference: on a GPU if there is one, else interpreted."""

import pytest
import torch

from resrgat_fast.layout import PER_EDGE, PER_ROW, PER_SOURCE, Groups, num_lines, unpack
from resrgat_fast.ops.dropout import dropout
from resrgat_fast.ops.edge_mlp import messages
from resrgat_fast.ops.fold import _fold
from resrgat_fast.ops.segment_attention import attention
from resrgat_fast.ops.segment_softmax import _softmax
from resrgat_fast.ops.sgru import gated_mix, gated_norm
from resrgat_fast.reference.prepare import prepare
from resrgat_fast.signatures import (
    ADDITIVE,
    DOT,
    PROJECTED,
    Attention,
    Dropout,
    EdgeMlp,
    Fold,
    GatedMix,
    GatedNorm,
    Softmax,
    accumulator,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from resrgat_fast import kernels  # noqa: E402
from resrgat_fast.kernels import segments, tiles  # noqa: E402

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
# Of a tensor's largest entry. For halves: four roundings.
TOLERANCE = {F64: 1e-11, F32: 1e-5, F16: 4 * 2**-11, BF16: 4 * 2**-8}
SEED = torch.tensor([0x3FED_CBA9_8765_4321])
LINES = {"rows": PER_ROW, "edges": PER_EDGE, "sources": PER_SOURCE}
SOURCES, TARGETS, TYPES = 11, 9, 3


@pytest.fixture
def launches(monkeypatch):
    """Lowers the limits, so that small graphs have hubs and span programs; lists the splits."""
    monkeypatch.setattr(segments, "PIECE", 1)
    monkeypatch.setattr(tiles, "MOST_LINES", 8)
    seen, original = [], segments.Split.launches

    def record(self, lines):
        seen.append(self)
        return original(self, lines)

    monkeypatch.setattr(segments.Split, "launches", record)
    return seen


def random(*shape, dtype=F64):
    return torch.randn(shape, dtype=F64).to(dtype)


def make_graph(lines, *, edges=48, selves=True, offset=0, padded=False, drop_loops=False):
    """Target 2 and the row (source 1, type 0) are hubs. The last source and target are isolated."""
    source, target = torch.randint(SOURCES - 1, (edges,)), torch.randint(TARGETS - 1, (edges,))
    edge_type = torch.randint(TYPES, (edges,))
    target[: edges // 3] = 2
    source[edges // 4 : edges // 2 + 3], edge_type[edges // 4 : edges // 2 + 3] = 1, 0
    source[-2:] = target[-2:]
    order = torch.randperm(edges)
    edge_index = torch.stack([source, target])[:, order]
    graph, view = prepare(edge_index, edge_type[order], SOURCES, TARGETS, TYPES, padded)
    return graph, view.reading(lines, TARGETS * selves, offset, drop_loops)


def table_size(view, own_selves=False):
    stored = TYPES + 1 if view.lines == PER_ROW else view.num_edges  # one type never occurs
    return stored + (view.num_self if own_selves else min(view.num_self, 1))


def assert_near(actual, expected, dtype, name):
    scale = expected.nan_to_num(0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.cpu().double(),
        expected,
        rtol=0,
        atol=TOLERANCE[dtype] * max(scale, 1e-3),
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


def compare(op, inputs, backend, frozen=(), edit_grad=lambda grad: grad):
    """Outputs and gradients, against the reference in float64."""
    dtype = inputs[0].dtype
    tensors = {k: v for k, v in inputs._asdict().items() if isinstance(v, torch.Tensor)}
    names = [k for k, v in tensors.items() if v.is_floating_point() and k not in frozen]
    ours = inputs._replace(**{k: v.to(backend.device).detach() for k, v in tensors.items()})
    exact = inputs._replace(
        **{k: v.double().detach() for k, v in tensors.items() if v.is_floating_point()}
    )
    results, grads = [], None
    for name, given in (("triton", ours), ("reference", exact)):
        leaves = [getattr(given, key).requires_grad_() for key in names]
        outputs = op(given, name)
        grads = grads or [edit_grad(random(*out.shape, dtype=out.dtype)) for out in outputs]
        pairs = [(o, g.to(o)) for o, g in zip(outputs, grads, strict=True) if o.requires_grad]
        live, upstream = zip(*pairs, strict=True)
        results.append(
            [*outputs, *torch.autograd.grad(live, leaves, upstream, materialize_grads=True)]
        )
    labels = [f"output {i}" for i in range(len(grads))] + names
    for label, actual, expected in zip(labels, *results, strict=True):
        assert_near(actual.detach(), expected.detach(), dtype, label)


def attention_inputs(
    score,
    lines,
    *,
    heads=3,
    channels=2,
    value=None,
    edge_key=True,
    own_selves=False,
    residual=False,
    dtype=F64,
    graph=(),
    **options,
):
    buffer, view = make_graph(LINES[lines], **dict(graph))
    width, nodes = heads * channels, max(SOURCES, view.self_offset + view.num_self)
    keys, wide = nodes if lines == "sources" else num_lines(view), accumulator(dtype)
    weights = {
        DOT: None,
        PROJECTED: random(width, width, dtype=wide) / width**0.5,
        ADDITIVE: random(heads, channels, dtype=wide),
    }
    return Attention(
        query=random(TARGETS, 2 * width, dtype=dtype)[:, width:],
        key=random(keys, width, dtype=dtype),
        value=None if value is None else random(keys, heads * value, dtype=dtype),
        weight=weights[score],
        edge_key=random(table_size(view, own_selves), width, dtype=wide) if edge_key else None,
        residual=random(nodes, width, dtype=dtype) if residual else None,
        seed=SEED,
        graph=buffer,
        view=view,
        score=score,
        heads=heads,
        scale=0.2 if score == ADDITIVE else channels**-0.5,
        edge_in_value=False,
        dropout=0.0,
        message_dropout=0.0,
        return_weights=False,
    )._replace(**options)


ATTENTION = {
    "layer": (PROJECTED, "rows", {}),
    "dropouts": (PROJECTED, "rows", dict(residual=True, message_dropout=0.3, dropout=0.2)),
    "bipartite": (PROJECTED, "rows", dict(residual=True, graph=dict(offset=SOURCES))),
    "padded": (PROJECTED, "rows", dict(residual=True, graph=dict(padded=True))),
    "bare": (PROJECTED, "rows", dict(edge_key=False, graph=dict(selves=False))),
    "value": (PROJECTED, "rows", dict(value=2, return_weights=True, dropout=0.4)),
    "edge_attr": (PROJECTED, "edges", dict(residual=True, message_dropout=0.5)),
    "input_dropout": (PROJECTED, "edges", dict(own_selves=True)),
    "by_source": (PROJECTED, "sources", dict(residual=True, message_dropout=0.5)),
    "width_1": (PROJECTED, "rows", dict(heads=1, channels=1)),
    "head_tiles": (PROJECTED, "rows", dict(heads=5, channels=60, graph=dict(edges=12))),
    "dot": (DOT, "sources", dict(value=5, edge_key=False, graph=dict(selves=False))),
    "wide_value": (DOT, "sources", dict(value=50, graph=dict(edges=12))),
    "transformer": (DOT, "sources", dict(value=2, edge_in_value=True, return_weights=True)),
    "gat": (ADDITIVE, "sources", dict(channels=1, value=4, graph=dict(drop_loops=True))),
    "gatv2": (
        ADDITIVE,
        "sources",
        dict(own_selves=True, dropout=0.3, return_weights=True, graph=dict(drop_loops=True)),
    ),
    "additive_rows": (ADDITIVE, "rows", {}),
    "offset_sources": (ADDITIVE, "sources", dict(graph=dict(offset=5))),
    "self_edges_only": (PROJECTED, "rows", dict(residual=True, graph=dict(edges=0))),
    "no_edges": (DOT, "edges", dict(value=2, graph=dict(edges=0, selves=False))),
    "float32": (PROJECTED, "rows", dict(dtype=F32)),
    "float16": (DOT, "sources", dict(dtype=F16, value=3, return_weights=True)),
    "bfloat16": (PROJECTED, "rows", dict(dtype=BF16, residual=True, message_dropout=0.5)),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(backend, launches, case):
    score, lines, options = ATTENTION[case]
    inputs = attention_inputs(score, lines, **options)
    compare(attention, inputs, backend)
    if inputs.view.num_edges:
        assert launches[0].pieces, "no hub was split"


@pytest.mark.parametrize("needed", ["query", "weight", "key", "edge_key", "residual"])
def test_attention_with_one_gradient(backend, needed):
    inputs = attention_inputs(PROJECTED, "rows", residual=True, graph=dict(edges=8))
    compare(attention, inputs, backend, frozen=set(inputs._fields) - {needed})


def test_attention_keeps_nan_and_infinity_in_their_segments(backend, launches):
    inputs = attention_inputs(ADDITIVE, "sources", channels=1, value=2, graph=dict(selves=False))
    inputs.weight.abs_()
    inputs.query[2, 0], inputs.query[2, 1], inputs.query[3] = -torch.inf, torch.nan, 1e4
    compare(attention, inputs, backend, frozen={"query", "key", "weight", "edge_key"})


@pytest.mark.parametrize(
    "lines, width, dtype, options",
    [
        ("rows", 6, F64, {}),
        ("rows", 6, F64, dict(graph=dict(offset=SOURCES), residual=False)),
        ("rows", 6, F64, dict(graph=dict(padded=True))),
        ("rows", 6, F64, dict(graph=dict(selves=False), norm=False)),
        ("rows", 6, F64, dict(graph=dict(edges=0))),
        ("rows", 6, F64, dict(graph=dict(edges=0, selves=False))),
        ("rows", 6, F64, dict(frozen={"node_hidden", "weight_b", "bias_a", "bias_b"})),
        ("edges", 6, F64, {}),
        ("edges", 6, F64, dict(own_selves=True, norm=False, node_hidden=False)),
        ("rows", 1, F64, {}),
        ("rows", 150, F32, dict(mean=100, graph=dict(edges=12))),
        ("rows", 40, F16, {}),
        ("edges", 40, BF16, {}),
    ],
)
def test_edge_mlp(backend, launches, lines, width, dtype, options):
    graph, view = make_graph(LINES[lines], **options.get("graph", {}))
    nodes, wide = max(SOURCES, view.self_offset + view.num_self), accumulator(dtype)
    table = table_size(view, options.get("own_selves"))
    moments = random(table, 2, dtype=wide).abs()
    node_hidden = random(nodes, 2 * width, dtype=dtype)[:, :width]
    inputs = EdgeMlp(
        x=random(width, nodes, dtype=dtype).T + options.get("mean", 0),
        node_hidden=node_hidden if options.get("node_hidden", True) else None,
        edge_hidden=random(table, width, dtype=wide),
        edge_moments=moments if options.get("norm", True) else None,
        bias_a=random(width, dtype=wide),
        weight_b=random(width, width, dtype=wide) / width**0.5,
        bias_b=random(width, dtype=wide),
        graph=graph,
        view=view,
        edge_dim=5,
        residual=options.get("residual", True),
    )

    def without_padding(grad):
        if lines == "rows":  # no edge reads a padding row
            grad[unpack(graph, view).type_ptr[-1] : view.num_rows] = 0
        return grad

    compare(messages, inputs, backend, options.get("frozen", ()), without_padding)


@pytest.mark.parametrize(
    "width, edge_dim, relations, norm, edge_in_key, selves, dtype",
    [
        (6, 5, 3, True, True, True, F64),
        (35, 37, 32, True, True, True, F64),
        (6, 5, 3, False, False, False, F64),
        (1, 1, 1, True, False, True, F64),
        (6, 5, 0, True, True, False, F64),
        (6, 40, 3, False, True, True, F32),
        (6, 5, 3, True, True, True, BF16),
    ],
)
def test_fold(backend, width, edge_dim, relations, norm, edge_in_key, selves, dtype):
    columns = width + edge_dim
    inputs = Fold(
        weight_a=random(width, columns, dtype=dtype),
        bias_a=random(width, dtype=dtype),
        norm_weight=random(columns, dtype=dtype) if norm else None,
        norm_bias=random(2 * columns, dtype=dtype)[::2] if norm else None,
        weight_query=random(width, width, dtype=dtype).T,
        weight_key=random(width, columns if edge_in_key else width, dtype=dtype),
        vectors=random(relations, edge_dim, dtype=dtype),
        self_vector=random(edge_dim, dtype=dtype) if selves else None,
    )
    compare(_fold, inputs, backend)


def make_groups(lengths, shuffled):
    ptr = torch.tensor([0, *lengths]).cumsum(0).int()
    return Groups(ptr, torch.randperm(sum(lengths)).int() if shuffled else None, max(lengths))


# Hubs that start and end on and beside the multiples of a piece, with empty segments between.
LENGTHS = [0, 8, 16, 0, 0, 17, 1, 2, 3, 9, 40, 0, 23, 0]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("width, dtype", [(1, F64), (70, F32), (3, BF16)])
def test_softmax(backend, launches, shuffled, width, dtype):
    groups = make_groups(LENGTHS, shuffled)
    compare(_softmax, Softmax(random(sum(LENGTHS), width, dtype=dtype), *groups), backend)
    assert launches[0].pieces


def test_softmax_of_extreme_hubs(backend, launches):
    src = random(90, 3)
    src[:30, 0], src[30:55, 0], src[85, 1], src[:, 2] = -torch.inf, -torch.inf, torch.nan, 1e4
    compare(_softmax, Softmax(src, *make_groups([30, 30, 30], False)), backend)


@pytest.mark.no_kernel
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "lengths, width, dtype",
    [(LENGTHS, 130, F64), (LENGTHS, 1, F32), ([300, 0, 1000], 3, BF16), ([0, 0], 2, F64)],
)
def test_segment_sum(backend, launches, shuffled, lengths, width, dtype):
    ptr, members, longest = make_groups(lengths, shuffled)
    src = random(sum(lengths), width, dtype=dtype)
    expected = torch.stack(
        [part.sum(0) for part in (src[members] if shuffled else src).double().split(lengths)]
    )
    device = backend.device
    groups = Groups(ptr.to(device), members.to(device) if shuffled else None, longest)
    out = kernels.segment_sum(src.to(device), groups)
    assert out.dtype == dtype
    assert_near(out, expected, dtype, "sum")
    assert bool(launches[0].pieces) == (longest > 0)


@pytest.mark.parametrize("stream", range(5))
@pytest.mark.parametrize("probability, dtype", [(0.3, F64), (0.9, F32), (1.0, F32)])
def test_dropout_is_bit_equal(backend, stream, probability, dtype):
    inputs = Dropout(random(20, 130, dtype=dtype), SEED, probability, stream)
    moved = inputs._replace(src=inputs.src.to(backend.device), seed=SEED.to(backend.device))
    assert torch.equal(dropout(moved, "triton")[0].cpu(), dropout(inputs, "reference")[0])


SGRU_SHAPES = [(37, 5, F64), (3, 1, F64), (0, 4, F64), (5, 300, F32), (5, 24, BF16)]


@pytest.mark.parametrize("gated, probability", [(False, 0.0), (True, 0.25)])
@pytest.mark.parametrize("lines, width, dtype", SGRU_SHAPES)
def test_gated_norm(backend, launches, gated, probability, lines, width, dtype):
    parts = random(lines, 4 * width, dtype=dtype).split([width, width, 2 * width], 1)
    weight, bias = random(2, 2 * width, dtype=accumulator(dtype))
    gates = parts[2] if gated else None
    compare(gated_norm, GatedNorm(*parts[:2], gates, weight, bias, SEED, probability, 3), backend)


@pytest.mark.parametrize("lines, width, dtype", SGRU_SHAPES)
def test_gated_mix(backend, launches, lines, width, dtype):
    parts = (random(lines, 5 * width, dtype=dtype) * 3).split([width, width, 2 * width, width], 1)
    compare(gated_mix, GatedMix(*parts), backend)


def test_an_expanded_gradient_is_read_in_place(backend):
    inputs = attention_inputs(PROJECTED, "rows", graph=dict(edges=8))
    compare(attention, inputs, backend, edit_grad=lambda grad: grad[0, 0].expand_as(grad))
    expanded = torch.ones(1).expand(4, 6)
    assert tiles.matrix(expanded).data.data_ptr() == expanded.data_ptr()


@triton.jit
def _copy(src, out, LOAD_FROM: tl.constexpr, STORE_FROM: tl.constexpr):
    tl.store(out + STORE_FROM + tl.arange(0, 4), tl.load(src + LOAD_FROM + tl.arange(0, 4)))


@pytest.mark.no_kernel
def test_the_interpreter_checks_bounds_and_rounds(backend):
    if not backend.interpreted:
        pytest.skip("tests the interpreter")
    src, out = torch.randn(8)[:4], torch.empty(8, dtype=BF16)[:4]
    _copy[(1,)](src, out, 0, 0)
    assert torch.equal(out, src.bfloat16())
    for kind, shifts in (("load", (1, 0)), ("store", (0, 1))):
        with pytest.raises(Exception, match=f"{kind} out of bounds"):
            _copy[(1,)](src, out, *shifts)

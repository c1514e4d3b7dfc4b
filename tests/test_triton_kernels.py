"""Each Triton kernel against the reference, with limits lowered so that small graphs have hubs."""

import pytest
import torch

from resrgat_fast.core.layout import PER_EDGE, PER_ROW, PER_SOURCE, Groups, num_lines, unpack
from resrgat_fast.core.precision import accumulator
from resrgat_fast.ops import segment_attention as attention
from resrgat_fast.ops.dropout import dropout
from resrgat_fast.ops.edge_mlp import edge_mlp
from resrgat_fast.ops.fold import fold
from resrgat_fast.ops.head_logits import head_logits
from resrgat_fast.ops.hop_weight import hop_weight
from resrgat_fast.ops.loop_features import loop_features
from resrgat_fast.ops.segment_softmax import segment_softmax
from resrgat_fast.ops.sgru import gated_mix, gated_norm
from resrgat_fast.reference.prepare import RawEdges, prepare

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from conftest import INTERPRETED  # noqa: E402

from resrgat_fast.kernels import edge_mlp as edge_mlp_kernels  # noqa: E402
from resrgat_fast.kernels import segment_attention, segment_sum  # noqa: E402

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
# Of a tensor's largest entry. For halves: four roundings.
TOLERANCE = {F64: 1e-11, F32: 1e-5, F16: 4 * 2**-11, BF16: 4 * 2**-8}
SEED = torch.tensor([0x3FED_CBA9_8765_4321])
LINES = {"rows": PER_ROW, "edges": PER_EDGE, "sources": PER_SOURCE}
SOURCES, TARGETS, TYPES = 11, 9, 3


def inputs_of(op, *args, **kwargs):
    return op.signature.inputs(*args, **kwargs)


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
    graph, view = prepare(
        RawEdges(edge_index, edge_type[order], SOURCES, TARGETS, TYPES, True, padded)
    )
    return graph, view.reading(lines, TARGETS * selves, offset, int(drop_loops))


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
        outputs = [out for out in op(given, name) if out is not None]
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
    variant,
    lines,
    *,
    heads=3,
    channels=2,
    value=None,
    edge_key=True,
    own_selves=False,
    features=0,
    wide_values=False,
    dtype=F64,
    graph=(),
    **options,
):
    """The op, and those of all possible fields that it has."""
    op = getattr(attention, f"{variant}_attention")
    buffer, view = make_graph(LINES[lines], **dict(graph))
    width, nodes = heads * channels, max(SOURCES, view.self_offset + view.num_self)
    keys, wide = nodes if lines == "sources" else num_lines(view), accumulator(dtype)
    table = table_size(view, own_selves or "message" not in variant)
    weight = random(1, heads, channels) if "gatv2" in variant else random(width, width) / width**0.5
    fields = {
        "query": random(TARGETS, 2 * width, dtype=dtype)[:, width:],
        "key": random(keys, width, dtype=dtype),
        "value": None if value is None else random(keys, heads * value, dtype=dtype),
        "weight": weight.to(wide),
        "edge_key": random(table, features or width, dtype=wide) if edge_key else None,
        "edge_weight": random(width, features, dtype=wide) if features else None,
        "value_weight": random(width, width, dtype=wide) / width**0.5 if wide_values else None,
        "residual": random(nodes, width, dtype=dtype),
        **dict(graph=buffer, seed=SEED, view=view, heads=heads, scale=channels**-0.5, slope=0.2),
        **dict(edge_in_value=False, dropout=0.0, message_dropout=0.3, return_weights=False),
    }
    return op, inputs_of(op, *map(fields.get, op.signature.inputs._fields))._replace(**options)


MASKED = "masked_message"
ATTENTION = {
    "layer": ("message", "rows", {}),
    "dropouts": (MASKED, "rows", dict(dropout=0.2)),
    "bipartite": (MASKED, "rows", dict(graph=dict(offset=SOURCES))),
    "padded": (MASKED, "rows", dict(graph=dict(padded=True))),
    "bare": ("message", "rows", dict(edge_key=False, graph=dict(selves=False))),
    "value": ("message", "rows", dict(value=2, return_weights=True, dropout=0.4)),
    "edge_attr": (MASKED, "edges", {}),
    "input_dropout": ("message", "edges", dict(own_selves=True)),
    "width_1": ("message", "rows", dict(heads=1, channels=1)),
    "head_tiles": ("message", "rows", dict(heads=5, channels=60, graph=dict(edges=12))),
    "dot": ("dot", "sources", dict(value=5, edge_key=False, graph=dict(selves=False))),
    "dot_by_edge": ("dot", "edges", dict(value=2, edge_key=False)),
    "wide_value": ("dot", "sources", dict(value=50, graph=dict(edges=12))),
    "transformer": ("dot", "sources", dict(value=2, edge_in_value=True, return_weights=True)),
    "gat": ("gat", "sources", dict(channels=1, value=4, graph=dict(drop_loops=True))),
    "gatv2": (
        "gatv2",
        "sources",
        dict(dropout=0.3, return_weights=True, graph=dict(drop_loops=True)),
    ),
    "odd_heads": ("message", "rows", dict(heads=4, channels=9, dtype=F32)),
    "odd_masked_heads": (MASKED, "rows", dict(heads=2, channels=19)),
    "odd_gatv2": ("gatv2", "sources", dict(heads=4, channels=35, dtype=F32, graph=dict(edges=12))),
    "narrow": ("message", "edges", dict(features=3)),
    "narrow_is_wider": ("message", "edges", dict(features=19, wide_values=True, dropout=0.3)),
    "narrow_dot": ("narrow_dot", "sources", dict(value=5, features=3)),
    "narrow_in_value": (
        "narrow_dot",
        "sources",
        dict(value=2, features=3, edge_in_value=True, dropout=0.3, return_weights=True),
    ),
    "narrow_gatv2": ("narrow_gatv2", "sources", dict(features=3, graph=dict(drop_loops=True))),
    "wide_values": (MASKED, "rows", dict(wide_values=True, dropout=0.3)),
    "offset_sources": ("gatv2", "sources", dict(graph=dict(offset=5))),
    "self_edges_only": (MASKED, "rows", dict(graph=dict(edges=0))),
    "no_edges": ("dot", "edges", dict(value=2, graph=dict(edges=0, selves=False))),
    "float32": ("message", "rows", dict(dtype=F32)),
    "float16": ("dot", "sources", dict(dtype=F16, value=3, return_weights=True)),
    "bfloat16": (MASKED, "rows", dict(dtype=BF16, message_dropout=0.5)),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(backend, splits, case):
    variant, lines, options = ATTENTION[case]
    op, inputs = attention_inputs(variant, lines, **options)
    compare(op, inputs, backend)
    assert any(splits) or not inputs.view.num_edges, "no hub was split"


@pytest.mark.parametrize("case", ["layer", "bare", "value", "input_dropout", "narrow", "odd_heads"])
def test_attention_with_a_product_for_each_line(backend, splits, monkeypatch, case):
    monkeypatch.setattr(segment_attention, "GATHERED_BYTE", 10**6)
    products, product_into = [], segment_attention.product_into
    monkeypatch.setattr(
        segment_attention, "product_into", lambda *a: products.append(product_into(*a))
    )
    variant, lines, options = ATTENTION[case]
    op, inputs = attention_inputs(variant, lines, **options)
    compare(op, inputs, backend)
    assert len(products) == 1


@pytest.mark.parametrize("needed", ["query", "weight", "key", "edge_key", "residual"])
def test_attention_with_one_gradient(backend, needed):
    op, inputs = attention_inputs(MASKED, "rows", graph=dict(edges=8))
    compare(op, inputs, backend, frozen=set(inputs._fields) - {needed})


def test_attention_keeps_nan_and_infinity_in_their_segments(backend, splits):
    op, inputs = attention_inputs("gat", "sources", channels=1, value=2, graph=dict(selves=False))
    inputs.query[2, 0], inputs.query[2, 1], inputs.query[3] = -torch.inf, torch.nan, 1e4
    compare(op, inputs, backend, frozen={"query", "key", "edge_key"})


def test_a_nan_stays_in_its_head_where_heads_share_a_load(backend):
    op, inputs = attention_inputs("dot", "sources", heads=4, channels=3, value=3, dtype=F32)
    inputs.key[1, 2], inputs.value[3, 6] = torch.nan, torch.nan
    compare(op, inputs, backend)


def test_an_outlier_with_no_weight_costs_the_query_gradient_nothing(backend, splits):
    op, inputs = attention_inputs("dot", "sources", value=2, edge_key=False, dtype=F32)
    inputs.query.abs_().add_(0.1)
    inputs.key[0], inputs.value[0] = -1e9, 1e9
    inputs.key[1:] += 3
    compare(op, inputs, backend, edit_grad=lambda grad: grad * (torch.arange(TARGETS) > 0)[:, None])


@pytest.mark.parametrize("width, dtype, mean", [(3, F64, True), (130, F32, False), (8, BF16, True)])
def test_loop_features(backend, splits, width, dtype, mean):
    graph, view = make_graph(PER_SOURCE, drop_loops=True)
    features = random(view.num_edges, width, dtype=dtype)
    compare(loop_features, inputs_of(loop_features, features, graph, view, mean), backend)
    assert any(splits)


@pytest.mark.parametrize("heads, channels, dtype", [(1, 1, F64), (3, 5, F64), (5, 600, F32)])
@pytest.mark.parametrize("both", [False, True])
def test_head_logits(backend, splits, heads, channels, dtype, both):
    first, second = random(2, 1, heads, channels, dtype=dtype)
    x = random(37, heads * channels, dtype=dtype)
    compare(head_logits, inputs_of(head_logits, x, first, second if both else None, heads), backend)


def test_hop_weight_on_and_beyond_its_bends(backend, splits):
    reach = torch.tensor([-1, 0.5, 1, 1.5, 2, 2.25, 3, 3.5, 9] * 3, dtype=F64)
    compare(hop_weight, inputs_of(hop_weight, reach, 3), backend)


@pytest.mark.parametrize(
    "width, dtype, options",
    [
        (6, F64, {}),
        (6, F64, dict(graph=dict(offset=SOURCES), residual=False)),
        (6, F64, dict(graph=dict(padded=True, edges=150))),
        (6, F64, dict(graph=dict(selves=False), norm=False)),
        (6, F64, dict(graph=dict(edges=0))),
        (6, F64, dict(graph=dict(edges=0, selves=False))),
        (6, F64, dict(frozen={"node_hidden", "weight_b", "bias_a", "bias_b"})),
        (1, F64, {}),
        (150, F32, dict(mean=100, graph=dict(edges=12))),
        (40, F16, {}),
        (100, F32, dict(large=True, graph=dict(edges=150))),
        (130, BF16, dict(large=True)),
        (40, BF16, {}),
    ],
)
def test_edge_mlp(backend, splits, monkeypatch, width, dtype, options):
    if options.get("large"):
        monkeypatch.setattr(edge_mlp_kernels, "LARGE", 0)
    graph, view = make_graph(PER_ROW, **options.get("graph", {}))
    nodes, wide = max(SOURCES, view.self_offset + view.num_self), accumulator(dtype)
    table = table_size(view)
    moments = random(table, 2, dtype=wide).abs()
    node_hidden = random(nodes, 2 * width, dtype=dtype)[:, :width]
    inputs = inputs_of(
        edge_mlp,
        x=random(width, nodes, dtype=dtype).T + options.get("mean", 0),
        node_hidden=node_hidden,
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

    unused = slice(unpack(graph, view).type_ptr[-1], view.num_rows)

    def without_padding(*args):
        """No edge reads a padding row, which need only be finite."""
        (out,) = edge_mlp(*args)
        assert out.isfinite().all()
        return (torch.cat([out[: unused.start], out[unused.stop :]]),)

    compare(without_padding, inputs, backend, options.get("frozen", ()))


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
    inputs = inputs_of(
        fold,
        weight_a=random(width, columns, dtype=dtype),
        bias_a=random(width, dtype=dtype),
        norm_weight=random(columns, dtype=dtype) if norm else None,
        norm_bias=random(2 * columns, dtype=dtype)[::2] if norm else None,
        weight_query=random(width, width, dtype=dtype).T,
        weight_key=random(width, columns if edge_in_key else width, dtype=dtype),
        vectors=random(relations, edge_dim, dtype=dtype),
        self_vector=random(edge_dim, dtype=dtype) if selves else None,
        dtype=dtype,
    )
    compare(fold, inputs, backend)


def make_groups(lengths, shuffled):
    ptr = torch.tensor([0, *lengths]).cumsum(0).int()
    return Groups(ptr, torch.randperm(sum(lengths)).int() if shuffled else None, max(lengths))


# Hubs that start and end on and beside the multiples of a piece, with empty segments between.
LENGTHS = [0, 8, 16, 0, 0, 17, 1, 2, 3, 9, 40, 0, 23, 0]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("width, dtype", [(1, F64), (70, F32), (3, BF16)])
def test_softmax(backend, splits, shuffled, width, dtype):
    groups = make_groups(LENGTHS, shuffled)
    compare(
        segment_softmax,
        inputs_of(segment_softmax, random(sum(LENGTHS), width, dtype=dtype), *groups),
        backend,
    )
    assert any(splits)


def test_softmax_of_extreme_hubs(backend, splits):
    src = random(90, 3)
    src[:30, 0], src[30:55, 0], src[85, 1], src[:, 2] = -torch.inf, -torch.inf, torch.nan, 1e4
    compare(
        segment_softmax, inputs_of(segment_softmax, src, *make_groups([30, 30, 30], False)), backend
    )


@pytest.mark.no_kernel
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "lengths, width, dtype",
    [(LENGTHS, 130, F64), (LENGTHS, 1, F32), ([300, 0, 1000], 3, BF16), ([0, 0], 2, F64)],
)
def test_segment_sum(backend, splits, shuffled, lengths, width, dtype):
    ptr, members, longest = make_groups(lengths, shuffled)
    src = random(sum(lengths), width, dtype=dtype)
    expected = torch.stack(
        [part.sum(0) for part in (src[members] if shuffled else src).double().split(lengths)]
    )
    device = backend.device
    groups = Groups(ptr.to(device), members.to(device) if shuffled else None, longest)
    out = src.new_full(expected.shape, torch.nan, device=device)
    segment_sum.forward(src.to(device), groups, out)
    assert_near(out, expected, dtype, "sum")
    assert any(splits) == (longest > 0)


@pytest.mark.parametrize("stream", range(5))
@pytest.mark.parametrize("probability, dtype", [(0.3, F64), (0.9, F32), (1.0, F32)])
def test_dropout_is_bit_equal(backend, stream, probability, dtype):
    inputs = inputs_of(dropout, random(20, 130, dtype=dtype), SEED, probability, stream)
    moved = inputs._replace(src=inputs.src.to(backend.device), seed=SEED.to(backend.device))
    assert torch.equal(dropout(moved, "triton")[0].cpu(), dropout(inputs, "reference")[0])


SGRU_SHAPES = [(37, 5, F64), (3, 1, F64), (0, 4, F64), (5, 300, F32), (5, 24, BF16)]


@pytest.mark.parametrize("gated, probability", [(False, 0.0), (True, 0.25)])
@pytest.mark.parametrize("lines, width, dtype", SGRU_SHAPES)
def test_gated_norm(backend, splits, gated, probability, lines, width, dtype):
    parts = random(lines, 4 * width, dtype=dtype).split([width, width, 2 * width], 1)
    weight, bias = random(2, 2 * width, dtype=accumulator(dtype))
    gates = parts[2] if gated else None
    compare(
        gated_norm,
        inputs_of(gated_norm, *parts[:2], gates, weight, bias, SEED, probability, 3),
        backend,
    )


@pytest.mark.parametrize("lines, width, dtype", SGRU_SHAPES)
def test_gated_mix(backend, splits, lines, width, dtype):
    parts = (random(lines, 5 * width, dtype=dtype) * 3).split([width, width, 2 * width, width], 1)
    compare(gated_mix, inputs_of(gated_mix, *parts), backend)


@triton.jit
def _copy(src, out, LOAD_FROM: tl.constexpr, STORE_FROM: tl.constexpr):
    tl.store(out + STORE_FROM + tl.arange(0, 4), tl.load(src + LOAD_FROM + tl.arange(0, 4)))


@pytest.mark.no_kernel
def test_the_interpreter_checks_bounds_and_rounds(backend):
    if not INTERPRETED:
        pytest.skip("tests the interpreter")
    src, out = torch.randn(8)[:4], torch.empty(8, dtype=BF16)[:4]
    _copy[(1,)](src, out, 0, 0)
    assert torch.equal(out, src.bfloat16())
    for kind, shifts in (("load", (1, 0)), ("store", (0, 1))):
        with pytest.raises(Exception, match=f"{kind} out of bounds"):
            _copy[(1,)](src, out, *shifts)

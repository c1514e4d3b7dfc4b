"""Every public op and layer behind one signature, so that one test covers them all."""

import copy
import dataclasses
import functools

import dense
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.func import functional_call

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers import DROP_INS
from resrgat_fast.nn.pyg_layers.examples import Example, features_of, reads_edge_attr
from resrgat_fast.ops.dropout import draw_seed

RELATIONS = 3
HOPS = 3
# Of the largest error, over the largest expected value or 1.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# A half's tolerance could exceed a whole small tensor, so its error is also held to this share of
# the tensor's norm. That leaves out only gradients which are zero but for the oracle's rounding.
SHARE, ROUNDING = 0.25, 1e-12


@dataclasses.dataclass
class Edges:
    index: torch.Tensor
    type: torch.Tensor
    nodes: int


def random_edges(nodes=6, count=13):
    """Unsorted, with a loop and a repeated edge if there is room."""
    index = torch.randint(max(nodes, 1), (2, count))
    kind = torch.randint(RELATIONS, (count,))
    if count > 3:
        index[1, 0], index[:, -1], kind[-1] = index[0, 0], index[:, 1], kind[1]
    return Edges(index, kind, nodes)


class Case(nn.Module):
    """`forward(edges, edge_type, *features)` calls the product, and `expected` the oracle.

    Each feature is `[lines, width]`, with a line for each node, edge or type. A "size"
    feature only tells the number of nodes.
    """

    lines = ("node",)
    typed = False  # takes edge_type
    prepares = True  # takes a prepared graph

    def __init__(self, width, heads):
        super().__init__()
        self.width, self.heads = width, heads

    def prepare(self, edge_index, edge_type, nodes):
        return rf.Graph(edge_index, edge_type, nodes)

    def by_head(self, lines):
        return lines.unflatten(1, (self.heads, self.width // self.heads))


class SegmentSoftmax(Case):
    lines = ("edge", "size")

    def forward(self, edges, edge_type, src, nodes):
        index = edges if isinstance(edges, rf.Graph) else edges[1]
        return rf.segment_softmax(src, index, None, nodes.size(0))

    def expected(self, edge_index, edge_type, src, nodes):
        return dense.softmax(src, edge_index[1], len(nodes))


class ScatterSoftmax(SegmentSoftmax):
    prepares = False

    def forward(self, edges, edge_type, src, nodes):
        if isinstance(edges, rf.Graph):
            edges = edges.edge_index
        return rf.scatter_softmax(src.T, edges[1], dim_size=nodes.size(0)).T


class EdgeMlp(Case):
    def __init__(self, width, heads, typed=True, norm=True):
        super().__init__(width, heads)
        self.typed, self.lines = typed, ("node",) if typed else ("node", "edge")
        joined = width + (5 if typed else width)
        self.vectors = nn.Parameter(torch.randn(RELATIONS, 5)) if typed else None
        self.norm = nn.LayerNorm(joined) if norm else None
        self.a, self.b = nn.Linear(joined, width), nn.Linear(width, width)

    def forward(self, edges, edge_type, x, vectors=None):
        a, b, norm = self.a, self.b, self.norm
        norms = {} if norm is None else {"norm_weight": norm.weight, "norm_bias": norm.bias}
        vectors = self.vectors if self.typed else vectors
        weights = (a.weight, a.bias, b.weight, b.bias)
        return rf.edge_mlp(x, edges, vectors, *weights, edge_type=edge_type, **norms)

    def expected(self, edge_index, edge_type, x, vectors=None):
        x = x[edge_index[0]]
        joined = torch.cat([x, self.vectors[edge_type] if self.typed else vectors], 1)
        return x + self.b(F.celu(self.a(joined if self.norm is None else self.norm(joined))))


class SegmentAttention(Case):
    def __init__(self, width, heads, edge_key=True, dropout=0.0):
        super().__init__(width, heads)
        self.lines, self.dropout = ("node",) * 3 + ("edge",) * edge_key, dropout

    def forward(self, edges, edge_type, query, key, value, edge_key=None):
        query, key, value = self.by_head(query), self.by_head(key), self.by_head(value)
        edge_key = None if edge_key is None else self.by_head(edge_key)
        out = rf.segment_attention(
            query, key, value, edges, edge_key=edge_key, dropout=self.dropout
        )
        return out.flatten(1)

    def expected(self, edge_index, edge_type, query, key, value, edge_key=0):
        source, target = edge_index
        score = dense.dot_scores(query[target], key[source] + edge_key, self.heads)
        seed = draw_seed(query.device)
        return dense.attend(score, value[source], target, len(query), seed, self.dropout)[0]


class Sgru(Case):
    lines = ("node", "node")

    def __init__(self, width, heads, **options):
        super().__init__(width, heads)
        self.layer = rf.SGRU(width, **options)

    def forward(self, edges, edge_type, input, state):
        return self.layer(input, state)

    def expected(self, edge_index, edge_type, input, state):
        return dense.sgru(self.layer, input, state)


class Conv(Case):
    layer_type = rf.ResRGATConv

    def __init__(self, width, heads, typed=True, edge_attr=False, **options):
        super().__init__(width, heads)
        self.typed, self.lines = typed, ("node",) + ("edge",) * edge_attr
        if edge_attr:
            options["edge_dim"] = width
        relations = RELATIONS if typed else None
        self.layer = self.layer_type(width, heads=heads, num_relations=relations, **options)

    def forward(self, edges, edge_type, x, edge_attr=None):
        return self.layer(x, edges, edge_type, edge_attr)

    def expected(self, edge_index, edge_type, x, edge_attr=None):
        return dense.resrgat(self.layer, x, edge_index, edge_type, edge_attr)[0]


class Stack(Conv):
    layer_type = rf.ResRGAT

    def expected(self, edge_index, edge_type, x, edge_attr=None):
        for conv in self.layer.layers:
            for _ in range(self.layer.repeats):
                x = dense.resrgat(conv, x, edge_index, edge_type, edge_attr)[0]
        return x


class KHop(Case):
    lines, typed = ("edge", "size"), True

    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.hop_weight = nn.Parameter(torch.rand(RELATIONS, HOPS))

    def prepare(self, edge_index, edge_type, nodes):
        return rf.HopIndex(edge_index, edge_type, nodes, HOPS, num_relations=RELATIONS)

    def index(self, edges, edge_type, nodes):
        prepared = isinstance(edges, rf.HopIndex)
        return edges if prepared else self.prepare(edges, edge_type, nodes.size(0))

    def forward(self, edges, edge_type, values, nodes):
        return rf.khop_propagate(values, self.hop_weight, self.index(edges, edge_type, nodes))

    def expected(self, edge_index, edge_type, values, nodes):
        return dense.khop(values, self.hop_weight, edge_index, edge_type, len(nodes))


class KHopTypes(KHop):
    lines = ("type", "size")

    def forward(self, edges, edge_type, values, nodes):
        return rf.khop_propagate_types(values, self.hop_weight, self.index(edges, edge_type, nodes))

    def expected(self, edge_index, edge_type, values, nodes):
        return super().expected(edge_index, edge_type, values[edge_type], nodes)


class Admpe(Conv):
    prepare = KHop.prepare

    def layer_type(self, width, heads, **options):
        return rf.ADMPEConv(width, max_hops=HOPS, init_hops=[1.25, 2.75, 2.5], **options)

    def expected(self, edge_index, edge_type, x, edge_attr=None):
        layer, (source, target) = self.layer, edge_index
        weight = (layer.reach[:, None] - torch.arange(HOPS, device=x.device)).clamp(0, 1)
        values = layer.type_values[edge_type] if edge_attr is None else edge_attr
        far = layer.lin_edge(dense.khop(values, weight, edge_index, edge_type, len(x)))
        near = dense.total(layer.lin_neighbour(x[source]), target, len(x))
        return x + layer.lin_out(F.celu(layer.lin_hidden(torch.cat([x, near + far], 1))))


class Aggregate(Case):
    lines = ("node", "edge")

    def forward(self, edges, edge_type, values, edge):
        return rf.aggregate(values, edges, edge_weight=edge[:, 0], mean=True)

    def expected(self, edge_index, edge_type, values, edge):
        (source, target), weight = edge_index, edge[:, :1]
        degree = dense.total(torch.ones_like(weight), target, len(values))
        return dense.total(weight * values[source], target, len(values)) / degree.clamp(min=1)


class AggregateRectified(Aggregate):
    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.lin = nn.Linear(min(width, 3), width)

    def forward(self, edges, edge_type, values, edge):
        maps = {"edge_map": self.lin.weight, "edge_bias": self.lin.bias}
        return rf.aggregate(values, edges, "rectified", edge_attr=edge[:, :3], **maps)

    def expected(self, edge_index, edge_type, values, edge):
        messages = (values[edge_index[0]] + self.lin(edge[:, :3])).relu()
        return dense.total(messages, edge_index[1], len(values))


class AggregateGated(Case):
    lines = ("node", "node", "node", "edge")

    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.lin = nn.Linear(min(width, 3), 2 * width, bias=False)

    def forward(self, edges, edge_type, values, source_gate, target_gate, edge):
        gates = {"source_gate": source_gate, "target_gate": target_gate}
        features = {"edge_attr": edge[:, :3], "edge_map": self.lin.weight}
        return rf.aggregate(values, edges, "gated", **gates, **features)

    def expected(self, edge_index, edge_type, values, source_gate, target_gate, edge):
        (source, target), (in_gate, in_value) = edge_index, self.lin(edge[:, :3]).chunk(2, 1)
        gate = (target_gate[target] + source_gate[source] + in_gate).sigmoid()
        return dense.total(gate * (values[source] + in_value), target, len(values))


class TypedProduct(Case):
    lines, typed, prepares = ("edge",), True, False

    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.weight = nn.Parameter(torch.randn(RELATIONS, width, width) / width**0.5)

    def forward(self, edges, edge_type, x):
        return rf.typed_product(x, self.weight, edges.edge_type if edge_type is None else edge_type)

    def expected(self, edge_index, edge_type, x):
        return (x.unsqueeze(1) @ self.weight[edge_type]).squeeze(1)


def without_idle_parameters(layer):
    """PyG's `RGATConv` holds these whatever its options, and leaves one of them unset."""
    for key in ("w", "l1", "b1", "l2", "b2") if isinstance(layer, pyg.RGATConv) else ():
        zeros = torch.zeros_like(getattr(layer, key))
        delattr(layer, key)
        layer.register_buffer(key, zeros, persistent=False)
    return layer


class PygLayer(Case):
    """The oracle is PyG's own layer, with the same parameters.

    A layer that takes dictionaries gets the edges dealt out among its relations in turn, so that
    no size depends on a value.
    """

    def __init__(self, width, heads, name, edge_attr=True):
        super().__init__(width, heads)
        example = Example(getattr(rf, name), width, heads, width if edge_attr else None, RELATIONS)
        self.example, self.prepares = example, not example.takes_dictionaries
        self.lines = ("node",) + ("edge",) * (example.attr_width is not None)
        self.typed = example.typed and self.prepares
        self.layer = without_idle_parameters(example.ours())
        self.stock = [without_idle_parameters(example.stock())]

    def prepare(self, edge_index, edge_type, nodes):
        return rf.Graph(edge_index, edge_type, nodes) if self.prepares else edge_index.clone()

    def arguments(self, edges, edge_type, x, edge_attr=None):
        if self.prepares:
            return self.example.arguments(x, edges, edge_type, edge_attr)
        return self.example.dictionaries(x, [edges[:, r::RELATIONS] for r in range(RELATIONS)])

    def forward(self, edges, edge_type, x, edge_attr=None):
        return features_of(self.layer(*self.arguments(edges, edge_type, x, edge_attr)))

    def expected(self, *inputs):
        state = dict(self.layer.named_parameters())
        return features_of(functional_call(self.stock[0], state, self.arguments(*inputs)))


def having(case, **options):
    return functools.partial(case, **options)


PYG_LAYERS = [layer.__name__ for layer in DROP_INS.values()]
# One case for each public name.
PUBLIC = {
    "segment_softmax": SegmentSoftmax,
    "scatter_softmax": ScatterSoftmax,
    "edge_mlp": EdgeMlp,
    "segment_attention": SegmentAttention,
    "aggregate": Aggregate,
    "typed_product": TypedProduct,
    "SGRU": Sgru,
    "ResRGATConv": Conv,
    "ResRGAT": having(Stack, num_layers=2, edge_attr=True),
    "khop_propagate": KHop,
    "khop_propagate_types": KHopTypes,
    "ADMPEConv": having(Admpe, edge_attr=True),
    **{name: having(PygLayer, name=name) for name in PYG_LAYERS},
}
# Options that take another path.
OPTIONS = {
    "edge_mlp-per_edge": having(EdgeMlp, typed=False),
    "edge_mlp-no_norm": having(EdgeMlp, norm=False),
    "segment_attention-no_edge_key": having(SegmentAttention, edge_key=False),
    "aggregate-rectified": AggregateRectified,
    "aggregate-gated": AggregateGated,
    "ResRGATConv-untyped": having(Conv, typed=False, layer_norm=False, edge_in_key=False),
    "ResRGATConv-edge_attr": having(Conv, typed=False, edge_attr=True, self_edges=False),
    "ResRGATConv-all": having(
        Conv, edge_dim=3, value_transform=True, skip_attention=True, update="sgru"
    ),
    "ResRGAT-repeats": having(Stack, num_layers=1, repeats=2),
    "ADMPEConv-types": Admpe,
    **{
        f"{name}-bare": having(PygLayer, name=name, edge_attr=False)
        for name in PYG_LAYERS
        if reads_edge_attr(getattr(rf, name))
    },
}
DROPOUT = {
    "segment_attention-dropout": having(SegmentAttention, dropout=0.3),
    "SGRU-dropout": having(Sgru, dropout=0.3),
    "ResRGATConv-dropout": having(Conv, dropout=0.3, attention_dropout=0.2),
    "ResRGATConv-input_dropout": having(Conv, input_dropout=0.3, dropout=0.2),
    "ResRGATConv-value_dropout": having(Conv, dropout=0.3, value_transform=True),
}
CASES = PUBLIC | OPTIONS | DROPOUT
ON_EDGES = [name for name in PUBLIC if name not in ("SGRU", "typed_product")]
LAYERS = [name for name in PUBLIC if name[0].isupper()]


def each(names):
    return pytest.mark.parametrize("name", list(names))


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def assert_close(actual, expected, tolerance, what=""):
    """Takes tensors, or dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, key)
        return
    scale = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual.double().cpu(),
        expected.double().cpu(),
        rtol=0,
        atol=tolerance * scale,
        msg=lambda text: f"{what}: {text}",
    )
    if tolerance >= TOLERANCE[torch.float16] and (size := expected.double().norm()) > ROUNDING:
        share = (actual.double().cpu() - expected.double().cpu()).norm().item() / size.item()
        assert share <= SHARE, f"{what}: the error is {share:.2f} of the expected norm"


class Trial:
    """A case with inputs. `run` and `oracle` give the output and every gradient, by name."""

    def __init__(self, name, device="cpu", edges=None, dtype=torch.float64, width=6, heads=2):
        self.case = CASES.get(name, name)(width, heads)
        with torch.no_grad():  # a gain of 1 or a shift of 0 would hide mistakes
            for norm in self.case.modules():
                if isinstance(norm, nn.LayerNorm):
                    norm.weight.uniform_(0.5, 1.5)
                    norm.bias.uniform_(-0.5, 0.5)
        self.case.to(device, dtype)
        self.device, self.dtype = torch.device(device), dtype
        self.use(edges or random_edges())

    def use(self, edges):
        """Moves on to another graph, with new features."""
        self.edge_index, self.nodes = edges.index.to(self.device), edges.nodes
        self.edge_type = edges.type.to(self.device) if self.case.typed else None
        sizes = {"node": edges.nodes, "edge": edges.index.size(1), "type": RELATIONS}
        sizes["size"] = edges.nodes
        self.features = [
            torch.randn(sizes[kind], self.case.width).to(self.device, self.dtype).requires_grad_()
            for kind in self.case.lines
        ]

    def raw(self):
        return self.edge_index, self.edge_type

    def prepared(self):
        return self.case.prepare(self.edge_index, self.edge_type, self.nodes), None

    def run(self, edges=None, call=None, features=None, seed=1):
        call, features = self.case if call is None else call, features or self.features
        torch.manual_seed(seed)
        return results(call(*(edges or self.raw()), *features), self.case, features)

    def oracle(self, dtype=torch.float64, seed=1):
        case = copy.deepcopy(self.case).to(dtype)
        features = [f.detach().to(dtype).requires_grad_(f.requires_grad) for f in self.features]
        torch.manual_seed(seed)
        return results(case.expected(*self.raw(), *features), case, features, strict=False)

    def verify(self, *args, **kwargs):
        found = self.run(*args, **kwargs)
        assert found["out"].dtype == self.dtype
        assert_close(found, self.oracle(), TOLERANCE[self.dtype])
        return found

    def as_function(self):
        """A function of every feature and parameter, with one dropout mask, and its arguments."""
        edges, count = self.prepared(), len(self.features)
        parameters = dict(self.case.named_parameters())

        def function(*tensors):
            state = dict(zip(parameters, tensors[count:], strict=True))
            with torch.random.fork_rng():
                torch.manual_seed(1)
                return functional_call(self.case, state, (*edges, *tensors[:count]))

        return function, (*self.features, *parameters.values())


def results(out, case, features, strict=True):
    """If `strict`, each parameter must get a gradient. Anything else unused gets zeros."""
    leaves = {f"feature {i}": feature for i, feature in enumerate(features)}
    leaves = leaves | dict(case.named_parameters())
    leaves = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
    pattern = torch.arange(out.numel(), device=out.device).view(out.shape) * 7 % 11 - 5
    grads = torch.autograd.grad(out, list(leaves.values()), pattern.to(out) / 4, allow_unused=True)
    found = {"out": out.detach()}
    for (key, leaf), grad in zip(leaves.items(), grads, strict=True):
        optional = key.startswith("feature") or not strict
        assert grad is not None or optional, f"{key} has no gradient"
        found[key] = torch.zeros_like(leaf) if grad is None else grad
    return found

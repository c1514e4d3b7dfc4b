"""Each layer beside a twin that calls every module: the plain equations, or PyG's own layer."""

import copy
import functools

import hop_cases
import torch
import torch_geometric.nn as pyg
from cases import PYG_LAYERS, RELATIONS, assert_close, random_edges, without_idle_parameters
from torch import nn

import resrgat_fast as rf
from resrgat_fast.nn.pyg_layers.attention import AttentionDropIn
from resrgat_fast.nn.pyg_layers.examples import Example, features_of
from resrgat_fast.plain import PlainResRGAT, PlainSGRU

WIDTH, HEADS, EDGE_DIM = 6, 2, 3
ALL = {"value_transform": True, "skip_attention": True, "update": "sgru"}
REACH = {"max_hops": 3, "init_hops": [1.25, 2.75, 2.5]}
OURS = {
    "ResRGATConv": lambda: rf.ResRGATConv(WIDTH, HEADS, RELATIONS),
    "ResRGATConv-all": lambda: rf.ResRGATConv(WIDTH, HEADS, RELATIONS, EDGE_DIM, **ALL),
    "SGRU": lambda: rf.SGRU(WIDTH),
    "ADMPEConv": lambda: rf.ADMPEConv(WIDTH, RELATIONS, **REACH),
    "ADMPEConv-edge_attr": lambda: rf.ADMPEConv(WIDTH, RELATIONS, EDGE_DIM, **REACH),
}
EXAMPLES = {
    name: Example(getattr(rf, name), WIDTH, HEADS, EDGE_DIM, RELATIONS) for name in PYG_LAYERS
}
# Options that give a layer more modules.
MORE = {
    "GATConv": {"residual": True},
    "GATv2Conv": {"residual": True},
    "SAGEConv": {"project": True},
}


def stock_layer(name, **options):
    kind, *sizes = EXAMPLES[name]
    options = kind.example(*sizes) | MORE.get(name, {}) | options
    return without_idle_parameters(kind.stock(**options))


STOCK = {name: functools.partial(stock_layer, name) for name in PYG_LAYERS}
LAYERS = OURS | STOCK
LINEARS = (nn.Linear, pyg.Linear)
ATTENDING = [name for name in STOCK if issubclass(getattr(rf, name), AttentionDropIn)]


class Model(nn.Module):
    """`forward(x, edge_attr)` runs the layer on one graph. With `plain`, the equations do."""

    def __init__(self, layer, edges, plain, example=None):
        super().__init__()
        self.layer, self.edges, self.plain, self.example = layer, edges, plain, example
        width = getattr(layer, "edge_dim", None) if example is None else example.attr_width
        self.featured = width == EDGE_DIM

    def forward(self, x, edge_attr, **options):
        layer, edge_attr = self.layer, edge_attr if self.featured else None
        index, kind = self.edges.index.to(x.device), self.edges.type.to(x.device)
        if isinstance(layer, rf.SGRU):
            return (PlainSGRU(layer) if self.plain else layer)(x, x.flip(0).sin())
        if isinstance(layer, rf.ResRGATConv):
            layer = PlainResRGAT(layer) if self.plain else layer
        elif not isinstance(layer, rf.ADMPEConv):
            return features_of(layer(*self.example.arguments(x, index, kind, edge_attr), **options))
        elif self.plain:
            return hop_cases.admpe(layer, x, index, kind, edge_attr)
        return layer(x, index, kind, edge_attr, **options)


def paths(model, kinds):
    return [path for path, module in model.named_modules() if type(module) in kinds]


WITH_LINEARS = [name for name, build in LAYERS.items() if paths(build(), LINEARS)]


def as_torch_linear(module):
    """PEFT and quantisation know PyTorch's class alone."""
    outputs, inputs = module.weight.shape
    linear = nn.Linear(inputs, outputs, module.bias is not None)
    linear.weight, linear.bias = module.weight, module.bias
    return linear


class Twins:
    """Both have been called once, so each edit comes after the first call."""

    def __init__(self, name, backend, dtype=torch.float64, torch_linears=False):
        self.backend, layer, edges = backend, LAYERS[name](), random_edges()
        for path in paths(layer, [pyg.Linear] if torch_linears else []):
            layer.set_submodule(path, as_torch_linear(layer.get_submodule(path)))
        with torch.no_grad():  # a gain of 1 or a shift of 0 would hide mistakes
            for parameter in layer.parameters():
                parameter += torch.rand_like(parameter) / 5
        layer.to(backend.device, dtype)
        self.ours = rf.accelerate(Model(copy.deepcopy(layer), edges, False, EXAMPLES.get(name)))
        self.plain = Model(layer, edges, True, EXAMPLES.get(name))
        shapes = (edges.nodes, WIDTH), (len(edges.type), EDGE_DIM)
        self.inputs = [torch.randn(shape).to(backend.device, dtype) for shape in shapes]
        with torch.no_grad():
            self.before, _ = (model(*self.inputs) for model in (self.ours, self.plain))

    def edit(self, change):
        """`change(model)` may return the model to use in its place."""
        for side in ("ours", "plain"):
            torch.manual_seed(2)
            changed = change(getattr(self, side))
            if isinstance(changed, nn.Module):
                setattr(self, side, changed)

    def edit_modules(self, where, change):
        """The same, for the submodules at some paths."""

        def each(model):
            for path in where:
                changed = change(model.get_submodule(path))
                if isinstance(changed, nn.Module):
                    model.set_submodule(path, changed.to(self.inputs[0]))

        self.edit(each)

    def run(self, model, backward=True):
        """The output, the buffers, and each gradient that there is."""
        inputs = [tensor.clone().requires_grad_(backward) for tensor in self.inputs]
        inputs[1].requires_grad_(backward and model.featured)
        model.zero_grad()
        with torch.set_grad_enabled(backward):
            out = model(*inputs)
        found = {"out": out.detach()} | {key: b.clone() for key, b in model.named_buffers()}
        if backward:
            out.sin().sum().backward()
            leaves = dict(enumerate(inputs)) | dict(model.named_parameters())
            grads = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
            found |= {key: getattr(g, "full_tensor", g.clone)() for key, g in grads.items()}
        return found

    def verify(self, tolerance=1e-9, backward=True, kernels=True):
        earlier = self.backend.launched.copy()
        found = self.run(self.ours, backward)
        self.launched = self.backend.launched - earlier
        assert self.launched or self.backend.name == "reference" or not kernels
        assert_close(found, self.run(self.plain, backward), tolerance)
        return found

    def step(self):
        """Uses the gradients that `verify` left."""
        self.edit(lambda model: torch.optim.SGD(model.parameters(), 0.02).step())

    def has_changed(self, found):
        return not torch.allclose(found["out"], self.before)

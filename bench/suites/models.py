"""Whole training steps: forward, a loss, backward and Adam."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import to_torch_csr_tensor

import resrgat_fast as rf
from resrgat_fast.plain import PlainResRGAT

from ..baselines import compile_static
from ..measure import OURS, Case, Contender
from ..workloads import Loader, Workload

DEPTH = 4
EDGE_DIM = 8
RELATIONS = 12  # under `to_hetero`
LARGEST_FOR_GPS = 1000  # nodes in one graph: its attention is dense


class Stack(nn.Module):
    def __init__(self, layer: Callable[[], nn.Module], act: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.layers, self.act = nn.ModuleList(layer() for _ in range(DEPTH)), act()

    def forward(self, x: Tensor, edge_index: Tensor, **data: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.act(layer(x, edge_index, **data))
        return x


class TwoLayers(nn.Module):
    def __init__(self, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.first, self.second = layer(), layer()

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def _trains(
    family: str, model: nn.Module, call: Callable[[Any], Tensor], compiled: bool = False
) -> Contender:
    """The learning rate is 0, so that each step gives the same output and gradients to compare."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr=0.0)
    for parameter in parameters:  # so that no step's peak memory includes making Adam's state
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    run = compile_static(model) if compiled else model

    @torch.enable_grad()
    def step() -> Sequence[Tensor]:
        out = call(run)
        F.mse_loss(out, torch.ones_like(out)).backward()
        optimizer.step()
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        optimizer.zero_grad()
        return [out.detach(), *grads]

    form = "" if family == OURS else "compiled" if compiled else "eager"
    return Contender(family, form, step, compiled=compiled)


def _case(
    name: str,
    work: Workload,
    ours: nn.Module,
    baseline: tuple[str, nn.Module],
    call: Callable[[Any], Tensor],
) -> Case:
    theirs = (_trains(*baseline, call, compiled) for compiled in (False, True))
    return Case(name, work.name, work.sizes, [_trains(OURS, ours, call), *theirs])


def _against_pyg(name: str, work: Workload, model: nn.Module, call: Any) -> Case:
    model.to(work.device)
    return _case(name, work, rf.accelerate(copy.deepcopy(model)), ("PyG", model), call)


def _graph_of_node(work: Workload) -> Tensor:
    """A new graph starts at each node that no edge passes over."""
    nodes = torch.arange(work.num_nodes, device=work.device)
    low, high = work.edge_index.aminmax(dim=0)
    reach = nodes.scatter_reduce(0, low, high, "amax").cummax(0).values
    return F.pad((reach < nodes + 1).cumsum(0)[:-1], (1, 0))


def models(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    width, heads, relations = work.width, work.heads, work.num_relations
    x = work.random(work.num_nodes, width).detach()
    features = {"edge_attr": work.random(work.num_edges, EDGE_DIM).detach()}
    types, batch = {"edge_type": work.edge_type}, _graph_of_node(work)

    def on(data: dict[str, Tensor]) -> Callable[[Any], Tensor]:
        # A new tensor for each step, as from a data loader. The step's layers share one sort.
        return lambda model: model(x, work.edge_index.clone(), **data)

    def gps() -> nn.Module:
        mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        return pyg.GPSConv(width, pyg.GINEConv(mlp, edge_dim=EDGE_DIM), heads)

    gat = partial(pyg.GAT, width, width, DEPTH, heads=heads, edge_dim=EDGE_DIM)
    transformer = partial(pyg.TransformerConv, width, width // heads, heads, edge_dim=EDGE_DIM)
    stock: dict[str, tuple[Callable[[], nn.Module], dict[str, Tensor]]] = {
        "GAT": (gat, features),
        "GATv2": (partial(gat, v2=True), features),
        "Transformer": (partial(Stack, transformer), features),
        "GCN": (partial(pyg.GCN, width, width, DEPTH), {}),
        "GraphSAGE": (partial(pyg.GraphSAGE, width, width, DEPTH), {}),
        "GIN": (partial(pyg.GIN, width, width, DEPTH), {}),
        "R-GCN": (partial(Stack, partial(pyg.RGCNConv, width, width, relations)), types),
    }
    if batch.bincount().max() <= LARGEST_FOR_GPS:
        stock["GPS"] = partial(Stack, gps, nn.Identity), features | {"batch": batch}
    for case, (build, data) in stock.items():
        yield _against_pyg(case, work, build(), on(data))

    ours = Stack(partial(rf.ResRGATConv, width, heads, relations), nn.Identity).to(work.device)
    plain = copy.deepcopy(ours)
    plain.layers = nn.ModuleList(map(PlainResRGAT, plain.layers))  # type: ignore[arg-type]
    yield _case("ResRGAT", work, ours, ("plain", plain), on(types))


def adjacency(load: Loader, name: str) -> Iterator[Case]:
    """From a sparse CSR matrix, which `torch.compile` does not trace."""
    work = load(name)
    width, x = work.width, work.random(work.num_nodes, work.width).detach()
    matrix = to_torch_csr_tensor(work.edge_index.flip(0), size=work.num_nodes)
    for build in (partial(pyg.GAT, heads=work.heads), pyg.GCN, pyg.GraphSAGE, pyg.GIN):
        model = build(width, width, 2)
        label = f"sparse-{type(model).__name__}"
        case = _against_pyg(label, work, model, lambda each: each(x, matrix.clone()))
        case.contenders = [each for each in case.contenders if not each.compiled]
        yield case


def hetero(load: Loader, name: str) -> Iterator[Case]:
    """`to_hetero` over the commonest relations, each with two layers of its own."""
    work = load(name)
    width, heads = work.width, work.heads
    commonest = work.edge_type.bincount().argsort(descending=True, stable=True)[:RELATIONS]
    edges = {
        ("node", f"relation{kind}", "node"): work.edge_index[:, work.edge_type == kind]
        for kind in commonest.tolist()
    }
    x, sizes = work.random(work.num_nodes, width).detach(), ((width, width), width // heads, heads)
    layers = {
        "GAT": partial(pyg.GATConv, *sizes, add_self_loops=False),
        "GATv2": partial(pyg.GATv2Conv, *sizes, add_self_loops=False),
        "Transformer": partial(pyg.TransformerConv, *sizes),
        "GraphSAGE": partial(pyg.SAGEConv, (width, width), width),
    }
    for case, layer in layers.items():
        model = pyg.to_hetero(TwoLayers(layer), (["node"], list(edges)))
        yield _against_pyg(
            f"hetero-{case}", work, model, lambda each: each({"node": x}, edges)["node"]
        )

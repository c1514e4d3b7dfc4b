"""The whole `ADMPEConv` against its plain form, from raw edges, and with thousands of relations."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

import resrgat_fast as rf

from ..baselines import eager_and_compiled
from ..measure import OURS, Case, Contender
from ..workloads import Loader, Workload
from .hops import Bags, hops_for

RELATIONS = 5_000
REACH = 2.5


def _plain(
    layer: rf.ADMPEConv, work: Workload, spread: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """The equations in stock ops. `spread` gives `far` from the weights by type and hop."""
    source, target = work.edge_index
    hops = torch.arange(layer.max_hops, device=x.device)
    left = layer.reach.clamp(1, layer.max_hops).unsqueeze(1) - hops
    far = layer.lin_edge(spread(left.clamp(0, 1)))
    near = scatter(layer.lin_neighbour(x).index_select(0, source), target, 0, work.num_nodes)
    return x + layer.lin_out(F.celu(layer.lin_hidden(torch.cat([x, near + far], 1))))


def _case(name: str, work: Workload, max_hops: int, reach: float, edge_dim: int | None) -> Case:
    """The baselines get their index beforehand, as our first form does."""
    options = {"max_hops": max_hops, "init_hops": reach}
    layer = rf.ADMPEConv(work.width, work.num_relations, edge_dim, **options).to(work.device)  # type: ignore[arg-type]
    x = work.random(work.num_nodes, work.width)
    edge_attr = None if edge_dim is None else work.random(work.num_edges, edge_dim)
    leaves = [t for t in (x, edge_attr, *layer.parameters()) if t is not None]
    edges = work.edge_index, work.edge_type
    index = rf.HopIndex(*edges, work.num_nodes, max_hops, pairs=edge_dim is not None)
    bags, table = Bags(work, max_hops), layer.type_values

    def by_bags(weight: Tensor) -> Tensor:
        values = edge_attr if table is None else table.index_select(0, work.edge_type)
        return bags.embedding_bag(values, weight)  # type: ignore[arg-type]

    def new_edges() -> Tensor:
        return layer(x, work.edge_index.clone(), work.edge_type, edge_attr)

    contenders = [
        Contender(OURS, "prepared", lambda: layer(x, index, None, edge_attr), leaves),
        Contender(OURS, "new raw edges", new_edges, leaves),
        Contender(OURS, "the same raw edges", lambda: layer(x, *edges, edge_attr), leaves),
        *eager_and_compiled("plain", partial(_plain, layer, work, by_bags), [x], leaves),
    ]
    if table is not None and index.has_counts:
        counts = index.counts.float()

        def by_counts(weight: Tensor) -> Tensor:
            return (counts * weight[: counts.size(1)]).sum(2) @ table[: counts.size(1)]

        expert = partial(_plain, layer, work, by_counts)
        contenders += eager_and_compiled("expert", expert, [x], leaves)
    sizes = {key: value for key, value in work.sizes.items() if key != "heads"}
    sizes |= {"relations": work.num_relations, "hops": max_hops, "reach": reach}
    return Case(name, work.name, sizes, contenders)


def layer(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    max_hops = hops_for(work)
    yield _case("ADMPEConv", work, max_hops, max_hops - 0.5, None)
    yield _case("ADMPEConv-edge_attr", work, max_hops, max_hops - 0.5, work.width)


def relations(load: Loader, name: str) -> Iterator[Case]:
    """The peak memory of new raw edges includes the search."""
    work = load(name)
    types = torch.randint_like(work.edge_type, RELATIONS)
    work = dataclasses.replace(work, edge_type=types, num_relations=RELATIONS)
    max_hops = hops_for(work)
    yield _case("relations", work, max_hops, max_hops - 0.5, None)
    yield _case("relations-edge_attr", work, max_hops, max_hops - 0.5, 16)


def search(load: Loader, name: str) -> Iterator[Case]:
    """Ours alone, so unchecked: a short reach, in a layer that may learn a long one."""
    work = load(name)
    layer = rf.ADMPEConv(work.width, work.num_relations, init_hops=REACH).to(work.device)
    x = work.random(work.num_nodes, work.width)
    leaves = [x, *layer.parameters()]

    def ours(form: str, edges: Callable[[], Tensor]) -> Contender:
        return Contender(OURS, form, lambda: layer(x, edges(), work.edge_type), leaves, None)

    contenders = [
        ours("new raw edges", work.edge_index.clone),
        ours("the same raw edges", lambda: work.edge_index),
    ]
    sizes = {**work.sizes, "hops": layer.max_hops, "reach": REACH}
    yield Case("search", name, sizes, contenders)

"""The drop-ins with a weight for each relation, from raw edges.

PyG's layer competes where its memory allows. R-GCN also meets an expert's plain PyTorch.

On FB15k-237, PyG's `RGCNConv` fragments glibc's heap to over 18 GB. It needs 5 GB under
`GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0`.
"""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import resrgat_fast as rf

from ..baselines import eager_and_compiled
from ..measure import OURS, Case, Contender
from ..workloads import Loader, Workload

WIDTHS = {"fb15k237": 100, "power-law": 100, "wn18rr": 64}  # as R-GCN is run on them
LARGEST_COPY = 1e9  # bytes of one tensor of PyG's, of which it keeps several


class _SparseProduct(torch.autograd.Function):
    """Autograd would transpose the matrix again in each step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed @ grads[0], None, None


def expert_rgcn(conv: Any, work: Workload) -> Callable[[Tensor], Tensor]:
    """A sparse product into (type, target) groups, one product for each type, and `index_add`.

    All that follows from the graph is made beforehand.
    """
    (source, target), nodes = work.edge_index, work.num_nodes
    pairs, group, sizes = (work.edge_type * nodes + target).unique(True, True, True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        means = torch.sparse_coo_tensor(
            torch.stack([group, source]), 1 / sizes[group], (len(pairs), nodes)
        )
        matrices = means.to_sparse_csr(), means.t().to_sparse_csr()
    counts, targets = (
        (pairs // nodes).bincount(minlength=conv.num_relations).tolist(),
        pairs % nodes,
    )

    def forward(x: Tensor) -> Tensor:
        groups = _SparseProduct.apply(x, *matrices).split(counts)
        products = [lines @ weight for lines, weight in zip(groups, conv.weight, strict=True)]
        return torch.addmm(conv.bias, x, conv.root).index_add(0, targets, torch.cat(products))

    return forward


def _leaves(x: Tensor, layer: nn.Module) -> list[Tensor]:
    unused = ("w", "l1", "b1", "l2", "b2") if isinstance(layer, pyg.RGATConv) else ()
    return [x, *(p for name, p in layer.named_parameters() if name not in unused)]


def _fits(work: Workload, stock: nn.Module) -> bool:
    """`RGCNConv` keeps the features for each relation. The others copy a weight for each edge."""
    if type(stock) is not pyg.RGCNConv:
        return 4 * work.num_edges * work.width**2 <= LARGEST_COPY
    kept = 4 * work.num_relations * work.num_nodes * work.width
    waste = 2 if "tcache_count=0" in os.environ.get("GLIBC_TUNABLES", "") else 10
    return work.device.type != "cpu" or waste * kept <= psutil.virtual_memory().available


def _case(name: str, work: Workload, stock: nn.Module) -> Case:
    stock, x = stock.to(work.device), work.random(work.num_nodes, work.width)
    ours, edges = rf.accelerate(copy.deepcopy(stock)), (work.edge_index, work.edge_type)
    contenders = [
        # A new tensor for each call, as from a data loader, so that no cache can serve it.
        Contender(OURS, "raw edges", lambda: ours(x, edges[0].clone(), edges[1]), _leaves(x, ours)),
        Contender(OURS, "prepared", lambda: ours(x, work.graph), _leaves(x, ours)),
    ]
    if _fits(work, stock):
        contenders += eager_and_compiled("PyG", stock, (x, *edges), _leaves(x, stock))
    if name in ("RGCNConv", "FastRGCNConv"):
        expert = expert_rgcn(stock, work)
        contenders.append(Contender("expert", "prepared", lambda: expert(x), _leaves(x, stock)))
    return Case(name, work.name, work.sizes, contenders)


def _hgt_case(name: str, work: Workload, relations: int) -> Case:
    """On the edges of the largest relations."""
    largest = work.edge_type.bincount().argsort(descending=True, stable=True)[:relations]
    edges = {
        ("node", str(r), "node"): work.edge_index[:, work.edge_type == r] for r in largest.tolist()
    }
    stock = pyg.HGTConv(work.width, work.width, (["node"], [*edges]), work.heads).to(work.device)
    ours, x = rf.accelerate(copy.deepcopy(stock)), work.random(work.num_nodes, work.width)

    def on(layer: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: layer({"node": x}, edges)["node"]

    contenders = [Contender(OURS, "raw edges", lambda: on(ours)(x), _leaves(x, ours))]
    if 4 * len(edges) * x.numel() <= LARGEST_COPY / 10:  # its time grows as the square of this
        contenders += eager_and_compiled("PyG", on(stock), (x,), _leaves(x, stock))
    sizes = work.sizes | {"edges": sum(index.shape[1] for index in edges.values())}
    return Case(name, work.name, sizes, contenders)


def layers(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    work = dataclasses.replace(work, width=load.width or WIDTHS.get(name, work.width))
    width, heads, relations = work.width, work.heads, work.num_relations
    sizes, blocks = (width, width, relations), 5 if width % 5 == 0 else heads
    yield _case("RGCNConv", work, pyg.RGCNConv(*sizes))
    yield _case("RGCNConv-bases", work, pyg.RGCNConv(*sizes, num_bases=min(30, relations)))
    yield _case("RGCNConv-blocks", work, pyg.RGCNConv(*sizes, num_blocks=blocks))
    yield _case("FastRGCNConv", work, pyg.FastRGCNConv(*sizes))
    rgat = pyg.RGATConv(width, width // heads, relations, heads=heads)
    yield _case("RGATConv", work, rgat)
    for count in (6, 24):
        if count < relations:
            yield _hgt_case(f"HGTConv-{count}", work, count)
    yield _hgt_case("HGTConv", work, relations)

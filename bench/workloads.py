"""The graphs: read from a data folder, or generated in the same shapes."""

import random
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

import resrgat_fast as rf

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
IN_CHECKOUT = (EXAMPLES / "common" / "syntax_trees.py").exists()  # a wheel has no examples or tests
OWN = "graph"  # the workload of --graph
OWN_SIZES = 64, 4  # its width and heads


@dataclass
class Edges:
    """A typed graph without self edges."""

    index: np.ndarray
    type: np.ndarray
    num_nodes: int
    num_relations: int
    source: str = "generated"
    edge_dim: int | None = None  # the width of its own edge features


@dataclass
class Workload:
    """A graph on a device, with the width and heads of the layer that runs on it."""

    name: str
    source: str
    edge_index: Tensor
    edge_type: Tensor
    num_nodes: int
    num_relations: int
    width: int
    heads: int
    edge_dim: int | None = None

    @property
    def device(self) -> torch.device:
        return self.edge_index.device

    @property
    def num_edges(self) -> int:
        return self.edge_index.size(1)

    @cached_property
    def graph(self) -> rf.Graph:
        return rf.Graph(self.edge_index, self.edge_type, self.num_nodes)

    @property
    def sizes(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "nodes": self.num_nodes,
            "edges": self.num_edges,
            "width": self.width,
            "heads": self.heads,
        } | ({"edge features": self.edge_dim} if self.edge_dim else {})

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, requires_grad=True)


def _scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def _chains(data: Path | None, scale: float) -> Edges:
    nodes = np.arange(_scaled(20, scale) * 15).reshape(-1, 15)
    index = np.stack([nodes[:, :-1].ravel(), nodes[:, 1:].ravel()])
    return Edges(index, np.zeros_like(index[0]), nodes.size, 1)


def _star(data: Path | None, scale: float) -> Edges:
    leaves = np.arange(1, _scaled(1_000_000, scale) + 1)
    return Edges(np.stack([leaves, np.zeros_like(leaves)]), leaves % 4, len(leaves) + 1, 4)


def joined(index: np.ndarray, node_ptr: np.ndarray, edge_ptr: np.ndarray) -> np.ndarray:
    """An archive numbers the nodes of each of its graphs from 0."""
    return index + np.repeat(node_ptr[:-1], np.diff(edge_ptr))


def _molecules(data: Path | None, scale: float, *, file: str, count: int) -> Edges:
    count = _scaled(count, scale)
    if data is None:
        return _generate_molecules(count)
    with np.load(data / file) as archive:
        node_ptr, edge_ptr = archive["node_ptr"][: count + 1], archive["edge_ptr"][: count + 1]
        index = archive["edge_index"][:, : edge_ptr[-1]].astype(np.int64)
        types = archive["edge_type"][: edge_ptr[-1]]
    return Edges(joined(index, node_ptr, edge_ptr), types, int(node_ptr[-1]), 4, file)


def _generate_molecules(count: int) -> Edges:
    """Branched chains of about 23 atoms, with a few six-rings."""
    rng = np.random.default_rng(0)
    sizes = rng.binomial(80, 0.29, count).clip(min=2)
    atom = np.arange(sizes.sum())
    position = atom - np.repeat(sizes.cumsum() - sizes, sizes)
    back = np.minimum(rng.choice([1, 2, 3], len(atom), p=[0.75, 0.15, 0.1]), position)
    chain = np.stack([atom - back, atom])[:, position > 0]
    ring = np.stack([atom - 5, atom])[:, (position >= 5) & (rng.random(len(atom)) < 0.15)]
    bonds = np.hstack([chain, ring])
    types = rng.choice([1, 2, 3], bonds.shape[1], p=[0.74, 0.25, 0.01])
    return Edges(np.hstack([bonds, bonds[::-1]]), np.tile(types, 2), len(atom), 4)


def _syntax_trees(data: Path | None, scale: float) -> Edges:
    """Functions of 45 to 400 nodes from asyncio, which parses far faster than the whole library."""
    sys.path.append(str(EXAMPLES))  # the examples are scripts, not a package
    from common import syntax_trees

    folder = Path(sysconfig.get_path("stdlib"), "asyncio")
    trees = syntax_trees.load_source(folder, max_nodes=400, vocabulary_size=1).splits.train
    trees = [tree for tree in trees if tree.num_nodes >= 45]
    batch = Batch.from_data_list(random.Random(0).choices(trees, k=_scaled(50, scale)))
    index, types = batch.edge_index.numpy(), batch.edge_type.numpy()
    return Edges(index, types, batch.num_nodes, syntax_trees.NUM_RELATIONS, "asyncio")


def _knowledge_graph(
    data: Path | None,
    scale: float,
    *,
    file: str | None,
    nodes: int,
    triples: int,
    relations: int,
    exponent: float,
) -> Edges:
    """Triples and their inverses. Generated, a node's degree falls as its rank ** -exponent."""
    if data is not None and file is not None and scale == 1:
        with np.load(data / file) as archive:
            index, types = archive["edge_index"], archive["edge_type"].astype(np.int64)
            nodes, source = int(archive["node_ptr"][-1]), file
    else:
        rng = np.random.default_rng(0)

        def zipf(count: int, exponent: float, size: int | tuple[int, int]) -> np.ndarray:
            weight = np.arange(1, count + 1) ** -exponent
            return rng.choice(count, size, p=weight / weight.sum())

        nodes, source = _scaled(nodes, scale), "generated"
        index = rng.permutation(nodes)[zipf(nodes, exponent, (2, _scaled(triples, scale)))]
        # As in real triples, the tail says much about the relation.
        types = zipf(relations, 1.0, nodes)[index[1]]
    index, types = np.hstack([index, index[::-1]]), np.hstack([types, types + relations])
    return Edges(index, types, nodes, 2 * relations, source)


_like_wn18rr = partial(_knowledge_graph, nodes=40_943, triples=86_835, relations=11, exponent=0.51)
_like_fb15k = partial(_knowledge_graph, nodes=14_541, triples=272_115, relations=237, exponent=0.67)
_like_aifb = partial(_knowledge_graph, nodes=8_285, triples=29_043, relations=45, exponent=0.7)

# name: (builder, width, heads)
WORKLOADS: dict[str, tuple[Callable[[Path | None, float], Edges], int, int]] = {
    "chains": (_chains, 100, 2),
    "molecule": (partial(_molecules, file="zinc12k.npz", count=1), 128, 4),
    "molecules": (partial(_molecules, file="zinc12k.npz", count=128), 128, 4),
    "syntax-trees": (_syntax_trees, 300, 4),
    "wn18rr": (partial(_like_wn18rr, file="wn18rr.npz"), 128, 4),
    "fb15k237": (partial(_like_fb15k, file="fb15k237.npz"), 128, 4),
    "aifb": (partial(_like_aifb, file="aifb.npz"), 64, 4),
    "power-law": (partial(_like_fb15k, file=None), 128, 4),
    "zinc": (partial(_molecules, file="zinc12k.npz", count=12_000), 128, 4),
    "molhiv": (partial(_molecules, file="molhiv.npz", count=41_127), 128, 4),
    # At width 128 the plain layer would save over 10 GB for backward.
    "star": (_star, 32, 4),
}


@dataclass(frozen=True)
class Loader:
    """Builds workloads by name, with the command line's overrides."""

    device: torch.device
    data: Path | None = None
    scale: float = 1.0
    width: int | None = None
    heads: int | None = None
    own: Edges | None = None

    def sizes(self, name: str) -> tuple[int, int]:
        """The width and the heads."""
        width, heads = OWN_SIZES if name == OWN else WORKLOADS[name][1:]
        return self.width or width, self.heads or heads

    def __call__(self, name: str, times: int = 1) -> Workload:
        edges = self.own or WORKLOADS[name][0](self.data, self.scale * times)
        torch.manual_seed(0)
        return Workload(
            name,
            edges.source,
            torch.from_numpy(edges.index).to(self.device, torch.int64).contiguous(),
            torch.from_numpy(edges.type).to(self.device, torch.int64),
            edges.num_nodes,
            edges.num_relations,
            *self.sizes(name),
            edges.edge_dim,
        )

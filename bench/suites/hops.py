"""Building a hop index, against SciPy, and propagating over it, against PyTorch."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

import resrgat_fast as rf

from ..baselines import eager_and_compiled
from ..measure import OURS, Case, Contender
from ..workloads import Loader, Workload


def hops_for(work: Workload) -> int:
    """Ten hops span a molecule or a tree; four already reach much of a knowledge graph."""
    if work.name == "zinc":
        return 8
    spanned = "molecule", "molecules", "molhiv", "chains", "syntax-trees"
    return 10 if work.name in spanned else 4


def _shells(work: Workload, max_hops: int) -> list[sparse.csr_array]:
    """By sparse products. Shell k holds (i, j) if the shortest path from j to i has k edges."""
    source, target = work.edge_index.cpu().numpy().astype(np.int32)
    shape = (work.num_nodes, work.num_nodes)
    adjacency = sparse.csr_array((np.ones(len(source), bool), (target, source)), shape=shape)
    seen = sparse.eye_array(work.num_nodes, dtype=bool, format="csr")
    shells = [seen]
    for _ in range(max_hops - 1):
        shells.append((shells[-1] @ adjacency) > seen)
        seen = seen + shells[-1]
    return shells


def index(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    max_hops = hops_for(work)

    def ours() -> rf.HopIndex:
        return rf.HopIndex(work.edge_index, work.edge_type, work.num_nodes, max_hops)

    # Both are compared by the number of edges that reach each node at each hop.
    def our_counts(hops: rf.HopIndex) -> list[Tensor]:
        return [hops.counts.sum(dim=1).cpu()]

    def scipy_counts(shells: list[sparse.csr_array]) -> list[Tensor]:
        degree = np.bincount(work.edge_index[1].cpu().numpy(), minlength=work.num_nodes)
        return [torch.from_numpy(np.stack([shell @ degree for shell in shells], axis=1))]

    contenders = [
        Contender(OURS, "", ours, results=our_counts, memory=False),
        Contender("SciPy", "", lambda: _shells(work, max_hops), results=scipy_counts, memory=False),
    ]
    sizes = {key: work.sizes[key] for key in ("source", "nodes", "edges")}
    sizes |= {"hops": max_hops, "pairs": ours().num_pairs}
    yield Case("hop_index", name, sizes, contenders, tolerance=0.0)


class Bags:
    """The index of the PyTorch baselines, which first sum the edges of each (target, type) slot.

    An entry says that a slot reaches a node at some hop. Entries are sorted by node.
    """

    def __init__(self, work: Workload, max_hops: int) -> None:
        relations = work.num_relations
        keys = (work.edge_index[1] * relations + work.edge_type).cpu().numpy()
        slots, slot_of_edge = np.unique(keys, return_inverse=True)
        self.num_nodes, self.num_slots = work.num_nodes, len(slots)
        slots_of_node = sparse.csr_array(
            (np.ones(len(slots), int), (slots // relations, np.arange(len(slots)))),
            shape=(self.num_nodes, self.num_slots),
        )
        shells = enumerate(_shells(work, max_hops), start=1)
        hops = sum(hop * shell for hop, shell in shells) @ slots_of_node
        hops.sort_indices()

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(work.device, torch.int64)

        self.slot_of_edge, self.offsets = tensor(slot_of_edge), tensor(hops.indptr[:-1])
        self.slot, self.node = tensor(hops.indices), tensor(hops.tocoo().row)
        self.weight_id = tensor(slots[hops.indices] % relations * max_hops + hops.data - 1)

    def _terms(self, edge_values: Tensor, hop_weight: Tensor) -> tuple[Tensor, Tensor]:
        sums = edge_values.new_zeros(self.num_slots, edge_values.size(1))
        sums = sums.index_add(0, self.slot_of_edge, edge_values)
        return sums, hop_weight.flatten().index_select(0, self.weight_id)

    def embedding_bag(self, edge_values: Tensor, hop_weight: Tensor) -> Tensor:
        sums, weight = self._terms(edge_values, hop_weight)
        return F.embedding_bag(self.slot, sums, self.offsets, mode="sum", per_sample_weights=weight)

    def index_add(self, edge_values: Tensor, hop_weight: Tensor) -> Tensor:
        sums, weight = self._terms(edge_values, hop_weight)
        out = sums.new_zeros(self.num_nodes, sums.size(1))
        return out.index_add(0, self.node, weight[:, None] * sums.index_select(0, self.slot))


def propagate(load: Loader, name: str) -> Iterator[Case]:
    work = load(name)
    max_hops = hops_for(work)
    bags = Bags(work, max_hops)
    hops = rf.HopIndex(work.edge_index, work.edge_type, work.num_nodes, max_hops)
    sizes = {**work.sizes, "hops": max_hops, "pairs": hops.num_pairs}
    weight = work.random(work.num_relations, max_hops)

    values = work.random(work.num_edges, work.width)
    leaves = [values, weight]
    contenders = [
        Contender(OURS, "", lambda: rf.khop_propagate(values, weight, hops), leaves),
        Contender("embedding_bag", "", lambda: bags.embedding_bag(values, weight), leaves),
        *eager_and_compiled("index_add", bags.index_add, leaves, leaves),
    ]
    yield Case("khop_propagate", name, sizes, contenders)

    table = work.random(work.num_relations, work.width)
    leaves = [table, weight]

    def by_edge() -> Tensor:
        return bags.embedding_bag(table.index_select(0, work.edge_type), weight)

    contenders = [
        Contender(OURS, "", lambda: rf.khop_propagate_types(table, weight, hops), leaves),
        Contender("embedding_bag", "", by_edge, leaves),
    ]
    yield Case("khop_propagate_types", name, sizes, contenders)

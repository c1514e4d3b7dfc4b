"""Graph MLP-Mixer (He et al., 2022): a GNN on overlapping patches, then a mixer across them."""

from argparse import Namespace
from typing import Any

import numpy as np
import pymetis
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

from common.embedding import FeatureEmbedding
from common.gps import WALK_LENGTH, add_admpe, adjacency, gine, return_probabilities, walk_encoder
from common.molecule_model import readout_mlp


class PatchedGraph(Data):
    """A molecule with a copy of each atom and bond for every patch that holds it."""

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        sizes = {
            "copy_node": self.x,
            "copy_patch": self.patch_walks,
            "copy_bond": self.edge_attr,
            "copy_edge_index": self.copy_node,
        }
        return len(sizes[key]) if key in sizes else super().__inc__(key, value, *args, **kwargs)


def add_patches(graph: Data, num_patches: int) -> PatchedGraph:
    """Cuts a molecule with METIS, and grows each part by one hop. Some patches may be empty."""
    matrix = adjacency(graph)
    part = np.arange(len(matrix))
    if len(matrix) > num_patches:
        neighbours = [row.nonzero()[0].tolist() for row in matrix]
        part = np.asarray(pymetis.part_graph(num_patches, adjacency=neighbours)[1])
    core = part == np.arange(num_patches)[:, None]
    member = core | (core @ matrix > 0)  # [patches, atoms]

    patch, node = member.nonzero()
    copy = member.cumsum().reshape(member.shape) - 1
    ends = graph.edge_index.numpy()
    bond_patch, bond = member[:, ends].all(1).nonzero()
    shared_atoms = member.astype(np.float32) @ member.T
    return PatchedGraph(
        **graph.to_dict(),
        walks=return_probabilities(matrix),
        patch_walks=return_probabilities(shared_atoms),
        copy_node=torch.tensor(node),
        copy_patch=torch.tensor(patch),
        copy_bond=torch.tensor(bond),
        copy_edge_index=torch.tensor(copy[bond_patch, ends[:, bond]]),
    )


class Unchanged(nn.Module):
    """As ADMPE's `conv`, this makes it add only the propagated edges to the node states."""

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return x


class PatchLayer(nn.Module):
    def __init__(self, num_relations: int, args: Namespace) -> None:
        super().__init__()
        self.admpe = add_admpe(Unchanged(), num_relations, args) if args.admpe else None
        self.lin_patch = nn.Linear(args.width, args.width)
        self.conv = gine(args.width)
        self.norm = nn.BatchNorm1d(args.width)
        self.dropout = nn.Dropout(args.dropout)

    def forward(self, copies: Tensor, bonds: Tensor, batch: Batch) -> Tensor:
        patches = F.relu(self.lin_patch(scatter(copies, batch.copy_patch, reduce="mean")))
        copies = copies + patches.index_select(0, batch.copy_patch)
        atoms = scatter(copies, batch.copy_node, reduce="mean")
        if self.admpe is not None:  # on the whole molecule: a patch is smaller than the reach
            atoms = self.admpe(atoms, batch.graph)
        copies = atoms.index_select(0, batch.copy_node)
        update = self.norm(self.conv(copies, batch.copy_edge_index, bonds))
        return copies + self.dropout(F.relu(update))


def _mlp(size: int, hidden: int, dropout: float) -> nn.Module:
    layers = [nn.Linear(size, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, size)]
    return nn.Sequential(*layers)


class MixerBlock(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.patch_norm, self.channel_norm = nn.LayerNorm(args.width), nn.LayerNorm(args.width)
        self.mix_patches = _mlp(args.patches, args.width // 2, args.dropout)
        self.mix_channels = _mlp(args.width, 4 * args.width, args.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix_patches(self.patch_norm(x).mT).mT
        return x + self.mix_channels(self.channel_norm(x))


class GraphMixer(nn.Module):
    def __init__(self, atom_sizes: list[int], bond_sizes: list[int], args: Namespace) -> None:
        super().__init__()
        self.embed_atoms = FeatureEmbedding(atom_sizes, args.width)
        self.embed_bonds = FeatureEmbedding(bond_sizes, args.width)
        self.embed_walks = walk_encoder(args.width)
        self.embed_patch_walks = nn.Linear(WALK_LENGTH, args.width)
        self.layers = nn.ModuleList(PatchLayer(bond_sizes[0], args) for _ in range(args.layers))
        blocks = (MixerBlock(args) for _ in range(args.layers))
        self.sums = args.pool == "sum"  # a last norm would undo what a sum knows of sizes
        self.mixer = nn.Sequential(
            *blocks, nn.Identity() if self.sums else nn.LayerNorm(args.width)
        )
        self.shuffles = args.shuffle_patches
        self.head = readout_mlp(args.width)

    def forward(self, batch: Batch) -> Tensor:
        atoms = self.embed_atoms(batch.x) + self.embed_walks(batch.walks)
        copies = atoms.index_select(0, batch.copy_node)
        bonds = self.embed_bonds(batch.edge_attr).index_select(0, batch.copy_bond)
        for layer in self.layers:
            copies = layer(copies, bonds, batch)

        if self.sums:  # each atom counts once, however many patches hold it
            copies = copies / batch.copy_node.bincount()[batch.copy_node].unsqueeze(1)
        pool = "sum" if self.sums else "mean"
        patches = scatter(copies, batch.copy_patch, 0, len(batch.patch_walks), pool)
        patches = patches + self.embed_patch_walks(batch.patch_walks)
        patches = patches.unflatten(0, (batch.num_graphs, -1))
        # A walk can stay on any patch that is not empty.
        filled = (batch.patch_walks[:, 0] > 0).view(batch.num_graphs, -1, 1)
        if self.shuffles and self.training:
            order = torch.rand_like(filled, dtype=torch.float32).argsort(1)
            patches, filled = patches.take_along_dim(order, 1), filled.take_along_dim(order, 1)
        total = (self.mixer(patches) * filled).sum(1)
        return self.head(total if self.sums else total / filled.sum(1))

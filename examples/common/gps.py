"""GPS (Rampášek et al., 2022) from PyG's GPSConv, with or without ADMPE in its local branch."""

from argparse import Namespace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GPSConv

import resrgat_fast as rf
from common.embedding import FeatureEmbedding

WALK_LENGTH = 16


def adjacency(graph: Data) -> np.ndarray:
    matrix = np.zeros((graph.num_nodes, graph.num_nodes), dtype=np.float32)
    matrix[tuple(graph.edge_index.numpy())] = 1
    return matrix


def return_probabilities(matrix: np.ndarray) -> Tensor:
    """The random-walk encoding: how likely a walk is to be back at its start after each step."""
    step = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    walks = accumulate([step] * WALK_LENGTH, np.matmul)
    return torch.from_numpy(np.stack([walk.diagonal() for walk in walks], axis=1))


def add_walks(graph: Data) -> Data:
    graph.walks = return_probabilities(adjacency(graph))
    return graph


def walk_encoder(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(WALK_LENGTH), nn.Linear(WALK_LENGTH, width))


def gine(width: int) -> rf.GINEConv:
    return rf.GINEConv(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)))


def add_admpe(conv: nn.Module, num_relations: int, args: Namespace) -> nn.Module:
    return rf.ADMPEConv(args.width, num_relations, max_hops=args.max_hops, conv=conv)


class GPSEncoder(nn.Module):
    def __init__(self, bond_sizes: list[int], args: Namespace) -> None:
        super().__init__()
        self.admpe = args.admpe
        self.embed_walks = walk_encoder(args.width)
        self.embed_bonds = FeatureEmbedding(bond_sizes, args.width)
        self.layers = nn.ModuleList()
        for _ in range(args.layers):
            local: nn.Module = gine(args.width)
            local = add_admpe(local, bond_sizes[0], args) if args.admpe else local
            self.layers.append(GPSConv(args.width, local, args.heads, args.dropout))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.embed_walks(batch.walks)
        bonds = self.embed_bonds(batch.edge_attr)
        edges = batch.graph if self.admpe else batch.edge_index
        for layer in self.layers:
            x = layer(x, edges, batch.batch, edge_attr=bonds)
        return x

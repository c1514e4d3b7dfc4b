"""One step of each network that the ResRGAT paper compares with.

All have the form `layer(x, edge_index, edge_type)`. They are built from the drop-ins for PyG's
layers, so details differ from the paper's DGL versions.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import add_self_loops, scatter

import resrgat_fast as rf


class RGCN(nn.Module):
    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.conv = rf.RGCNConv(width, width, num_relations)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return F.relu(self.conv(x, edge_index, edge_type))


class GGNN(nn.Module):
    """PyG's GatedGraphConv, with a matrix for each relation where that has one for all."""

    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.conv = rf.RGCNConv(
            width, width, num_relations, aggr="add", root_weight=False, bias=False
        )
        self.gru = nn.GRUCell(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.gru(self.conv(x, edge_index, edge_type), x)


class RGAT(nn.Module):
    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.self_type = num_relations
        self.conv = rf.RGATConv(width, width // heads, num_relations + 1, heads=heads)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return F.relu(self.conv(x, *add_self_loops(edge_index, edge_type, self.self_type, len(x))))


class GatedGCN(nn.Module):
    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.relations = nn.Embedding(num_relations, width)
        self.conv = rf.ResGatedGraphConv(width, width, edge_dim=width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return x + F.relu(self.norm(self.conv(x, edge_index, self.relations(edge_type))))


class RelationalTransformer(nn.Module):
    """Section 4.4: a transformer block that attends to the messages leaky_relu(h_u + a_r)."""

    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.heads, self.self_type = heads, num_relations
        self.relations = nn.Embedding(num_relations + 1, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        (source, target), edge_type = add_self_loops(edge_index, edge_type, self.self_type, len(x))
        message = F.leaky_relu(x.index_select(0, source) + self.relations(edge_type))
        query, key, value = (
            rows.unflatten(1, (self.heads, -1))
            for rows in (self.query(x), self.key(message), self.value(message))
        )
        # Keys and values belong to edges here, so each edge is its own source.
        edges = torch.stack([torch.arange(len(target), device=x.device), target])
        attended = cast(Tensor, rf.segment_attention(query, key, value, edges))
        x = self.attention_norm(x + self.out(attended.flatten(1)))
        return self.mlp_norm(x + self.mlp(x))


class BareGRU(nn.Module):
    """An update with no message function: its input is the sum of the neighbours' states."""

    def __init__(self, width: int, heads: int, num_relations: int) -> None:
        super().__init__()
        self.cell = self.make_cell(width)

    def make_cell(self, width: int) -> nn.Module:
        return nn.GRUCell(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        source, target = edge_index
        return self.cell(scatter(x.index_select(0, source), target, dim_size=len(x)), x)


class BareSGRU(BareGRU):
    def make_cell(self, width: int) -> nn.Module:
        return rf.SGRU(width)

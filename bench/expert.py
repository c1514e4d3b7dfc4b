"""The layer in plain PyTorch after the algebra: what is left for the kernels to beat."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax

import resrgat_fast as rf

from .workloads import Workload


class ExpertResRGAT(nn.Module):
    """A `ResRGATConv` with default options, on one graph that is prepared beforehand.

    The first linear layer runs on nodes and relations, and messages and keys have one row for
    each distinct (source, relation) pair.
    """

    def __init__(self, conv: rf.ResRGATConv, work: Workload) -> None:
        super().__init__()
        self.conv = conv
        loops = torch.arange(work.num_nodes, device=work.device)
        source, self.target = torch.cat([work.edge_index, loops.expand(2, -1)], dim=1)
        types = torch.cat([work.edge_type, torch.full_like(loops, work.num_relations)])
        num_types = work.num_relations + 1
        pairs, self.row_of_edge = torch.unique(source * num_types + types, return_inverse=True)
        self.source_of_row, self.type_of_row = pairs // num_types, pairs % num_types

    def forward(self, x: Tensor) -> Tensor:
        conv, width = self.conv, x.size(1)
        assert conv.norm is not None
        assert conv.relation_vectors is not None and conv.self_vector is not None
        heads = (conv.heads, width // conv.heads)
        table = torch.cat([conv.relation_vectors, conv.self_vector[None]])

        def rows(of_node: Tensor, of_type: Tensor) -> Tensor:
            by_source = of_node.index_select(0, self.source_of_row)
            return by_source + of_type.index_select(0, self.type_of_row)

        weight = conv.lin_a.weight * conv.norm.weight
        weight = weight - weight.mean(dim=1, keepdim=True)
        bias = conv.lin_a(conv.norm.bias)
        share = width / weight.size(1)
        var_x, mean_x = torch.var_mean(x, dim=1, correction=0, keepdim=True)
        var_a, mean_a = torch.var_mean(table, dim=1, correction=0, keepdim=True)
        var = rows(share * var_x, (1 - share) * var_a)
        var = var + share * (1 - share) * rows(mean_x, -mean_a).square()
        hidden = rows(F.linear(x, weight[:, :width]), F.linear(table, weight[:, width:]))
        hidden = F.celu(torch.addcmul(bias, hidden, (var + conv.norm.eps).rsqrt()))
        message = x.index_select(0, self.source_of_row) + conv.lin_b(hidden)

        key_of_type = F.linear(table, conv.lin_key.weight[:, width:])
        key = F.linear(message, conv.lin_key.weight[:, :width])
        key = key + key_of_type.index_select(0, self.type_of_row)
        key = key.index_select(0, self.row_of_edge).unflatten(1, heads)
        query = conv.lin_query(x).index_select(0, self.target).unflatten(1, heads)
        score = (query * key).sum(dim=-1) / math.sqrt(heads[1])
        alpha = softmax(score, self.target, num_nodes=x.size(0))
        value = message.index_select(0, self.row_of_edge).unflatten(1, heads)
        weighted = (alpha.unsqueeze(-1) * value).flatten(1)
        return scatter(weighted, self.target, dim=0, dim_size=x.size(0))

"""The ResRGAT equations as written, in plain PyG: the baseline for every speed-up."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax

from .nn.resrgat import ResRGATConv
from .nn.sgru import SGRU


def _sgru(sgru: SGRU, inputs: Tensor, state: Tensor) -> Tensor:
    both = sgru.gate_norm(torch.cat([inputs, state], dim=-1))
    gates = sgru.lin_gates(F.dropout(both, sgru.dropout, sgru.training))
    reset_inputs, reset_state, *mix = gates.chunk(5, dim=-1)
    both = torch.cat([inputs * reset_inputs.sigmoid(), state * reset_state.sigmoid()], dim=-1)
    both = F.dropout(sgru.update_norm(both), sgru.dropout, sgru.training)
    update = sgru.lin_update(both).tanh()
    # Not `unbind` on the softmax: Inductor (torch 2.14, CPU) gets that form's gradient wrong.
    return (torch.stack(mix).softmax(dim=0) * torch.stack([inputs, state, update])).sum(dim=0)


class PlainSGRU(nn.Module):
    """Runs an `SGRU`'s parameters through stock PyTorch ops."""

    def __init__(self, sgru: SGRU) -> None:
        super().__init__()
        self.sgru = sgru

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        return _sgru(self.sgru, inputs, state)


class PlainResRGAT(nn.Module):
    """Runs a `ResRGATConv`'s parameters with one row per edge and no kernel of ours.

    It shares the layer's parameters and its training mode. Its dropout masks are PyTorch's, so
    with dropout the two agree in distribution only.
    """

    def __init__(self, conv: ResRGATConv) -> None:
        super().__init__()
        self.conv = conv

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        conv = self.conv
        x_source, x_target = (x, x) if isinstance(x, Tensor) else x
        num_targets = x_target.size(0)
        heads = (conv.heads, conv.channels // conv.heads)

        source, target = edge_index
        edge_vector = self._edge_vectors(source.size(0), edge_type, edge_attr)
        if conv.self_edges and conv.self_vector is not None:
            loops = torch.arange(num_targets, device=target.device)
            if x_source is x_target:
                source = torch.cat([source, loops])
            else:
                source = torch.cat([source, loops + x_source.size(0)])
                x_source = torch.cat([x_source, x_target])
            target = torch.cat([target, loops])
            edge_vector = torch.cat([edge_vector, conv.self_vector.expand(num_targets, -1)])

        x_edge = x_source.index_select(0, source)
        hidden = torch.cat([x_edge, edge_vector], dim=-1)
        hidden = F.dropout(hidden, conv.input_dropout, conv.training)
        if conv.norm is not None:
            hidden = conv.norm(hidden)
        hidden = conv.lin_b(F.celu(conv.lin_a(hidden)))
        message = x_edge + F.dropout(hidden, conv.dropout, conv.training)

        key = torch.cat([message, edge_vector], dim=-1) if conv.edge_in_key else message
        key = conv.lin_key(key).unflatten(-1, heads)
        query = conv.lin_query(x_target).index_select(0, target).unflatten(-1, heads)
        score = (query * key).sum(dim=-1) / math.sqrt(heads[1])
        alpha = softmax(score, target, num_nodes=num_targets)
        alpha = F.dropout(alpha, conv.attention_dropout, conv.training)

        value = message if conv.lin_value is None else conv.lin_value(message)
        weighted = alpha.unsqueeze(-1) * value.unflatten(-1, heads)
        out = scatter(weighted.flatten(1), target, dim=0, dim_size=num_targets)

        if conv.skip_norm is not None:
            out = conv.skip_norm(out + x_target)
        if type(conv.sgru) is SGRU:
            return _sgru(conv.sgru, out, x_target)
        return out if conv.sgru is None else conv.sgru(out, x_target)

    def _edge_vectors(
        self, num_edges: int, edge_type: Tensor | None, edge_attr: Tensor | None
    ) -> Tensor:
        table = self.conv.relation_vectors
        if table is None:
            if edge_attr is None:
                raise ValueError("a layer with edge_dim and no num_relations needs edge_attr")
            return edge_attr
        if self.conv.num_relations is None:
            rows = table.expand(num_edges, -1)
        elif edge_type is None:
            raise ValueError("a layer with num_relations needs edge_type")
        else:
            rows = table.index_select(0, edge_type)
        return rows if edge_attr is None else rows + edge_attr

"""The equations as written, on a masked `[targets, edges]` matrix.

Nothing here sorts, folds or scatters, and only the dropout mask is shared with the product.
"""

import torch
import torch.nn.functional as F

from resrgat_fast.ops.dropout import draw_seed
from resrgat_fast.reference import dropout as streams
from resrgat_fast.reference.dropout import drop


def incidence(target, size):
    return torch.arange(size, device=target.device)[:, None] == target


def softmax(score, target, size):
    """Of `[E, C]` scores."""
    mask = incidence(target, size)[:, :, None]
    outside = torch.where(mask.any(1, keepdim=True), -torch.inf, 0.0)  # no row of -inf alone
    return torch.where(mask, score, outside).softmax(1).where(mask, 0).sum(0)


def total(values, target, size):
    """Of `[E, C]` values."""
    return values.where(incidence(target, size)[:, :, None], 0).sum(1)


def attend(score, value, target, size, seed=None, dropout=0.0):
    """`[E, H]` scores and `[E, H V]` values. Also returns the weights, after dropout."""
    alpha = drop(softmax(score, target, size), seed, dropout, streams.ATTENTION_STREAM)
    weighted = alpha.repeat_interleave(value.size(1) // score.size(1), 1) * value
    return total(weighted, target, size), alpha


def dot_scores(query, key, heads):
    width = query.size(1) // heads
    return (query * key).unflatten(1, (heads, width)).sum(2) / width**0.5


def sgru(unit, i, h):
    dropout = unit.dropout * unit.training
    seed = draw_seed(i.device) if dropout else None
    joined = drop(unit.gate_norm(torch.cat([i, h], 1)), seed, dropout, streams.GATE_STREAM)
    r_i, r_h, *gates = unit.lin_gates(joined).chunk(5, 1)
    joined = unit.update_norm(torch.cat([i * r_i.sigmoid(), h * r_h.sigmoid()], 1))
    u = unit.lin_update(drop(joined, seed, dropout, streams.UPDATE_STREAM)).tanh()
    w_i, w_h, w_u = torch.stack(gates).softmax(0)
    return w_i * i + w_h * h + w_u * u


def resrgat(conv, x, edge_index, edge_type=None, edge_attr=None):
    """Returns the output and the attention weights."""
    x_source, x_target = x if isinstance(x, tuple) else (x, x)
    (source, target), size = edge_index, len(x_target)
    rates = [p * conv.training for p in (conv.input_dropout, conv.dropout, conv.attention_dropout)]
    seed = draw_seed(x_target.device) if any(rates) else None

    x_u, a = x_source[source], 0 if edge_attr is None else edge_attr
    if conv.relation_vectors is not None:
        a = a + conv.relation_vectors[source * 0 if edge_type is None else edge_type]
    if conv.self_edges:
        x_u, a = torch.cat([x_u, x_target]), torch.cat([a, conv.self_vector.expand(size, -1)])
        target = torch.cat([target, torch.arange(size, device=target.device)])
    joined = drop(torch.cat([x_u, a], 1), seed, rates[0], streams.INPUT_STREAM)
    z = F.celu(conv.lin_a(joined if conv.norm is None else conv.norm(joined)))
    m = x_u + drop(conv.lin_b(z), seed, rates[1], streams.MESSAGE_STREAM)
    key = conv.lin_key(torch.cat([m, a], 1) if conv.edge_in_key else m)
    score = dot_scores(conv.lin_query(x_target)[target], key, conv.heads)
    value = m if conv.lin_value is None else conv.lin_value(m)
    out, alpha = attend(score, value, target, size, seed, rates[2])
    if conv.skip_norm is not None:
        out = conv.skip_norm(out + x_target)
    return (out if conv.sgru is None else sgru(conv.sgru, out, x_target)), alpha


def khop(values, hop_weight, edge_index, edge_type, size):
    """By powers of the adjacency matrix."""
    leaves, enters = (incidence(ids, size).double() for ids in edge_index)
    step, reached, out = enters @ leaves.T, enters * 0, 0
    for weight in hop_weight.T:
        first = ((enters > 0) & (reached == 0))[:, :, None]
        out = out + (weight[edge_type, None] * values).where(first, 0).sum(1)
        reached, enters = reached + enters, step @ enters
    return out

"""Attention over the edges into each target."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import PER_ROW
from ..signatures import ADDITIVE, ATTENTION_STREAM, MESSAGE_STREAM, PROJECTED, Attention
from .dropout import drop
from .edges import edge_list, message_lines, sum_by
from .segment_softmax import softmax_by


def segment_attention(inputs: Attention) -> tuple[Tensor, ...]:
    """`out_v^h = sum over edges e into v of dropout(softmax(score)_e^h) value_e^h`.

    With `k` the edge's key and `a` its line of `edge_key`, a head's score is

        DOT        scale * <q^h, k^h + a^h>
        PROJECTED  scale * <q^h, (weight k)^h + a^h>
        ADDITIVE   <weight^h, leaky_relu(q^h + k^h + a^h)>

    With `residual`, `k` is `residual[source] + message_dropout(key)`. The weights, if asked for,
    are `[edges + self edges, H]`, before dropout, and 0 on dropped loops.
    """
    view, heads = inputs.view, inputs.heads
    source, target, line = edge_list(inputs.graph, view)

    def by_head(lines: Tensor) -> Tensor:
        return lines.unflatten(1, (heads, lines.size(1) // heads))

    key = inputs.key.index_select(0, line)
    if inputs.residual is not None:
        key = drop(key, inputs.seed, inputs.message_dropout, MESSAGE_STREAM)
        key = key + inputs.residual.index_select(0, source)
    value = key if inputs.value is None else inputs.value.index_select(0, line)
    if inputs.score == PROJECTED:
        assert inputs.weight is not None
        key = key @ inputs.weight.T
    if inputs.edge_key is not None:
        table = message_lines(inputs.graph, view, inputs.edge_key.size(0)).table
        table = table.index_select(0, line) if view.lines == PER_ROW else table
        edge_key = inputs.edge_key.index_select(0, table)
        key = key + edge_key
        value = value + edge_key if inputs.edge_in_value else value

    query = inputs.query.index_select(0, target)
    if inputs.score == ADDITIVE:
        assert inputs.weight is not None
        score = (by_head(F.leaky_relu(query + key, inputs.scale)) * inputs.weight).sum(2)
    else:
        score = by_head(query * key).sum(2) * inputs.scale
    if view.drop_loops:
        stored = torch.arange(source.size(0), device=source.device) < view.num_edges
        loop = (stored & (source == target)).unsqueeze(1)
        score, value = score.masked_fill(loop, -torch.inf), value.masked_fill(loop, 0)
    weights = softmax_by(score, target, view.num_targets)
    kept = drop(weights, inputs.seed, inputs.dropout, ATTENTION_STREAM)
    out = sum_by((kept.unsqueeze(2) * by_head(value)).flatten(1), target, view.num_targets)
    return (out, weights) if inputs.return_weights else (out,)

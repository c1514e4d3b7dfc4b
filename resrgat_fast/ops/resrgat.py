"""A ResRGAT layer as one autograd node."""

import torch

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.fold import Folded
from ..reference.project import Project
from ..reference.resrgat import ResRgat
from ..reference.resrgat import resrgat as reference
from . import edge_mlp, fold, segment_attention
from .op import Op, Tensors
from .project import divide

_NEED_NO_FOLD = {"x", "weight_b", "bias_b", "weight_value"}
_FROZEN = Folded(*[None] * 6)  # type: ignore[arg-type]


def forward(by: Launchers, inputs: ResRgat) -> Tensors:
    x = inputs.x
    folded = fold.forward(by, inputs.fold())
    projected = folded.node_weight.new_empty(x.shape[0], 2 * x.shape[1])
    parts = (node_hidden, query), _ = divide(by, projected, 2)
    by.project.forward(Project(x, folded.node_weight, None), parts)
    (messages,) = edge_mlp.forward(by, inputs.edge_mlp(folded, node_hidden))
    attention = inputs.attention(query, messages, folded.key_weight, folded.edge_key)
    (out,) = segment_attention.forward(by, attention)
    return out, projected, messages, *folded


def backward(
    by: Launchers, inputs: ResRgat, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    projected, messages, folded = kept[0], kept[1], Folded(*kept[2:])
    (node_hidden, query), _ = divide(by, projected, 2)
    d_parts = (d_node_hidden, d_query), _ = divide(by, torch.empty_like(projected), 2)
    d_x, d_messages, d_folded = into.get("x"), torch.empty_like(messages), _FROZEN
    if not into.keys() <= _NEED_NO_FOLD:
        d_folded = Folded(*[t if t is None else torch.empty_like(t) for t in folded])  # type: ignore[arg-type]
    d_residual = torch.empty_like(d_x) if inputs.dropout and d_x is not None else None

    attention = inputs.attention(query, messages, folded.key_weight, folded.edge_key)
    from_attention = {
        "query": d_query,
        "key": d_messages,
        "weight": d_folded.key_weight,
        "edge_key": d_folded.edge_key,
        "residual": d_residual,
        "value_weight": into.get("weight_value"),
    }
    later: Gradients = {}
    if by.reads_strided and d_folded.edge_key is not None:  # on a GPU, two launches fewer
        terms = from_attention["edge_key_terms"] = folded.bias.new_empty(messages.shape)
        later = {"edge_key_terms": terms, "edge_key": from_attention.pop("edge_key")}
    segment_attention.backward(by, attention, (), grads, from_attention)

    from_mlp = {
        "x": d_x,
        "node_hidden": d_node_hidden,
        "edge_hidden": d_folded.edge_hidden,
        "edge_moments": d_folded.edge_moments,
        "bias_a": d_folded.bias,
        "weight_b": into.get("weight_b"),
        "bias_b": into.get("bias_b"),
    }
    by.edge_mlp.backward(inputs.edge_mlp(folded, node_hidden), d_messages, from_mlp | later)
    if d_x is not None and d_residual is not None:
        d_x.add_(d_residual)

    from_project = {"x": d_x, "weight": d_folded.node_weight}
    by.project.backward(Project(inputs.x, folded.node_weight, None), d_parts, from_project, True)
    if d_folded is not _FROZEN:
        by.fold.backward(inputs.fold(), d_folded, into)


resrgat = Op("resrgat", ResRgat, reference, forward, backward, keeps=8)

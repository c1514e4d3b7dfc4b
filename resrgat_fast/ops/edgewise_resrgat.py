"""A ResRGAT layer with a message for each edge, as one autograd node.

Backward computes the messages again, unless a mask or wide vectors make their first layer costly.
"""

import torch
from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.replay import repeated
from ..reference.edgewise_resrgat import EdgewiseResRgat
from ..reference.edgewise_resrgat import edgewise_resrgat as reference
from ..reference.fold import Folded, unit_vectors
from ..reference.project import Project
from . import edgewise_mlp, fold, segment_attention
from .op import Op, Tensors
from .project import divide

_READ_BY_MLP = ("x", "weight_b", "bias_b", "table", "edge_attr", "self_vector")
_NEED_NO_FOLD = {*_READ_BY_MLP, "weight_value"}


def _projection(inputs: EdgewiseResRgat, folded: Folded) -> Project:
    weight = inputs.maps_of_nodes(folded.node_weight)
    return Project(inputs.x, weight, None, 1 if inputs.input_dropout else 2)


def forward(by: Launchers, inputs: EdgewiseResRgat) -> Tensors:
    units = repeated(unit_vectors, inputs.weight_a)
    folded = fold.forward(by, inputs.fold(units))
    projection = _projection(inputs, folded)
    projected = folded.node_weight.new_empty(inputs.x.shape[0], projection.weight.shape[0])
    divided = parts, _ = divide(by, projected, projection.maps)
    by.project.forward(projection, divided)
    lines = edgewise_mlp.forward(by, inputs.mlp(folded, parts))
    (out,) = segment_attention.forward(by, inputs.attention(folded, parts[-1], *lines))
    keeps = inputs.input_dropout or 2 * units.shape[0] > inputs.x.shape[1]
    return out, units, projected, lines[0] if keeps else None, *folded


def backward(
    by: Launchers, inputs: EdgewiseResRgat, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    (units, projected, messages), folded = kept[:3], Folded(*kept[3:])
    projection, folds = _projection(inputs, folded), not into.keys() <= _NEED_NO_FOLD
    parts, _ = divide(by, projected, projection.maps)
    d_divided = d_parts, _ = divide(by, torch.empty_like(projected), projection.maps)
    wanted = folded._replace(edge_moments=None)
    d_folded = Folded(*[torch.empty_like(t) if folds and t is not None else None for t in wanted])  # type: ignore[arg-type]

    mlp = inputs.mlp(folded, parts)
    lines = edgewise_mlp.forward(by, mlp, messages)
    reuses = getattr(by.segment_attention, "WORKS_IN_PLACE", False)
    d_messages = lines[0] if reuses and messages is None else torch.empty_like(lines[0])
    d_vectors = None
    if mlp.return_vectors and into.keys() & {"table", "edge_attr", "self_vector"}:
        d_vectors = lines[1] if reuses else torch.empty_like(lines[1])
    from_attention: dict[str, Tensor | None] = {
        "query": d_parts[-1],
        "key": d_messages,
        "weight": d_folded.key_weight,
        "edge_key": d_vectors,
        "edge_weight": None if d_folded.edge_key is None else d_folded.edge_key.T,
        "value_weight": into.get("weight_value"),
    }
    attention = inputs.attention(folded, parts[-1], *lines)
    segment_attention.backward(by, attention, (), grads, from_attention)
    del attention, lines

    from_mlp = {
        **{name: into.get(name) for name in _READ_BY_MLP},
        "node_hidden": None if inputs.input_dropout else d_parts[0],
        "node_weight": inputs.map_of_edges(d_folded.node_weight) if folds else None,
        "edge_weight": d_folded.edge_hidden,
        "bias_a": d_folded.bias,
    }
    by.edgewise_mlp.backward(mlp, d_messages, d_vectors, from_mlp)

    d_weight = inputs.maps_of_nodes(d_folded.node_weight) if folds else None
    by.project.backward(projection, d_divided, {"x": into.get("x"), "weight": d_weight}, True)
    if folds:
        by.fold.backward(inputs.fold(units), d_folded, {**into, "self_vector": None})


edgewise_resrgat = Op("edgewise_resrgat", EdgewiseResRgat, reference, forward, backward, keeps=9)

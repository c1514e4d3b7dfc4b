"""PyG's `TransformerConv` as one autograd node."""

import torch

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.project import Project
from ..reference.transformer import Transformer
from ..reference.transformer import transformer as reference
from . import segment_attention
from .op import Op, Tensors
from .project import divide


def forward(by: Launchers, inputs: Transformer) -> Tensors:
    x = inputs.x
    projected = x.new_empty(x.shape[0], inputs.bias.shape[0], dtype=inputs.dtype)
    parts = (query, key, value, root), _ = divide(by, projected, 4)
    by.project.forward(Project(x, inputs.weight, inputs.bias), parts)
    (out,) = segment_attention.forward(by, inputs.attention(query, key, value))
    return out.add_(root), projected


def backward(
    by: Launchers, inputs: Transformer, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    (query, key, value, _), _ = divide(by, kept[0], 4)
    d_parts = (d_query, d_key, d_value, d_root), _ = divide(by, torch.empty_like(kept[0]), 4)
    d_root.copy_(grads[0])
    d_attention = {
        "query": d_query,
        "key": d_key,
        "value": d_value,
        "edge_key": into.get("edge_key"),
        "edge_weight": into.get("edge_weight"),
    }
    segment_attention.backward(by, inputs.attention(query, key, value), (), grads, d_attention)
    by.project.backward(Project(inputs.x, inputs.weight, None), d_parts, into, False)


transformer = Op("transformer", Transformer, reference, forward, backward, keeps=1)

"""PyG's `RGATConv` as one autograd node."""

import torch

from ..backends import Launchers
from ..core.layout import Gradients
from ..reference.project import Parts, Project
from ..reference.rgat import Rgat
from ..reference.rgat import rgat as reference
from . import segment_attention, typed_product
from .op import Op, Tensors


def forward(by: Launchers, inputs: Rgat) -> Tensors:
    value, *_ = typed_product.forward(by, inputs.values())
    logits, *listed = typed_product.forward(by, inputs.queries())
    if inputs.edge_logits is not None:
        logits.add_(inputs.edge_logits)
    key = value.new_empty(value.shape[0], inputs.heads)
    by.project.forward(Project(value, inputs.key_weight, None, 1), Parts((key,), key))
    (out,) = segment_attention.forward(by, inputs.attention(value, key, logits))
    return out, value, key, logits, *listed


def backward(by: Launchers, inputs: Rgat, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    value, key, logits, *listed = kept
    d_value, d_key, d_logits = (torch.empty_like(tensor) for tensor in (value, key, logits))
    found: Gradients = {"value": d_value, "key": d_key, "edge_key": d_logits}
    by.segment_attention.backward(inputs.attention(value, key, logits), grads[0], None, found)
    if (d_edge_logits := into.get("edge_logits")) is not None:
        d_edge_logits.copy_(d_logits)

    found = {"x": d_value, "weight": into.get("key_weight")}
    keys = Project(value, inputs.key_weight, None, 1)
    by.project.backward(keys, Parts((d_key,), d_key), found, True)
    by.typed_product.backward(inputs.values(), (None, None), d_value, into)

    d_x = into.get("x")
    d_target = None if d_x is None else torch.empty_like(d_x)
    found = {"x": d_target, "weight": into.get("query_weight")}
    by.typed_product.backward(inputs.queries(), tuple(listed), d_logits, found)
    if d_x is not None and d_target is not None:
        d_x.add_(d_target)


rgat = Op("rgat", Rgat, reference, forward, backward, keeps=5)

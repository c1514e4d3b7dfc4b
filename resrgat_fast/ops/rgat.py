"""PyG's `RGATConv` as one autograd node."""

import torch
from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import product_into, sum_into
from ..core.tape import fixed
from ..reference.project import Parts, Project
from ..reference.rgat import Rgat, fold_query, in_blocks
from ..reference.rgat import rgat as reference
from . import segment_attention, typed_product
from .op import Op, Tensors
from .row_graph import sorted_row_graph


def _keys(by: Launchers, inputs: Rgat, value: Tensor) -> Project:
    return Project(value, inputs.k.T if by.reads_strided else inputs.k.T.contiguous(), None, 1)


def forward(by: Launchers, inputs: Rgat) -> Tensors:
    weight, view, heads = inputs.weight, inputs.view, inputs.heads
    folded = weight.new_empty(weight.shape[0], weight.shape[1], fixed(heads))
    fold_query(weight, inputs.q, fixed(inputs.blocks), folded)
    logits, *listed = typed_product.forward(by, inputs.logits(folded))
    if inputs.edge_logits is not None:
        logits.add_(inputs.edge_logits)
    value, *_ = typed_product.forward(by, inputs.values())
    query, key = value.new_zeros(view.num_targets, heads), value.new_empty(value.shape[0], heads)
    by.project.forward(_keys(by, inputs, value), Parts((key,), key))
    tensors = query, key, value, logits, sorted_row_graph(inputs.graph, view)
    (out,) = segment_attention.forward(by, inputs.attention(*tensors))
    return out if inputs.bias is None else out.add_(inputs.bias), *tensors, folded, *listed


def backward(by: Launchers, inputs: Rgat, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    _, key, value, logits, _, folded, *listed = kept
    d_x, d_k, d_logits = into.get("x"), into.get("k"), into.get("edge_logits")
    d_logits = torch.empty_like(logits) if d_logits is None else d_logits
    d_value, d_key = torch.empty_like(value), torch.empty_like(key)
    found: Gradients = {"value": d_value, "key": d_key, "edge_key": d_logits}
    by.segment_attention.backward(inputs.attention(*kept[:5]), grads[0], None, found)
    if (d_bias := into.get("bias")) is not None:
        sum_into(d_bias, grads[0])

    keys = _keys(by, inputs, value)
    flipped = None if d_k is None else d_k.T if by.reads_strided else torch.empty_like(keys.weight)
    by.project.backward(keys, Parts((d_key,), d_key), {"x": d_value, "weight": flipped}, True)
    if d_k is not None and flipped is not None and not by.reads_strided:
        d_k.copy_(flipped.T)
    by.typed_product.backward(inputs.values(), (None, None), d_value, into, False)

    d_folded = torch.empty_like(folded) if "weight" in into or "q" in into else None
    found = {"x": d_x, "weight": d_folded}
    by.typed_product.backward(inputs.logits(folded), tuple(listed), d_logits, found, True)
    if d_folded is not None:
        _unfold(inputs, d_folded, into.get("weight"), into.get("q"))


def _unfold(inputs: Rgat, grad: Tensor, d_weight: Tensor | None, d_q: Tensor | None) -> None:
    """`fold_query` backwards. It adds to `d_weight`."""
    weight, q, blocks = inputs.weight, inputs.q, fixed(inputs.blocks)
    if blocks == 1:
        grad = grad.flatten(0, 1)
        if d_weight is not None:
            product_into(d_weight.flatten(0, 1), grad, q.T, True)
        if d_q is not None:
            product_into(d_q, weight.flatten(0, 1).T, grad)
        return
    weight, q, grad = (in_blocks(tensor, blocks) for tensor in (weight, q, grad))
    if d_weight is not None:
        term = torch.empty_like(weight)
        d_weight.add_(torch.matmul(grad, q.mT, out=term).flatten(1, 2))
    if d_q is not None:
        terms = q.new_empty(weight.shape[0], *q.shape)
        sum_into(in_blocks(d_q, blocks), torch.matmul(weight.mT, grad, out=terms))


rgat = Op("rgat", Rgat, reference, forward, backward, keeps=8)

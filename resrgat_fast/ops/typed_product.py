"""A product by type. No weight is copied for a line: lines are taken type by type."""

import torch

from ..backends import Launchers
from ..core.layout import PER_ROW, Gradients, num_lines
from ..reference.typed_product import TypedProduct
from ..reference.typed_product import typed_product as reference
from .op import Op, Tensors


def forward(by: Launchers, inputs: TypedProduct) -> Tensors:
    """A graph lists its rows by type. Such a list of its edges is made here, and kept."""
    x, view = inputs.x, inputs.view
    listed: Tensors = None, None
    if view.lines != PER_ROW:
        sizes = view.num_types + 1, view.num_edges
        listed = tuple([x.new_empty(size, dtype=torch.int32) for size in sizes])
        by.typed_product.list_edges(inputs.graph, view, *listed)
    out = x.new_empty(num_lines(view), inputs.weight.shape[2] * inputs.blocks)
    by.typed_product.forward(inputs, listed, out)
    return out, *listed


def backward(
    by: Launchers, inputs: TypedProduct, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.typed_product.backward(inputs, kept, grads[0], into, False)


typed_product = Op("typed_product", TypedProduct, reference, forward, backward, keeps=2)

from torch import Tensor

from ..core.layout import Gradients, View
from ..reference.typed_product import TypedProduct
from .launch import launch

_NAMES = ("x", "weight", "graph", "view", "blocks")

Listed = tuple[Tensor | None, ...]  # the edges by type: their pointers, and their ids


def list_edges(graph: Tensor, view: View, ptr: Tensor, members: Tensor) -> None:
    launch("list_edges_by_type", graph=graph, view=view, ptr=ptr, members=members)


def forward(inputs: TypedProduct, listed: Listed, out: Tensor) -> None:
    launch("typed_product_forward", inputs, {}, _NAMES, ptr=listed[0], members=listed[1], out=out)


def backward(
    inputs: TypedProduct, listed: Listed, grad: Tensor, into: Gradients, adds_to_x: bool
) -> None:
    others = {"ptr": listed[0], "members": listed[1], "grad": grad, "adds_to_x": adds_to_x}
    launch("typed_product_backward", inputs, into, _NAMES, **others)

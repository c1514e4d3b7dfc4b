"""A product in which each line takes the weight of its type."""

import torch
from torch import Tensor

from ..backends import backend_of
from ..core.arguments import check_device, check_features, check_indices, check_range
from ..core.layout import PER_ROW
from ..core.precision import working_dtype
from ..core.private import of_all_graphs
from ..core.tape import fixed
from ..graph import Graph, as_graph
from ..ops import typed_product as op
from ..ops.op import is_symbolic
from ..reference.typed_product import TypedProduct


def stacked(weight: Tensor) -> tuple[Tensor, int]:
    """A dense or block-diagonal weight as the op takes it, and its number of blocks."""
    return (weight, 1) if weight.ndim == 3 else (weight.flatten(1, 2), fixed(weight.shape[1]))


def product_on(graph: Graph, x: Tensor, weight: Tensor, lines: int = PER_ROW) -> Tensor:
    """A line for each row, from its source; or with `PER_EDGE` for each edge, from its target."""
    backend, (weight, blocks) = backend_of(x), stacked(weight)
    options = graph.view.reading(lines), blocks, working_dtype(x, backend)
    return op.typed_product(TypedProduct(x, weight, graph.buffer, *options), backend)[0]


def check_ids(name: str, ids: Tensor, what: str, limit: int) -> None:
    """Reads the ids, where they can be read."""
    if not is_symbolic(ids) and ids.numel():
        lowest, highest = torch.stack(of_all_graphs(ids).aminmax()).tolist()
        check_range(name, what, lowest, highest, limit)


def typed_product(x: Tensor, weight: Tensor, types: Tensor) -> Tensor:
    """`out[i] = x[i] @ weight[types[i]]`, with no weight copied for a line. Deterministic.

    Args:
        x: `[N, C]`.
        weight: `[T, C, D]`; or `[T, B, C / B, D / B]`, the blocks of block-diagonal matrices.
        types: `[N]` integers below `T`, in any order.

    Returns:
        `[N, D]`, in the dtype of `x`.
    """
    check_features("x", x, ("N", "C"))
    check_features("weight", weight, None, x)
    depth = {3: weight.shape[1:2].numel(), 4: weight.shape[1:3].numel()}.get(weight.ndim)
    if depth != x.shape[1] or not weight.numel():
        raise ValueError(
            f"weight must have shape [T, {x.shape[1]}, D] or [T, B, {x.shape[1]} / B, D / B] with "
            f"no size of 0, got {list(weight.shape)}"
        )
    types, count = check_indices("types", types, (x.shape[0],)), fixed(weight.shape[0])
    check_device("types", types, x.device)
    loops = torch.arange(x.shape[0], device=x.device).expand(2, -1)  # so that line i is row i
    try:
        graph = as_graph(loops, types, (x.shape[0], x.shape[0]), x.device, count)
    except ValueError:
        check_ids("types", types, "type", count)  # the same fault, under the caller's name
        raise
    return product_on(graph, x, weight)

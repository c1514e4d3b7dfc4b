"""The forms in which PyG takes edges, and how many nodes each form implies.

Dynamo traces no function of a sparse tensor, but would compile each that such a function calls.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from ...core.private import is_recorded, needs_standard_ops
from ...graph import Graph, HoldsGraph
from .paths import Reason, Removable

_LAYOUTS = (torch.sparse_csr, torch.sparse_coo, torch.sparse_csc)


def is_adjacency(edges: Any) -> bool:
    """Whether `edges` is one of torch's sparse tensors. It has a row for each target."""
    return isinstance(edges, Tensor) and edges.layout is not torch.strided


@torch.compiler.disable
def why_not_adjacency(matrix: Tensor, source: Tensor, target: Tensor | None) -> Reason:
    """Why the entries of a sparse matrix do not say all that PyG would do with it."""
    if matrix.is_meta or is_recorded() or needs_standard_ops():
        return "a sparse matrix cannot be read while tracing"
    if matrix.layout not in _LAYOUTS or matrix.ndim - matrix.dense_dim() != 2:
        return "the sparse matrix has blocks or batches"
    if matrix.is_sparse and not matrix.is_coalesced():
        return Removable("the sparse matrix is not coalesced", "pass matrix.coalesce()")
    if matrix.shape[1] != len(source) or not (target is None or matrix.shape[0] == len(target)):
        return "the sparse matrix has another size than x"
    return None


class _Read(NamedTuple):
    """What a sparse matrix held when it was last read."""

    ids: list[Tensor]
    edge_index: Tensor
    in_order: bool


# Of the last matrix, while it lives. Layers that get one `edge_index` tensor share one sort.
_recent: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _ids(matrix: Tensor) -> list[Tensor]:
    if matrix.layout is torch.sparse_csr:
        return [matrix.crow_indices(), matrix.col_indices()]
    return [matrix.indices()] if matrix.is_sparse else [matrix.ccol_indices(), matrix.row_indices()]


def _read(matrix: Tensor) -> _Read:
    ids, read = _ids(matrix), _recent.get(matrix)
    if read is None or not all(map(torch.equal, ids, read.ids)):
        with torch.inference_mode(False):  # backward may save it
            target, source = to_edge_index(matrix.detach())[0]
            by_column = matrix.layout is torch.sparse_csc
            outer, inner = (source, target) if by_column else (target, source)
            in_order = bool(((outer * max(matrix.shape[:2]) + inner).diff() > 0).all())
            read = _Read([part.clone() for part in ids], torch.stack([source, target]), in_order)
        _recent.clear()
        _recent[matrix] = read
    return read


@torch.compiler.disable
def entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the values of a sparse matrix, in the order in which it holds them."""
    return _read(matrix).edge_index, matrix.values().clone()  # Dynamo fails on the view


@torch.compiler.disable
def is_in_order(matrix: Tensor) -> bool:
    """Whether its entries are sorted as its layout says, so that none is repeated."""
    return _read(matrix).in_order


def count_nodes(source: Tensor, target: Tensor | None, edges: Any, size: Any) -> tuple[int, int]:
    """The sources and the targets of a call. `size` is PyG's argument of that name."""
    if size is None and target is not None:
        return source.shape[0], target.shape[0]
    if is_adjacency(edges):
        return edges.shape[1], edges.shape[0]
    edges = edges.graph if isinstance(edges, HoldsGraph) else edges
    stated = (None, None) if size is None else size
    if target is not None:
        targets = target.size(0)
    elif stated[1] is not None:
        targets = stated[1]
    else:
        targets = edges.num_targets if isinstance(edges, Graph) else source.size(0)
    sizes = (source.size(0), targets)
    if any(given is not None and given != n for given, n in zip(stated, sizes, strict=True)):
        raise ValueError(f"size is {tuple(size)}, but x has {sizes[0]} and {sizes[1]} rows")
    return sizes


def as_pyg_edges(edges: Any, keep_size: bool) -> Any:
    """What PyG's own code takes. It would trust an `EdgeIndex` that claims to be sorted."""
    if isinstance(edges, Graph):
        return edges.edge_index
    if isinstance(edges, EdgeIndex):
        ids = edges.as_tensor()
        return EdgeIndex(ids, sparse_size=edges.sparse_size()) if keep_size else ids
    return edges

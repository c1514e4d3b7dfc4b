"""The forms in which PyG takes edges, and how many nodes each form implies."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from ...graph import Graph, HoldsGraph
from .paths import Reason, Removable

_LAYOUTS = (torch.sparse_csr, torch.sparse_coo, torch.sparse_csc)


def is_adjacency(edges: Any) -> bool:
    """Whether `edges` is one of torch's sparse tensors. It has a row for each target."""
    return isinstance(edges, Tensor) and edges.layout is not torch.strided


def why_not_adjacency(matrix: Tensor, source: Tensor, target: Tensor | None) -> Reason:
    """Why the entries of a sparse matrix do not say all that PyG would do with it."""
    if matrix.layout not in _LAYOUTS or matrix.ndim - matrix.dense_dim() != 2:
        return "the sparse matrix has blocks or batches"
    if matrix.is_sparse and not matrix.is_coalesced():
        return Removable("the sparse matrix is not coalesced", "pass matrix.coalesce()")
    if matrix.shape[1] != len(source) or not (target is None or matrix.shape[0] == len(target)):
        return "the sparse matrix has another size than x"
    return None


def entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the values of a sparse matrix, in the order in which it holds them."""
    indices, values = to_edge_index(matrix)
    return indices.flip(0), values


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

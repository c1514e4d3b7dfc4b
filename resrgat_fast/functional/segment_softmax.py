"""Softmax within segments, with the signatures of PyG and of torch-scatter."""

from typing import Any

import torch
from torch import Tensor

from ..core.arguments import check_count, check_device, check_features, check_indices, check_range
from ..core.layout import MAX_ITEMS, part
from ..core.precision import accumulator, cast
from ..core.private import is_exporting, needs_standard_ops, of_all_graphs
from ..graph import Graph
from ..ops import segment_softmax as op
from ..ops.group import NO_LIMIT, check_ptr, group
from ..ops.op import is_symbolic
from ..reference.edges import TARGETS, of_each_edge
from ..reference.segment_softmax import SegmentSoftmax, softmax_by


def _check_dim(src: Tensor, dim: int) -> int:
    check_features("src", src, None)
    if not -src.dim() <= dim < src.dim():
        raise ValueError(f"dim is {dim}, but src has {src.dim()} dimensions")
    return dim % src.dim()


def _with_standard_ops(
    src: Tensor, index: Tensor | None, ptr: Tensor | None, size: int | None
) -> Tensor:
    if ptr is not None:  # the segment of each line, by ops that ONNX has
        starts = ptr[1:].long()
        marks = starts.new_zeros(src.size(0) + 1).scatter_add(0, starts, torch.ones_like(starts))
        index, size = marks.cumsum(0)[:-1], ptr.size(0) - 1
    assert index is not None
    index = index.long()
    if size is None:
        highest: Any = torch.cat([index, index.new_zeros(1)]).max()
        highest = highest if torch.jit.is_tracing() else of_all_graphs(highest).max().item()
        size = highest + 1
    assert size is not None
    return cast(softmax_by(cast(src, accumulator(src.dtype)), index, size), src.dtype)


def segment_softmax(
    src: Tensor,
    index: Tensor | Graph | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    """Softmax along `dim`, within segments, as `torch_geometric.utils.softmax`. Deterministic.

    Args:
        index: the segment of each entry, in any order; or a `Graph`, for the edges into each node.
        ptr: the bounds of consecutive segments. It overrides `index`.
        num_nodes: a bound on `index`.

    A segment that is all `-inf` gives zeros.
    """
    dim = _check_dim(src, dim)
    lines = src.size(dim)
    if num_nodes is not None:
        num_nodes = check_count("num_nodes", num_nodes)
    if not is_exporting() and lines > MAX_ITEMS:
        raise ValueError(f"src has {lines} entries along dim {dim}; the limit is {MAX_ITEMS}")
    moved = src.movedim(dim, 0) if dim else src
    flat = moved.unsqueeze(1) if moved.dim() == 1 else moved.flatten(1)

    if ptr is None and isinstance(index, Graph):
        check_device("index", index.buffer, src.device)
        if index.num_edges != lines:
            raise ValueError(f"the Graph has {index.num_edges} edges, but src has {lines} entries")
        graph, view = index.buffer, index.view
        if needs_standard_ops():  # the graph may not be sorted
            targets = of_each_edge(TARGETS, graph, view)
            out = _with_standard_ops(flat, targets, None, view.num_targets)
        else:
            ptr, slots = (part(graph, view, name) for name in ("target_ptr", "edge_of_slot"))
            (out,) = op.segment_softmax(SegmentSoftmax(flat, ptr, slots, view.max_in_degree))
    else:
        if ptr is not None:
            ids = ptr = check_indices("ptr", ptr, ("segments + 1",))
            if ptr.size(0) == 0:
                raise ValueError("ptr must hold at least one bound, got none")
        elif index is not None:
            ids = check_indices("index", index, (lines,))
        else:
            raise ValueError("segment_softmax needs index or ptr")
        check_device("index" if ptr is None else "ptr", ids, src.device)
        if needs_standard_ops():
            out = _with_standard_ops(flat, ids, ptr, num_nodes)
        else:
            groups = group(ids, num_nodes) if ptr is None else check_ptr(ptr, lines)
            (out,) = op.segment_softmax(SegmentSoftmax(flat, *groups))
    out = out if moved.dim() == 2 else out.reshape(moved.shape)
    return out.movedim(0, dim) if dim else out


def scatter_softmax(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    dim_size: int | None = None,
) -> Tensor:
    """As `torch_scatter.scatter_softmax`: `index` is broadcast against `src`. Deterministic."""
    dim = _check_dim(src, dim)
    index = check_indices("index", index, None)
    if dim_size is not None:
        dim_size = check_count("dim_size", dim_size)
    given = list(index.shape)
    leading = dim if index.dim() == 1 else 0
    shape = [1] * leading + given + [1] * (src.dim() - leading - len(given))
    if len(shape) != src.dim() or any(
        n != 1 and n != size for n, size in zip(shape, src.shape, strict=True)
    ):
        raise ValueError(f"index of shape {given} does not fit src of shape {list(src.shape)}")
    index = index.reshape(shape).expand(src.shape).movedim(dim, -1)
    if src.numel() == 0:
        return src.clone()
    if all(index.size(i) == 1 or index.stride(i) == 0 for i in range(src.dim() - 1)):
        shared = index[(0,) * (src.dim() - 1)]
        return segment_softmax(src, shared, None, dim_size, dim)

    # Each fibre along dim has segments of its own: number them apart, as one long list.
    fibres = index.long().flatten(0, -2)
    if not is_symbolic(fibres):
        lowest, highest = torch.stack(of_all_graphs(fibres).aminmax()).tolist()
        limit = NO_LIMIT // len(fibres) if dim_size is None else dim_size
        check_range("index", "id", lowest, highest, limit)
    ids = fibres * fibres.size(0) + torch.arange(fibres.size(0), device=fibres.device).unsqueeze(1)
    size = None if dim_size is None else dim_size * fibres.size(0)
    flat = src.movedim(dim, -1).flatten()
    out = segment_softmax(flat, ids.flatten(), None, size)
    return out.reshape(index.shape).movedim(-1, dim)

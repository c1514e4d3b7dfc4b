"""The forms in which PyTorch code competes, and the optional peer for attention."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .measure import Contender
from .workloads import Workload


def _repeated(call: Callable[..., Tensor], args: Sequence[Any], repeats: int) -> Tensor:
    """Each output is the next call's first argument."""
    out = args[0]
    for _ in range(repeats):
        out = call(out, *args[1:])
    return out


def compile_static(function: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    # Inductor writes the thread count into its loops, so the count must key its cache.
    options: Any = {"cpp.threads": torch.get_num_threads(), "triton.cudagraphs": cuda_graphs}
    return torch.compile(function, dynamic=False, options=options)


def with_cuda_graphs(
    family: str,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    leaves: Sequence[Tensor],
    repeats: int = 1,
) -> list[Contender]:
    """`function(*args)` as `torch.compile(mode="reduce-overhead")` runs it, if it is on a GPU."""
    if not any(isinstance(t, Tensor) and t.is_cuda for t in (*args, *leaves)):
        return []
    call = compile_static(function, cuda_graphs=True)

    def forward() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return _repeated(call, args, repeats)

    return [Contender(family, "CUDA graphs", forward, leaves, compiled=True, memory=False)]


def eager_and_compiled(
    family: str,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    leaves: Sequence[Tensor],
    repeats: int = 1,
) -> list[Contender]:
    """`function(*args)` eager, compiled for these shapes, and on a GPU with CUDA graphs too."""
    compiled = partial(_repeated, compile_static(function), args, repeats)
    return [
        Contender(family, "eager", partial(_repeated, function, args, repeats), leaves),
        Contender(family, "compiled", compiled, leaves, compiled=True),
        *with_cuda_graphs(family, function, args, leaves, repeats),
    ]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def turbo_gnn_serves(work: Workload) -> bool:
    head_width = work.width // work.heads
    return (
        work.device.type == "cuda" and head_width in (32, 64, 128, 256) and installed("turbo_gnn")
    )


def _turbo_gnn_graph(edge_index: Tensor, num_nodes: int) -> Any:
    from turbo_gnn import AdjacencyForwardBackwardWithNodeBuckets as Adjacency

    return Adjacency.from_edge_list(edge_index, num_nodes, index_dtype=torch.int32)


def turbo_gnn_attention(work: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """turbo-gnn's dot-product attention as a function of (query, key, value), graph prepared."""
    from turbo_gnn import graph_transformer_aggr

    graph = _turbo_gnn_graph(work.edge_index, work.num_nodes)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Its kernel reads K at the target and Q at the source.
        scale = query.size(-1) ** -0.5
        return graph_transformer_aggr(graph, value.flatten(1), Q=key, K=query, V=value, scale=scale)

    return attend


def turbo_gnn_gatv2(edge_index: Tensor, num_nodes: int) -> Callable[..., Tensor]:
    """turbo-gnn's GATv2 attention as a function of (target rows, source rows, att)."""
    from turbo_gnn import gatv2_aggr

    graph = _turbo_gnn_graph(edge_index, num_nodes)
    return lambda target, source, att: gatv2_aggr(
        graph, target, x_neighbors=source, attention_weights=att
    )

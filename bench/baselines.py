"""The forms in which PyTorch code competes, and the optional peer for attention."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .measure import Contender
from .workloads import Workload


def eager_and_compiled(
    family: str,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    leaves: Sequence[Tensor],
    repeats: int = 1,
) -> list[Contender]:
    """`function(*args)` eager, compiled for these shapes, and on a GPU with CUDA graphs too.

    With `repeats`, each output is the next call's first argument.
    """

    def run(call: Callable[..., Tensor]) -> Tensor:
        out = args[0]
        for _ in range(repeats):
            out = call(out, *args[1:])
        return out

    def compiled(cuda_graphs: bool) -> Contender:
        # Inductor writes the thread count into its loops, so the count must key its cache.
        call = torch.compile(
            function,
            dynamic=False,
            options={"cpp.threads": torch.get_num_threads(), "triton.cudagraphs": cuda_graphs},
        )

        def forward() -> Tensor:
            if cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return run(call)

        form = "CUDA graphs" if cuda_graphs else "compiled"
        return Contender(family, form, forward, leaves, compiled=True, memory=not cuda_graphs)

    forms = [Contender(family, "eager", lambda: run(function), leaves), compiled(False)]
    on_gpu = any(isinstance(t, Tensor) and t.is_cuda for t in (*args, *leaves))
    return [*forms, compiled(True)] if on_gpu else forms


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

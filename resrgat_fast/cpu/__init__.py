"""The C++ backend: launchers that hand tensors to the kernels in `csrc/`."""


class Launchers:
    """A module for each op. All tensors are contiguous, and the floating ones have one dtype."""

    from . import (
        aggregate,
        aggregate_edges,
        dropout,
        edge_mlp,
        edgewise_mlp,
        fold,
        head_logits,
        hop_weight,
        hops,
        khop,
        loop_features,
        node_update,
        prepare,
        project,
        rgcn,
        segment_attention,
        segment_softmax,
        segment_sum,
        sgru,
        typed_product,
    )

    reads_strided = False

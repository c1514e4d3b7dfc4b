"""The Triton backend: kernels, and launchers that take the same arguments as those of `cpu`."""


class Launchers:
    """A module for each op. Floating tensors are all float64, or any mix of the narrower types."""

    from . import (
        aggregate,
        aggregate_edges,
        dropout,
        edge_mlp,
        edgewise_mlp,
        fold,
        head_logits,
        hop_weight,
        khop,
        loop_features,
        prepare,
        project,
        rgcn,
        segment_attention,
        segment_softmax,
        segment_sum,
        sgru,
        typed_product,
    )

    reads_strided = True

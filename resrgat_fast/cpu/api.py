"""The C++ backend, as `signatures` describes a backend."""

from .dropout import dropout_forward
from .edge_mlp import edge_mlp_backward, edge_mlp_forward
from .fold import fold_backward, fold_forward
from .hops import search_hops
from .khop import (
    khop_propagate_backward,
    khop_propagate_forward,
    khop_propagate_types_backward,
    khop_propagate_types_forward,
)
from .prepare import group, prepare
from .project import project_backward, project_forward
from .segment_attention import segment_attention_backward, segment_attention_forward
from .segment_softmax import segment_softmax_backward, segment_softmax_forward
from .segment_sum import segment_sum
from .sgru import gated_mix_backward, gated_mix_forward, gated_norm_backward, gated_norm_forward

__all__ = [
    "dropout_forward",
    "edge_mlp_backward",
    "edge_mlp_forward",
    "fold_backward",
    "fold_forward",
    "gated_mix_backward",
    "gated_mix_forward",
    "gated_norm_backward",
    "gated_norm_forward",
    "group",
    "khop_propagate_backward",
    "khop_propagate_forward",
    "khop_propagate_types_backward",
    "khop_propagate_types_forward",
    "prepare",
    "search_hops",
    "project_backward",
    "project_forward",
    "segment_attention_backward",
    "segment_attention_forward",
    "segment_softmax_backward",
    "segment_softmax_forward",
    "segment_sum",
]

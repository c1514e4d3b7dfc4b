"""The inputs of each primitive. `reference/<name>.py` says what they mean.

A kernel backend provides, for each primitive,

    <name>_forward(inputs) -> tuple of outputs
    <name>_backward(inputs, grads, needs) -> {field: gradient} for at least the fields in `needs`

Backward gets the inputs alone and recomputes the rest. Tensors may have any strides. The first
field sets the device and the result's dtype, except that attention returns its values' dtype. The
C++ kernels see one dtype, float32 or float64. The Triton kernels also see halves, beside float32
weights and tables, and under autocast beside float32 states and messages.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .layout import View

Gradients = dict[str, Tensor]

NORM_EPS = 1e-5

# The score functions of attention.
DOT, PROJECTED, ADDITIVE = range(3)

# One seed serves several dropouts, each with a stream of its own.
INPUT_STREAM, MESSAGE_STREAM, ATTENTION_STREAM, GATE_STREAM, UPDATE_STREAM = range(5)

# What a line of a tensor belongs to, for `route`.
EDGES, SOURCES, TARGETS, ROWS, TYPES = range(5)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Fold(NamedTuple):
    weight_a: Tensor  # [D, D + A]
    bias_a: Tensor
    norm_weight: Tensor | None  # [D + A]
    norm_bias: Tensor | None
    weight_query: Tensor  # [D, D]
    weight_key: Tensor  # [D, D + A], or [D, D]
    vectors: Tensor  # [R, A]
    self_vector: Tensor | None  # [A]

    def output_shapes(self) -> list[tuple[int, ...]]:
        """In the order of `Folded`."""
        width = self.weight_a.size(0)
        lines = self.vectors.size(0) + int(self.self_vector is not None)
        key_lines = lines if self.weight_key.size(1) > width else 0
        weights = [(2 * width, width), (width, width), (width,)]
        return [*weights, (lines, width), (lines, 2), (key_lines, width)]


class Folded(NamedTuple):
    """The outputs of `fold`. The first two have the weights' dtype, the rest its accumulator."""

    node_weight: Tensor  # [2 D, D]: W_x above W_Q
    key_weight: Tensor  # [D, D]: W_Km
    bias: Tensor  # [D]
    edge_hidden: Tensor  # [T, D]; T is R, plus 1 with self_vector
    edge_moments: Tensor  # [T, 2]: mean and variance
    edge_key: Tensor  # [T, D], or [0, D] where weight_key is square


class Project(NamedTuple):
    x: Tensor  # [N, D]
    weight: Tensor  # [2 C, D]
    bias: Tensor | None


class EdgeMlp(NamedTuple):
    x: Tensor  # [N, D]; N covers the graph's sources and those of the self edges
    node_hidden: Tensor | None  # [N, D]
    edge_hidden: Tensor  # edge table [T, D]
    edge_moments: Tensor | None  # edge table [T, 2]; None for no norm
    bias_a: Tensor
    weight_b: Tensor
    bias_b: Tensor
    graph: Tensor
    view: View  # PER_ROW or PER_EDGE
    edge_dim: int
    residual: bool


class Attention(NamedTuple):
    query: Tensor  # [targets, H C]
    key: Tensor  # [lines, H C]; for PROJECTED [lines, D], and D = H C
    value: Tensor | None  # [lines, H V]; None to use the key
    weight: Tensor | None  # PROJECTED: [D, D]; ADDITIVE: [H, C]
    edge_key: Tensor | None  # edge table [T, H C]
    residual: Tensor | None  # [N, D], by source; only with PROJECTED and no value
    seed: Tensor | None
    graph: Tensor
    view: View
    score: int
    heads: int
    scale: float  # for ADDITIVE, the negative slope
    edge_in_value: bool  # only with DOT and a value
    dropout: float
    message_dropout: float  # only with a residual
    return_weights: bool


class Softmax(NamedTuple):
    src: Tensor  # [E, C]
    ptr: Tensor  # int32, as in `Groups`; the segments cover src
    members: Tensor | None
    longest: int


class Route(NamedTuple):
    src: Tensor  # [lines, C]
    graph: Tensor
    view: View
    origin: int
    destination: int
    size: int  # lines of the result


class Dropout(NamedTuple):
    src: Tensor  # [N, C]
    seed: Tensor  # int64 [1], below 2^62
    dropout: float
    stream: int


class GatedNorm(NamedTuple):
    input: Tensor  # [N, D]
    state: Tensor
    gates: Tensor | None  # [N, 2 D]
    weight: Tensor  # [2 D]
    bias: Tensor
    seed: Tensor | None
    dropout: float
    stream: int


class GatedMix(NamedTuple):
    input: Tensor  # [N, D]
    state: Tensor
    gates: Tensor  # [N, 2 D]
    update: Tensor  # [N, D]

"""The residual edge MLP, on folded weights, once for each row."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..core.layout import PER_ROW, Ids, Shape, View, num_nodes, table_lines
from ..core.precision import NORM_EPS
from ..core.tape import fixed
from .edges import message_lines
from .fold import moments


class EdgeMlp(NamedTuple):
    x: Tensor
    node_hidden: Tensor
    edge_hidden: Tensor  # an edge table
    edge_moments: Tensor | None  # an edge table; None for no norm
    bias_a: Tensor
    weight_b: Tensor
    bias_b: Tensor
    graph: Ids
    view: View  # PER_ROW
    edge_dim: int
    residual: bool

    def shapes(self) -> tuple[Shape, ...]:
        if self.view.lines != PER_ROW:
            raise ValueError("edge_mlp gives a message for each row, but the view reads no rows")
        width, table = self.x.shape[-1], table_lines(self.view, self.edge_hidden)
        nodes = num_nodes(self.view), width
        return nodes, nodes, (table, width), (table, 2), (width,), (width, width), (width,)


def edge_mlp(inputs: EdgeMlp) -> tuple[Tensor, ...]:
    """`m = x[u] + W_B celu(rstd * (P[u] + T[r]) + b) + b_B` for each line `(u, r)`.

    `P` is `node_hidden`, `T` is `edge_hidden`, and `rstd` is that of `[x_u; a_r]`.
    """
    source, table = message_lines(inputs.graph, inputs.view, inputs.edge_hidden.size(0))
    hidden = inputs.edge_hidden.index_select(0, table)
    hidden = hidden + inputs.node_hidden.index_select(0, source)
    if inputs.edge_moments is not None:
        node_mean, node_variance = moments(inputs.x).index_select(0, source).split(1, 1)
        edge_mean, edge_variance = inputs.edge_moments.index_select(0, table).split(1, 1)
        # Chan et al.: E[x^2] - E[x]^2 would lose the variance of features with a large mean.
        share = fixed(inputs.x.size(1)) / fixed(inputs.x.size(1) + inputs.edge_dim)
        variance = (
            share * node_variance
            + (1 - share) * edge_variance
            + share * (1 - share) * (node_mean - edge_mean).square()
        )
        hidden = hidden * (variance + NORM_EPS).rsqrt()
    message = F.linear(F.celu(hidden + inputs.bias_a), inputs.weight_b, inputs.bias_b)
    return (message + inputs.x.index_select(0, source) if inputs.residual else message,)

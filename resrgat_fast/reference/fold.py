"""Rewrites a layer's parameters so that its first linear map runs on nodes and relations."""

import torch
from torch import Tensor

from ..signatures import Fold, Folded


def fold(inputs: Fold) -> tuple[Tensor, ...]:
    """`W_A layer_norm([x; a]) + b_A = rstd * (W_x x + W_a a) + bias`.

    `[W_x, W_a]` is `W_A diag(gamma)` less each row's mean, which does the norm's centring.
    """
    weight, bias = inputs.weight_a, inputs.bias_a
    vectors = with_self_vector(inputs.vectors, inputs.self_vector)
    width, edge_dim = weight.size(0), vectors.size(1)
    if inputs.norm_weight is not None and inputs.norm_bias is not None:
        bias = weight @ inputs.norm_bias + bias
        weight = weight * inputs.norm_weight
        weight = weight - weight.mean(1, keepdim=True)
    node_weight, edge_weight = weight.split([width, edge_dim], 1)
    key_weight, edge_key = inputs.weight_key, weight.new_empty(0, width)
    if key_weight.size(1) > width:
        key_weight, edge_key_weight = key_weight.split([width, edge_dim], 1)
        edge_key = vectors @ edge_key_weight.T
    return Folded(
        node_weight=torch.cat([node_weight, inputs.weight_query]),
        key_weight=key_weight,
        bias=bias,
        edge_hidden=vectors @ edge_weight.T,
        edge_moments=moments(vectors),
        edge_key=edge_key,
    )


def with_self_vector(vectors: Tensor, self_vector: Tensor | None) -> Tensor:
    return vectors if self_vector is None else torch.cat([vectors, self_vector.unsqueeze(0)])


def moments(lines: Tensor) -> Tensor:
    """`[N, 2]`: the mean and variance of each line."""
    mean = lines.mean(1, keepdim=True)
    return torch.cat([mean, (lines - mean).square().mean(1, keepdim=True)], 1)

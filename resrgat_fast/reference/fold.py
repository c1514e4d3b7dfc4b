"""Rewrites a layer's parameters so that its first linear map runs on nodes and relations."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Shape


class Fold(NamedTuple):
    weight_a: Tensor
    bias_a: Tensor
    norm_weight: Tensor | None  # both or neither
    norm_bias: Tensor | None
    weight_query: Tensor | None
    weight_key: Tensor | None  # with or without columns for the edge vector
    vectors: Tensor
    self_vector: Tensor | None
    dtype: torch.dtype  # of the products with nodes

    def shapes(self) -> tuple[Shape, ...]:
        lines, edge_dim = self.vectors.shape[0], self.vectors.shape[-1]
        weights = weight_shapes(self, self.weight_a.shape[0], edge_dim)
        return *weights, (lines, edge_dim), (edge_dim,)


class Folded(NamedTuple):
    """The first two have the products' dtype, and the rest its accumulator."""

    node_weight: Tensor  # W_x, above any W_Q
    key_weight: Tensor | None  # W_Km
    bias: Tensor
    edge_hidden: Tensor  # these three have a line for each vector, and then for the self vector
    edge_moments: Tensor | None  # mean and variance, if there is a norm
    edge_key: Tensor | None


def weight_shapes(inputs: Fold, width: int, edge_dim: int) -> tuple[Shape, ...]:
    """Of the first six."""
    if (inputs.norm_weight is None) != (inputs.norm_bias is None):
        raise ValueError("norm_weight and norm_bias must both be tensors, or both be None")
    key, joined = inputs.weight_key, width + edge_dim
    keyed = joined if key is not None and key.shape[-1] > width else width
    return (width, joined), (width,), (joined,), (joined,), (width, width), (width, keyed)


def fold(inputs: Fold) -> Folded:
    """`W_A layer_norm([x; a]) + b_A = rstd * (W_x x + W_a a) + bias`.

    `[W_x, W_a]` is `W_A diag(gamma)` less each line's mean, which does the norm's centring.
    """
    weight, bias, edge_moments = inputs.weight_a, inputs.bias_a, None
    vectors = with_self_vector(inputs.vectors, inputs.self_vector)
    width, edge_dim = weight.size(0), vectors.size(1)
    if inputs.norm_weight is not None and inputs.norm_bias is not None:
        bias = weight @ inputs.norm_bias + bias
        weight = weight * inputs.norm_weight
        weight = weight - weight.mean(1, keepdim=True)
        edge_moments = moments(vectors)
    node_weight, edge_weight = weight.split([width, edge_dim], 1)
    if inputs.weight_query is not None:
        node_weight = torch.cat([node_weight, inputs.weight_query])
    key_weight, edge_key = inputs.weight_key, None
    if key_weight is not None and key_weight.size(1) > width:
        key_weight, edge_key_weight = key_weight.split([width, edge_dim], 1)
        edge_key = vectors @ edge_key_weight.T
    return Folded(node_weight, key_weight, bias, vectors @ edge_weight.T, edge_moments, edge_key)


def unit_vectors(weight_a: Tensor) -> Tensor:
    """As `vectors`, they make the tables `W_a^T` and `W_Ka^T`: the folded weights themselves."""
    width, joined = weight_a.shape
    return torch.eye(joined - width, dtype=weight_a.dtype, device=weight_a.device)


def with_self_vector(vectors: Tensor, self_vector: Tensor | None) -> Tensor:
    return vectors if self_vector is None else torch.cat([vectors, self_vector.unsqueeze(0)])


def moments(lines: Tensor) -> Tensor:
    """`[N, 2]`: the mean and variance of each line."""
    mean = lines.mean(1, keepdim=True)
    return torch.cat([mean, (lines - mean).square().mean(1, keepdim=True)], 1)

"""Sums by target of weighted, rectified or gated messages. No message is stored."""

import torch
from torch import Tensor

from ..backends import Launchers, backend_of
from ..core.layout import Gradients, part
from ..core.precision import accumulator, cast, sum_into
from ..reference import aggregate as reference
from ..reference.aggregate import SUM, SYMMETRIC, GatedSum, RectifiedSum, WeightedSum
from .op import Op, Tensors

NARROW = 16  # the most edge features that a Triton kernel widens in its registers


def forward(by: Launchers, inputs: WeightedSum) -> Tensors:
    """Under a norm it keeps two numbers for each target: its factor, and its self edge's weight."""
    values, targets = inputs.values, inputs.view.num_targets
    out, scale = values.new_empty(targets, values.shape[1]), None
    if inputs.norm != SUM:
        scale = values.new_empty(targets, 2, dtype=accumulator(values.dtype))
    by.aggregate.forward(inputs, out, scale)
    return out, scale


def backward(
    by: Launchers, inputs: WeightedSum, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    """A weight also moves its target's degree. For that, with `s = 1 / sqrt(degree)`,
    `d_degree[i] = -s[i] ** 2 / 2 * (grad[i] . out[i] + values[i] . d_values[i])`.
    """
    (scale,), (grad,), d_weight = kept, grads, into.get("weight")
    if d_weight is None or inputs.norm != SYMMETRIC:
        return by.aggregate.backward(inputs, scale, grad, into)
    if (d_values := into.get("values")) is None:
        d_values = torch.empty_like(inputs.values)
    by.aggregate.backward(inputs, scale, grad, {**into, "values": d_values})
    terms = cast(forward(by, inputs)[0], scale.dtype).mul_(grad).addcmul_(inputs.values, d_values)
    slope = terms.sum(1, keepdim=True).mul_(scale[:, :1].square())
    d_weight.add_(slope.index_select(0, part(inputs.graph, inputs.view, "target")), alpha=-0.5)


def rectified_forward(by: Launchers, inputs: RectifiedSum) -> Tensors:
    out = inputs.values.new_empty(inputs.view.num_targets, inputs.values.shape[1])
    by.aggregate_edges.forward(inputs, out, None)
    return (out,)


def rectified_backward(
    by: Launchers, inputs: RectifiedSum, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    d_bias = into.get("edge_bias")
    if d_bias is not None and "values" not in into:
        into = {**into, "values": torch.empty_like(inputs.values)}
    by.aggregate_edges.backward(inputs, grads[0], into)
    if d_bias is not None:
        sum_into(d_bias, into["values"])  # type: ignore[arg-type]


def gated_forward(by: Launchers, inputs: GatedSum) -> Tensors:
    """It keeps the slope of `out` in `target_gate`, so that backward need not walk by target."""
    values, shape = inputs.values, (inputs.view.num_targets, inputs.values.shape[1])
    out, slope = values.new_empty(shape), values.new_empty(shape, dtype=accumulator(values.dtype))
    by.aggregate_edges.forward(inputs, out, slope)
    return out, slope


def gated_backward(
    by: Launchers, inputs: GatedSum, kept: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.aggregate_edges.backward(inputs, grads[0], into)
    if (d_gate := into.get("target_gate")) is not None:
        torch.mul(grads[0], kept[0], out=d_gate)


weighted_sum = Op("weighted_sum", WeightedSum, reference.weighted_sum, forward, backward, keeps=1)
rectified_sum = Op(
    "rectified_sum", RectifiedSum, reference.rectified_sum, rectified_forward, rectified_backward
)
gated_sum = Op("gated_sum", GatedSum, reference.gated_sum, gated_forward, gated_backward, keeps=1)


def sum_messages(inputs: RectifiedSum | GatedSum) -> Tensor:
    """Either of those two. On a GPU, a matrix product widens all but narrow edge features."""
    edge, edge_map, backend = inputs.edge, inputs.edge_map, backend_of(inputs.values)
    if backend == "triton" and edge is not None and edge_map is not None and edge.shape[1] > NARROW:
        inputs = inputs._replace(edge=torch.nn.functional.linear(edge, edge_map), edge_map=None)
    if isinstance(inputs, GatedSum):
        return gated_sum(inputs, backend)[0]
    return rectified_sum(inputs, backend)[0]

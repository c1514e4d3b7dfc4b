import torch
from torch import Tensor

from ..signatures import Fold, Folded, Gradients
from .launch import launch
from .memory import empty


def _table(inputs: Fold) -> Tensor:
    vectors = inputs.vectors
    if inputs.self_vector is None:
        return vectors
    out = empty((len(vectors) + 1, vectors.size(1)), vectors.dtype)
    return torch.cat([vectors, inputs.self_vector.unsqueeze(0)], out=out)


def _fold_weights(inputs: Fold, vectors: Tensor) -> dict[str, Tensor]:
    width, edge_dim, dtype = len(inputs.weight_a), vectors.size(1), vectors.dtype
    outputs = {
        "node_weight": empty((2 * width, width), dtype),
        "key_weight": empty((width, width), dtype),
        "bias": empty((width,), dtype),
        "edge_weight": empty((width, edge_dim), dtype),
        "edge_moments": empty((len(vectors), 2), dtype),
    }
    launch("fold_forward", dtype, inputs, vectors=vectors, **outputs)
    return outputs


def fold_forward(inputs: Fold) -> tuple[Tensor, ...]:
    vectors, width = _table(inputs), len(inputs.weight_a)
    outputs = _fold_weights(inputs, vectors)

    def table(weight: Tensor) -> Tensor:
        return torch.mm(vectors, weight.T, out=empty((len(vectors), width), vectors.dtype))

    in_key = inputs.weight_key.size(1) > width
    edge_key = table(inputs.weight_key[:, width:]) if in_key else vectors.new_empty(0, width)
    return Folded(edge_hidden=table(outputs.pop("edge_weight")), edge_key=edge_key, **outputs)


def fold_backward(inputs: Fold, grads: tuple[Tensor, ...], needs: set[str]) -> Gradients:
    vectors, width, d = _table(inputs), len(inputs.weight_a), Folded(*grads)
    dtype, in_key = vectors.dtype, inputs.weight_key.size(1) > width
    found = {
        "weight_a": empty(inputs.weight_a.shape, dtype),
        "norm_weight": empty(inputs.weight_a.shape[1:], dtype),
        "norm_bias": empty(inputs.weight_a.shape[1:], dtype),
    }
    # Where only the self vector needs a gradient, as with fixed edge features, skip the rest.
    first = 0 if "vectors" in needs else len(inputs.vectors)
    d_vectors = empty(vectors[first:].shape, dtype)
    launch(
        "fold_backward",
        dtype,
        inputs,
        vectors=vectors[first:],
        d_node_weight=d.node_weight,
        d_edge_weight=d.edge_hidden.T @ vectors,
        d_bias=d.bias,
        d_moments=d.edge_moments[first:],
        d_vectors=d_vectors,
        **{f"grad_{key}": tensor for key, tensor in found.items()},
    )
    d_vectors.addmm_(d.edge_hidden[first:], _fold_weights(inputs, vectors[:0])["edge_weight"])
    found["weight_key"] = d.key_weight.clone()
    if in_key:
        d_vectors.addmm_(d.edge_key[first:], inputs.weight_key[:, width:])
        found["weight_key"] = torch.cat([d.key_weight, d.edge_key.T @ vectors], 1)
    if inputs.self_vector is not None:
        found["self_vector"] = d_vectors[-1]
    return found | {
        "bias_a": d.bias.clone(),
        "weight_query": d.node_weight[width:],
        "vectors": d_vectors[: len(inputs.vectors)],
    }

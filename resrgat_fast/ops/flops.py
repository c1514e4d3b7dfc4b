"""The multiply-adds in each op's products, for `FlopCounterMode`. Other ops have no products."""

from collections.abc import Callable
from typing import Any

from ..core.layout import num_lines
from ..reference.aggregate import GatedSum, RectifiedSum
from ..reference.edge_mlp import EdgeMlp
from ..reference.edgewise_mlp import EdgewiseMlp
from ..reference.edgewise_resrgat import EdgewiseResRgat
from ..reference.fold import Fold
from ..reference.head_logits import HeadLogits
from ..reference.khop import KHop, KHopTypes
from ..reference.node_update import NodeUpdate
from ..reference.project import Project
from ..reference.resrgat import ResRgat
from ..reference.rgat import Rgat
from ..reference.rgcn import Rgcn
from ..reference.segment_attention import (
    Attention,
    DotAttention,
    GatAttention,
    Gatv2Attention,
    MaskedMessageAttention,
    MessageAttention,
    NarrowDotAttention,
    NarrowGatv2Attention,
)
from ..reference.sgru import Sgru
from ..reference.transformer import Transformer
from ..reference.typed_product import TypedProduct


def _linear(inputs: Project | Transformer) -> int:
    return inputs.x.shape[0] * inputs.weight.numel()


def _on_edges(inputs: Any, width: int) -> int:
    return (inputs.view.num_edges + inputs.view.num_self) * width


def _fold(inputs: Fold) -> int:
    (width, joined), key = inputs.weight_a.shape, inputs.weight_key
    columns = joined - width + (0 if key is None else key.shape[1] - width)
    return (inputs.vectors.shape[0] + (inputs.self_vector is not None)) * width * columns


def _edge_mlp(inputs: EdgeMlp | ResRgat) -> int:
    return num_lines(inputs.view) * inputs.weight_b.numel()


def _attention(inputs: Attention) -> int:
    """Each edge's score, and its share of the sum."""
    value = inputs.key if inputs.value is None else inputs.value
    return _on_edges(inputs, inputs.key.shape[1] + value.shape[1])


def _at_targets(inputs: Any, columns: int, width: int) -> int:
    """A weight that meets each target, so that each head meets all `columns` of each edge."""
    return (inputs.view.num_targets * width + _on_edges(inputs, inputs.heads)) * columns


def _narrow_dot(inputs: NarrowDotAttention) -> int:
    columns = inputs.edge_key.shape[1] * (2 if inputs.edge_in_value else 1)
    return _attention(inputs) + _at_targets(inputs, columns, inputs.query.shape[1])


def _transformer(inputs: Transformer) -> int:
    width, features = inputs.weight.shape[0] // 4, inputs.edge_weight
    narrow = 0 if features is None else 2 * features.shape[1]
    return _linear(inputs) + _on_edges(inputs, 2 * width) + _at_targets(inputs, narrow, width)


def _on_messages(inputs: Any, edge_dim: int, value_weight: Any) -> int:
    width = inputs[0].shape[1]
    values = _on_edges(inputs, width) if value_weight is None else _at_targets(inputs, width, width)
    return _at_targets(inputs, width + edge_dim, width) + values


def _message_attention(inputs: Attention) -> int:
    edge_dim = 0 if inputs.edge_weight is None else inputs.edge_key.shape[1]
    return _on_messages(inputs, edge_dim, inputs.value_weight)


def _resrgat(inputs: ResRgat) -> int:
    projection = 2 * inputs.x.shape[0] * inputs.x.shape[1] ** 2
    attention = _on_messages(inputs, 0, inputs.weight_value)
    return _fold(inputs.fold()) + projection + _edge_mlp(inputs) + attention


def _edgewise_mlp(inputs: EdgewiseMlp | EdgewiseResRgat, edge_dim: int) -> int:
    width = inputs.x.shape[1]
    return _on_edges(inputs, width * (edge_dim + width * (2 if inputs.input_dropout else 1)))


def _edgewise_resrgat(inputs: EdgewiseResRgat) -> int:
    (nodes, width), joined = inputs.x.shape, inputs.weight_a.shape[1]
    projection = nodes * width**2 * (1 if inputs.input_dropout else 2)
    edge_dim, in_key = joined - width, inputs.weight_key.shape[1] - width
    fold = edge_dim * width * (edge_dim + in_key)
    attention = _on_messages(inputs, in_key, inputs.weight_value)
    return fold + projection + _edgewise_mlp(inputs, edge_dim) + attention


def _widening(inputs: RectifiedSum | GatedSum) -> int:
    return 0 if inputs.edge_map is None else inputs.view.num_edges * inputs.edge_map.numel()


def _node_update(inputs: NodeUpdate) -> int:
    far = 0 if inputs.weight_far is None else inputs.weight_far.numel()
    return inputs.x.shape[0] * (3 * inputs.weight_x.numel() + far)


def _typed(inputs: TypedProduct | Rgcn) -> int:
    return num_lines(inputs.view) * inputs.weight.shape[1] * inputs.weight.shape[2]


def _rgat(inputs: Rgat) -> int:
    logits = inputs.weight.numel() * inputs.heads + inputs.view.num_rows * inputs.k.numel()
    attention = _on_edges(inputs, (inputs.x.shape[1] + 1) * inputs.heads + inputs.k.shape[0])
    return _typed(inputs.values()) + logits + attention


def _khop_types(inputs: KHopTypes) -> int:
    nodes, types, max_hops = inputs.counts.shape
    return nodes * types * (max_hops + inputs.values.shape[1])


PRODUCTS: dict[type, Callable[[Any], int]] = {
    Project: _linear,
    Fold: _fold,
    EdgeMlp: _edge_mlp,
    EdgewiseMlp: lambda op: _edgewise_mlp(op, op.edge_weight.shape[0]),
    DotAttention: _attention,
    NarrowDotAttention: _narrow_dot,
    NarrowGatv2Attention: lambda op: _attention(op) + _on_edges(op, op.edge_weight.numel()),
    GatAttention: _attention,
    Gatv2Attention: _attention,
    MessageAttention: _message_attention,
    MaskedMessageAttention: _message_attention,
    ResRgat: _resrgat,
    EdgewiseResRgat: _edgewise_resrgat,
    RectifiedSum: _widening,
    GatedSum: _widening,
    Transformer: _transformer,
    HeadLogits: lambda op: op.x.numel() * (1 if op.second is None else 2),
    Sgru: lambda op: op.input.shape[0] * 5 * op.update_weight.numel(),  # four gates, and the update
    KHop: lambda op: (op.node.shape[1] + op.view.num_rows * op.max_hops) * op.values.shape[1],
    NodeUpdate: _node_update,
    TypedProduct: _typed,
    Rgcn: lambda op: _typed(op) + (0 if op.root is None else op.x.shape[0] * op.root.numel()),
    Rgat: _rgat,
    KHopTypes: _khop_types,
}

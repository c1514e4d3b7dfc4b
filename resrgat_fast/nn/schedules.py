"""The orders in which a `ResRGATConv` calls the ops, the fastest first.

`ops/resrgat.py` is the usual one, and `by_steps` makes each of its steps a node.
`ops/edgewise_resrgat.py` has a message for each edge. `by_edges` is the equations as written.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.arguments import check_features
from ..core.layout import PER_EDGE, PER_ROW, View
from ..core.precision import cast, state_dtype
from ..core.private import child
from ..functional.edge_mlp import messages_by_edge, messages_by_row
from ..functional.segment_attention import may_differentiate
from ..functional.segment_sum import segment_sum, weighted_sum
from ..graph import Graph
from ..ops.dropout import draw_seed, drop
from ..ops.edge_mlp import edge_mlp
from ..ops.edgewise_resrgat import edgewise_resrgat
from ..ops.fold import fold
from ..ops.project import project
from ..ops.resrgat import resrgat
from ..ops.segment_attention import dot_attention, masked_message_attention, message_attention
from ..reference.dropout import ATTENTION_STREAM, INPUT_STREAM, MESSAGE_STREAM
from ..reference.edgewise_resrgat import EdgewiseResRgat
from ..reference.fold import Folded, with_self_vector
from ..reference.project import Project
from ..reference.resrgat import ResRgat
from ..reference.segment_attention import DotAttention, MaskedMessageAttention, MessageAttention
from ..reference.segment_sum import SOURCES_TO_EDGES, TYPES_TO_EDGES
from .call import Call
from .modules import normalise, why_propagate

Aggregate = tuple[Tensor, Tensor | None]  # and the weights after dropout, if they were asked for


class Pass(NamedTuple):
    """One application of the layer."""

    x: Tensor  # the sources; for a pair of inputs, then the targets that self edges come from
    targets: Tensor
    graph: Graph
    view: View  # PER_EDGE
    seed: Tensor | None


def aggregate(
    call: Call, source: Tensor, target: Tensor, graph: Graph, weighs: bool, repeated: bool
) -> Aggregate:
    """Chooses a schedule, and runs it. `weighs` asks for the attention weights."""
    view, wide, paired = graph.view, state_dtype(call.given, call.dtype), source is not target
    call.check_vectors(view.num_edges)
    x = targets = cast(target, wide)
    if paired:
        x = cast(source, wide) if call.self_vector is None else torch.cat([cast(source, wide), x])
    selves = 0 if call.self_vector is None else view.num_targets, view.num_sources if paired else 0
    random = call.dropout or call.input_dropout or call.attention_dropout
    seed = draw_seed(x.device) if random else None

    observed, edgewise = why_propagate(call.conv) is not None, _is_edgewise(call)
    all_read = call.reads("norm", "a", "b", "query", "key", "value")
    by_edge = view.reading(PER_EDGE, *selves)
    if observed or not all_read or (weighs and may_differentiate()):
        return by_edges(call, Pass(x, targets, graph, by_edge, seed), weighs, observed)
    first, heads = (x, *call.a, *call.norm, call.query[0], call.key[0]), call.conv.heads
    options = call.dropout, call.attention_dropout, call.dtype
    if edgewise:
        if paired or weighs:
            return by_edges(call, Pass(x, targets, graph, by_edge, seed), weighs, False)
        tensors = *first, *call.b, call.table, call.edge_attr, call.self_vector, call.value[0]
        own = *tensors, graph.buffer, seed, by_edge, heads, call.input_dropout, *options
        return edgewise_resrgat(EdgewiseResRgat._make(own), call.backend)[0], None
    tensors = *first, call.table, call.self_vector, *call.b, call.value[0], graph.buffer, seed
    inputs = ResRgat._make((*tensors, view.reading(PER_ROW, *selves), heads, *options))
    if paired or repeated or weighs:
        return by_steps(call, inputs, targets if paired else None, weighs)
    return resrgat(inputs, call.backend)[0], None


def _is_edgewise(call: Call) -> bool:
    """Whether edges of one source and type may differ in their messages."""
    return call.edge_attr is not None or call.input_dropout > 0


def by_steps(call: Call, inputs: ResRgat, targets: Tensor | None, weighs: bool) -> Aggregate:
    """For a pair of inputs, returned weights, or repeats, which share a fold."""
    if call.folded is None:
        wide = torch.promote_types(call.a[0].dtype, call.dtype)  # the repeats' gradients add up
        call.folded = Folded(*fold(inputs.fold()._replace(dtype=wide), call.backend))
    folded = call.folded
    if targets is None:
        projection = Project(cast(inputs.x, call.dtype), folded.node_weight, None)
        node_hidden, query = project(projection, call.backend)
    else:
        node_hidden, query = map(call.product, (inputs.x, targets), folded.node_weight.chunk(2))
    (messages,) = edge_mlp(inputs.edge_mlp(folded, node_hidden), call.backend)
    attention = inputs.attention(query, messages, folded.key_weight, folded.edge_key, weighs)
    attend = masked_message_attention if call.dropout else message_attention
    out, *alpha = attend(attention, call.backend)
    return out, _dropped(call, alpha[0], inputs.seed) if weighs else None


def by_edges(call: Call, on: Pass, weighs: bool, observed: bool) -> Aggregate:
    """For modules that must be called, hooks, and weights that get a gradient."""
    conv, graph, view = call.conv, on.graph, on.view
    reweighs = observed or (weighs and may_differentiate())
    masked = bool(call.dropout and call.reads("key") and not call.has_value and not reweighs)
    vectors = None
    if call.reads("norm", "a", "b") and _is_edgewise(call):
        (messages, vectors), masked = _edgewise_mlp(call, on), False
    else:
        messages = _mlp(call, on)
        if call.dropout and not masked:
            update = drop(messages, on.seed, call.dropout, MESSAGE_STREAM)
            messages = segment_sum(on.x, graph, SOURCES_TO_EDGES, view) + update
    value = call.linear("value", messages) if call.has_value else None
    out, *found = _attend(call, on, (messages, vectors, value), masked, weighs or observed)
    if not found:
        return out, None

    alpha, values = _dropped(call, found[0], on.seed), messages if value is None else value
    if observed:
        size = max(graph.num_sources, graph.num_targets), graph.num_targets
        out = conv.propagate(conv.with_self_edges(graph), size=size, alpha=alpha, value=values)
    elif reweighs:
        out = weighted_sum(alpha, values, graph, view)
    return out, alpha if weighs else None


def _edgewise_mlp(call: Call, on: Pass) -> tuple[Tensor, Tensor | None]:
    """The messages, and the edges' vectors if attention can take them as they are."""
    weights = (*call.a, *call.norm), call.b, (call.table, call.edge_attr, call.self_vector)
    lists = call.conv.edge_in_key and call.reads("key")
    options: Any = call.dtype, on.seed, call.input_dropout, call.dropout, lists
    found = messages_by_edge(on.x, *weights, on.graph, on.view, *options)
    return found[0], found[1] if lists else None


def _mlp(call: Call, on: Pass) -> Tensor:
    """Each edge's `W_B celu(...) + b_B`; without `dropout`, plus its source."""
    if call.reads("norm", "a", "b"):
        view = on.view.reading(PER_ROW, on.view.num_self, on.view.self_offset)
        weights = (*call.a, *call.norm), call.b, call.table, call.self_vector
        return messages_by_row(on.x, *weights, on.graph, view, call.dtype, not call.dropout)
    sources = segment_sum(on.x, on.graph, SOURCES_TO_EDGES, on.view)
    joined = drop(_beside_vectors(call, on, sources), on.seed, call.input_dropout, INPUT_STREAM)
    if call.has_norm:
        joined = normalise(child(call.conv, "norm"), call.norm, joined, call.given)
    update = cast(call.linear("b", F.celu(call.linear("a", joined))), sources.dtype)
    return update if call.dropout else sources + update


def _attend(
    call: Call, on: Pass, lines: tuple[Any, ...], masked: bool, weighs: bool
) -> tuple[Tensor, ...]:
    """`lines` are the messages, and if there are any, the vectors and the values."""
    (messages, vectors, value), conv = lines, call.conv
    query = call.linear("query", on.targets)
    if call.query is None:
        check_features("the output of lin_query", query, ("N", conv.channels))
    scale = (conv.channels // conv.heads) ** -0.5
    common: Any = on.graph.buffer, on.seed, on.view, conv.heads, scale
    last = call.attention_dropout, weighs
    if call.key is None:
        joined = _beside_vectors(call, on, messages) if conv.edge_in_key else messages
        key, value = call.linear("key", joined), messages if value is None else value
        return dot_attention(DotAttention(query, key, value, None, *common, False, *last))  # type: ignore[call-arg]
    weight, edge_key, edge_weight = call.key[0], vectors, None
    if conv.edge_in_key:
        weight, of_vectors = weight.split([conv.channels, conv.edge_dim], 1)
        if vectors is None:
            edge_key = _on_edges(call, on, lambda table: call.product(table, of_vectors))
        else:
            edge_weight = of_vectors
    keys = query, messages, weight, edge_key
    if masked:
        inputs = MaskedMessageAttention(*keys, on.x, None, *common, *last, call.dropout)  # type: ignore[call-arg]
        return masked_message_attention(inputs)
    return message_attention(MessageAttention(*keys, value, edge_weight, None, *common, *last))  # type: ignore[call-arg]


def _edge_vectors(call: Call, graph: Graph) -> Any:
    """With `edge_attr`, one for each of the caller's edges."""
    if call.table is None or call.edge_attr is None:
        return call.edge_attr
    return segment_sum(call.table, graph, TYPES_TO_EDGES) + call.edge_attr


def _on_edges(call: Call, on: Pass, function: Any) -> Tensor:
    """A function of the vector of each edge and self edge, taken of each type once if it can be."""
    if call.edge_attr is None:
        table = function(with_self_vector(call.table, call.self_vector))
        return segment_sum(table, on.graph, TYPES_TO_EDGES, on.view)
    vectors = _edge_vectors(call, on.graph)
    if call.self_vector is not None:
        vectors = torch.cat([vectors, call.self_vector.expand(on.view.num_self, -1)])
    return function(vectors)


def _beside_vectors(call: Call, on: Pass, lines: Tensor) -> Tensor:
    return torch.cat([lines, _on_edges(call, on, lambda vectors: cast(vectors, lines.dtype))], 1)


def _dropped(call: Call, alpha: Tensor, seed: Tensor | None) -> Tensor:
    return cast(drop(alpha, seed, call.attention_dropout, ATTENTION_STREAM), call.given)

"""ResRGAT's fast schedule: the order in which a layer calls the primitives."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import backend_for
from ..graph import Graph
from ..layout import PER_EDGE, PER_ROW
from ..ops.dropout import draw_seed, drop
from ..ops.edge_mlp import messages
from ..ops.fold import fold
from ..ops.project import project
from ..ops.route import route
from ..ops.segment_attention import attention
from ..precision import cast
from ..signatures import (
    ATTENTION_STREAM,
    EDGES,
    INPUT_STREAM,
    MESSAGE_STREAM,
    NORM_EPS,
    PROJECTED,
    ROWS,
    SOURCES,
    TYPES,
    Attention,
    EdgeMlp,
    Fold,
    Folded,
    Project,
)

if TYPE_CHECKING:
    from .resrgat import ResRGATConv


class Schedule:
    """One layer on one graph. What does not depend on the node states is computed here, once."""

    def __init__(
        self,
        conv: "ResRGATConv",
        graph: Graph,
        edge_attr: Tensor | None,
        bipartite: bool,
        dtype: torch.dtype,
    ) -> None:
        self.conv, self.graph, self.bipartite, self.dtype = conv, graph, bipartite, dtype
        self.backend = backend_for(graph.device)
        self.dropout, self.input_dropout, self.attention_dropout = (
            (conv.dropout, conv.input_dropout, conv.attention_dropout)
            if conv.training
            else (0.0, 0.0, 0.0)
        )
        self.per_edge = edge_attr is not None or self.input_dropout > 0
        self.view = graph.view.reading(
            PER_EDGE if self.per_edge else PER_ROW,
            graph.num_targets if conv.self_edges else 0,
            graph.num_sources if bipartite else 0,
        )
        self.vectors = self._edge_vectors(edge_attr)
        self.folded = self._unfolded() if self.input_dropout else self._fold()

    def _edge_vectors(self, edge_attr: Tensor | None) -> Tensor:
        """One per edge if `per_edge`, else one per relation."""
        vectors = self.conv.relation_vectors
        if vectors is not None and self.per_edge:
            vectors = route(vectors, self.graph, TYPES, EDGES)
        if edge_attr is None:
            return vectors
        return edge_attr if vectors is None else vectors + edge_attr

    def _fold(self) -> Folded:
        conv, norm = self.conv, self.conv.norm
        inputs = Fold(
            conv.lin_a.weight,
            conv.lin_a.bias,
            None if norm is None else norm.weight,
            None if norm is None else norm.bias,
            conv.lin_query.weight,
            conv.lin_key.weight,
            self.vectors,
            conv.self_vector,
        )
        return fold(inputs, self.per_edge, self.backend)

    def _unfolded(self) -> Folded:
        """Dropout before the norm rules folding out: only the weights of attention are set."""
        conv = self.conv
        vectors = cast(self.vectors, self.dtype)
        if conv.self_vector is not None:
            selves = cast(conv.self_vector, self.dtype).expand(self.view.num_self, -1)
            vectors = torch.cat([vectors, selves])
        self.vectors = vectors
        key_weight, edge_key, unset = conv.lin_key.weight, vectors, vectors
        if conv.edge_in_key:
            key_weight, edge_weight = key_weight.split([conv.channels, vectors.size(1)], 1)
            edge_key = self._linear(vectors, edge_weight)
        return Folded(conv.lin_query.weight, key_weight, conv.lin_a.bias, unset, unset, edge_key)

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(cast(x, self.dtype), cast(weight, self.dtype))

    def _on_edges(self, lines: Tensor, origin: int) -> Tensor:
        """Node states or rows, repeated for each edge and self edge."""
        view = self.view
        size, first = (
            (view.num_sources, view.self_offset) if origin == SOURCES else (view.num_rows,) * 2
        )
        stored = route(lines[:size], self.graph, origin, EDGES)
        return torch.cat([stored, lines[first : first + view.num_self]])

    def _first_layer(
        self, x: Tensor, x_target: Tensor, seed: Tensor | None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The node and edge parts of the hidden layer, and the queries."""
        conv, weight = self.conv, self.folded.node_weight
        if self.input_dropout:
            joined = torch.cat([self._on_edges(x, SOURCES), self.vectors], 1)
            joined = drop(joined, seed, self.input_dropout, INPUT_STREAM)
            if conv.norm is not None:
                gain, shift = cast(conv.norm.weight, x.dtype), cast(conv.norm.bias, x.dtype)
                joined = F.layer_norm(joined, joined.shape[1:], gain, shift, NORM_EPS)
            return None, self._linear(joined, conv.lin_a.weight), self._linear(x_target, weight)
        if not self.bipartite:
            inputs = Project(cast(x, self.dtype), cast(weight, self.dtype), None)
            node_hidden, query = project(inputs, self.backend)
        else:
            hidden_weight, query_weight = weight.chunk(2)
            node_hidden = self._linear(x, hidden_weight)
            query = self._linear(x_target, query_weight)
        return node_hidden, self.folded.edge_hidden, query

    def __call__(
        self, x: Tensor, x_target: Tensor, return_weights: bool, return_values: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The aggregate; if asked, the weights after dropout, and each edge's value."""
        conv, folded, view, dropout = self.conv, self.folded, self.view, self.dropout
        random = dropout > 0 or self.input_dropout > 0 or self.attention_dropout > 0
        seed = draw_seed(x.device) if random else None
        if self.bipartite and conv.self_edges:
            x = torch.cat([x, x_target])

        node_hidden, edge_hidden, query = self._first_layer(x, x_target, seed)
        normed = conv.norm is not None and not self.input_dropout
        (key,) = messages(
            EdgeMlp(
                x=x,
                node_hidden=node_hidden,
                edge_hidden=edge_hidden,
                edge_moments=folded.edge_moments if normed else None,
                bias_a=folded.bias,
                weight_b=conv.lin_b.weight,
                bias_b=conv.lin_b.bias,
                graph=self.graph.buffer,
                view=view,
                edge_dim=self.vectors.size(1),
                residual=not dropout,
            ),
            self.backend,
        )

        # Attention masks a row for each of its edges, unless each edge's message must exist.
        edge_key = folded.edge_key if conv.edge_in_key else None
        if return_values or (dropout and conv.lin_value is not None):
            if not self.per_edge:
                key, edge_key = self._on_edges(key, ROWS), self._table_on_edges(edge_key)
                view = view.reading(PER_EDGE, view.num_self, view.self_offset)
            if dropout:
                key = self._on_edges(x, SOURCES) + drop(key, seed, dropout, MESSAGE_STREAM)
            dropout = 0.0
        value = None if conv.lin_value is None else self._linear(key, conv.lin_value.weight)
        outputs = attention(
            Attention(
                query=query,
                key=key,
                value=value,
                weight=folded.key_weight,
                edge_key=edge_key,
                residual=x if dropout else None,
                seed=seed,
                graph=self.graph.buffer,
                view=view,
                score=PROJECTED,
                heads=conv.heads,
                scale=(conv.channels // conv.heads) ** -0.5,
                edge_in_value=False,
                dropout=self.attention_dropout,
                message_dropout=dropout,
                return_weights=return_weights,
            ),
            self.backend,
        )
        if not return_weights:
            return outputs[0], None, None
        weights = drop(outputs[1], seed, self.attention_dropout, ATTENTION_STREAM)
        return outputs[0], weights, key if value is None else value

    def _table_on_edges(self, table: Tensor | None) -> Tensor | None:
        if table is None:
            return None
        stored = route(table, self.graph, TYPES, EDGES)
        return torch.cat([stored, table[-1:]]) if self.conv.self_edges else stored

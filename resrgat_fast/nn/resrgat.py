"""Residual relational graph attention (Lukovnikov and Fischer, ICML 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from ..checks import check_features, check_positive, check_probability
from ..graph import Edges, Graph, as_graph
from ..precision import cast, state_dtype, without_autocast, working_dtype
from .observed import is_observed
from .original import load_original
from .schedule import Schedule
from .sgru import SGRU

Nodes = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


class ResRGATConv(MessagePassing):
    """A residual edge MLP, then attention over each node's incoming messages.

    For an edge `u -> v` with vector `a`, and heads of width `d`:

        m     = x_u + dropout(W_B celu(W_A layer_norm(input_dropout([x_u; a])) + b_A) + b_B)
        alpha = attention_dropout(softmax(<(W_Q x_v)^h, (W_K [m; a])^h> / sqrt(d)))
        out_v = concat over heads of sum(alpha^h m^h)

    Args:
        num_relations: `a` is a learned row chosen by `edge_type`, plus any `edge_attr`.
        edge_dim: the width of `a`; `channels` by default. Given alone, `a` is `edge_attr`. With
            neither, all edges share one learned row.
        self_edges: give each target an edge from itself, with a learned vector of its own.
        update: `"sgru"` returns `SGRU(out, x)`.
        layer_norm: False leaves out the norm.
        edge_in_key: False makes the key `W_K m`.
        value_transform: sum `W_V m`.
        skip_attention: `out = layer_norm(out + x)`, before any update.
    """

    def __init__(
        self,
        channels: int,
        heads: int = 1,
        num_relations: int | None = None,
        edge_dim: int | None = None,
        *,
        self_edges: bool = True,
        update: str = "identity",
        layer_norm: bool = True,
        edge_in_key: bool = True,
        value_transform: bool = False,
        skip_attention: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        check_positive(
            channels=channels, heads=heads, num_relations=num_relations, edge_dim=edge_dim
        )
        if channels % heads:
            raise ValueError(f"heads must divide channels, got {heads} and {channels}")
        if update not in ("identity", "sgru"):
            raise ValueError(f"update must be 'identity' or 'sgru', got {update!r}")
        self.channels, self.heads, self.num_relations = channels, heads, num_relations
        self.edge_dim = edge_dim or channels
        self.self_edges, self.edge_in_key = self_edges, edge_in_key
        self.dropout = check_probability("dropout", dropout)
        self.input_dropout = check_probability("input_dropout", input_dropout)
        self.attention_dropout = check_probability("attention_dropout", attention_dropout)

        joined = channels + self.edge_dim
        self.relation_vectors: Any = None
        if num_relations is not None or edge_dim is None:
            self.relation_vectors = nn.Parameter(torch.empty(num_relations or 1, self.edge_dim))
        self.self_vector = nn.Parameter(torch.empty(self.edge_dim)) if self_edges else None
        self.norm = nn.LayerNorm(joined) if layer_norm else None
        self.lin_a = nn.Linear(joined, channels)
        self.lin_b = nn.Linear(channels, channels)
        self.lin_query = nn.Linear(channels, channels, bias=False)
        self.lin_key = nn.Linear(joined if edge_in_key else channels, channels, bias=False)
        self.lin_value = nn.Linear(channels, channels, bias=False) if value_transform else None
        self.skip_norm = nn.LayerNorm(channels) if skip_attention else None
        self.sgru = SGRU(channels, dropout) if update == "sgru" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()
        for vectors in self.parameters(recurse=False):
            nn.init.uniform_(vectors, -(self.edge_dim**-0.5), self.edge_dim**-0.5)

    def load_original_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads parameters under the authors' names. The layer must have `self_edges=False`."""
        load_original(self, state)

    def prepare(self, x: Nodes, edge_index: Edges, edge_type: Tensor | None) -> Graph:
        """Checks a call's nodes and edges."""
        pair = x if isinstance(x, (tuple, list)) else (x,)
        if len(pair) not in (1, 2):
            raise ValueError(f"x must be a tensor or (sources, targets), got {len(pair)} items")
        for nodes in pair:
            check_features("x", nodes, ("N", self.channels), self.lin_a.weight)
        sizes = (pair[0].size(0), pair[-1].size(0))
        graph = as_graph(edge_index, edge_type, sizes, pair[0].device, self.num_relations)
        if graph.view.typed and self.num_relations is None and self.relation_vectors is not None:
            raise ValueError("the Graph has an edge_type, but the layer has no num_relations")
        return graph

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool = False,
        *,
        repeats: int = 1,
    ) -> Result:
        """Returns `[targets, channels]`, or `(out, (edge_index, alpha))`.

        `x` is `[N, channels]` or a pair (sources, targets). `alpha` is `[edges, heads]`, after
        dropout: the caller's edges in the caller's order, then the self edges. `repeats` applies
        the layer to its own output, and gives the last weights.
        """
        graph = self.prepare(x, edge_index, edge_type)
        source, target = x if isinstance(x, (tuple, list)) else (x, x)
        bipartite = source is not target
        if repeats < 1 or (bipartite and repeats > 1):
            raise ValueError(f"repeats must be positive, and 1 for a pair of inputs, got {repeats}")
        self._check_edge_attr(edge_attr, graph)

        result_dtype, dtype, observed = target.dtype, working_dtype(target), is_observed(self)
        with without_autocast(target.device):
            schedule = Schedule(self, graph, edge_attr, bipartite, dtype)
            gates = None if self.sgru is None else self.sgru.gate_weights(dtype)
            wide = state_dtype(result_dtype, dtype)
            target = cast(target, wide)
            source = cast(source, wide) if bipartite else target
            for step in range(repeats):
                weigh = observed or (bool(return_attention_weights) and step == repeats - 1)
                out, alpha, values = schedule(source, target, weigh, observed)
                if observed:
                    out = self._propagate_values(graph, alpha, values)
                out = cast(out, wide)
                if self.skip_norm is not None:
                    norm = self.skip_norm
                    gain, shift = cast(norm.weight, wide), cast(norm.bias, wide)
                    out = F.layer_norm(out + target, (self.channels,), gain, shift, norm.eps)
                if self.sgru is not None:
                    out = self.sgru(out, target, gates)
                source = target = out
        out = cast(out, result_dtype)
        if not return_attention_weights:
            return out
        assert alpha is not None
        return out, (self._with_self_edges(graph), cast(alpha, result_dtype))

    def _check_edge_attr(self, edge_attr: Tensor | None, graph: Graph) -> None:
        if edge_attr is None:
            if self.relation_vectors is None:
                raise ValueError(f"edge_attr is missing, but edge_dim is {self.edge_dim}")
        elif self.num_relations is None and self.relation_vectors is not None:
            raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
        else:
            shape = (graph.num_edges, self.edge_dim)
            check_features("edge_attr", edge_attr, shape, self.lin_a.weight)

    def _with_self_edges(self, graph: Graph) -> Tensor:
        selves = torch.arange(graph.num_targets if self.self_edges else 0, device=graph.device)
        return torch.cat([graph.edge_index, selves.expand(2, -1)], 1)

    def _propagate_values(self, graph: Graph, alpha: Any, values: Any) -> Tensor:
        """The weighted sum again, where explainers and hooks can see it."""
        size = (max(graph.num_sources, graph.num_targets), graph.num_targets)
        return self.propagate(self._with_self_edges(graph), size=size, alpha=alpha, value=values)

    def message(self, alpha: Tensor, value: Tensor) -> Tensor:
        return (alpha.unsqueeze(2) * value.unflatten(1, (self.heads, -1))).flatten(1)

    def explain_message(self, inputs: Tensor, dim_size: int) -> Tensor:
        """PyG's own rule would unmask the caller's loops along with the self edges."""
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        return inputs * F.pad(mask, (0, len(inputs) - len(mask)), value=1.0).unsqueeze(1)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, heads={self.heads}, "
            f"num_relations={self.num_relations}, edge_dim={self.edge_dim})"
        )


class ResRGAT(MessagePassing):
    """`num_layers` of `ResRGATConv(channels, **options)`, each run `repeats` times in a row."""

    def __init__(self, channels: int, num_layers: int, repeats: int = 1, **options: Any) -> None:
        # The layers pass the messages, but `to_hetero` would key a plain module's output by edge.
        super().__init__(aggr=None, node_dim=0)
        check_positive(num_layers=num_layers, repeats=repeats)
        self.channels, self.repeats = channels, repeats
        self.layers: Any = nn.ModuleList(
            ResRGATConv(channels, **options) for _ in range(num_layers)
        )

    def reset_parameters(self) -> None:
        for layer in self.layers:
            layer.reset_parameters()

    def load_original_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads parameters under the authors' names. The layers must have `self_edges=False`."""
        load_original(self, state)

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Result:
        """As `ResRGATConv.forward`. It prepares the graph once, and gives the last weights."""
        graph = self.layers[0].prepare(x, edge_index, edge_type)
        if len(self.layers) > 1 and isinstance(x, (tuple, list)) and x[0] is not x[1]:
            raise ValueError("x is a pair, which only a single layer can take")
        out: Any = x
        for depth, layer in enumerate(self.layers, 1):
            weigh = return_attention_weights and depth == len(self.layers)
            out = layer(out, graph, None, edge_attr, weigh, repeats=self.repeats)
        return out

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self.layers)} x {self.layers[0]}, repeats={self.repeats})"
        )

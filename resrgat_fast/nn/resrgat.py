"""Residual relational graph attention (Lukovnikov and Fischer, ICML 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from ..core.arguments import check_features, check_positive, check_probability
from ..core.precision import cast
from ..core.private import child, explainer_mask, parameter
from ..functional.segment_sum import weigh
from ..graph import Edges, Graph, as_graph
from .call import Call
from .modules import apply_norm, watch_steps
from .nodes import Nodes, are_same_nodes
from .original import load_original
from .schedules import aggregate
from .sgru import SGRU

Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


@watch_steps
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

    def load_original_state_dict(
        self, state: Mapping[str, Tensor], *, sgru_order: str | None = None
    ) -> None:
        """Loads parameters under the authors' names. The layer must have `self_edges=False`.

        With an SGRU, `sgru_order` says how the checkpoint's code calls it: `"input_first"` for
        `SGRU(out, x)`, or `"state_first"` for `SGRU(x, out)`, as in the authors' ZINC code.
        """
        load_original(self, state, sgru_order)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "dropout" and isinstance(unit := getattr(self, "sgru", None), SGRU):
            unit.dropout = value

    def prepare(self, x: Nodes, edge_index: Edges, edge_type: Tensor | None) -> Graph:
        """Checks a call's nodes and edges."""
        pair = x if isinstance(x, (tuple, list)) else (x,)
        if len(pair) not in (1, 2):
            raise ValueError(f"x must be a tensor or (sources, targets), got {len(pair)} items")
        for nodes in pair:
            check_features("x", nodes, ("N", self.channels), pair[0] if len(pair) > 1 else None)
        sizes, relations = (pair[0].shape[0], pair[-1].shape[0]), self.num_relations
        rows = relations is not None or parameter(self, "relation_vectors") is not None
        graph = as_graph(edge_index, edge_type, sizes, pair[0].device, relations, rows)
        if rows and relations is None and graph.view.typed:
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
        source, target = (x[0], x[-1]) if isinstance(x, (tuple, list)) else (x, x)
        call = Call(self, target, edge_attr)
        graph = self.prepare(x, edge_index, edge_type)
        if repeats < 1 or (repeats > 1 and not are_same_nodes(source, target)):
            raise ValueError(f"repeats must be positive, and 1 for a pair of inputs, got {repeats}")
        out, alpha = target, None
        for left in range(repeats - 1, -1, -1):
            returns_weights = bool(return_attention_weights) and not left
            summed, alpha = aggregate(call, source, out, graph, returns_weights, repeats > 1)
            source = out = self._update(call, summed, out)
            if left and call.is_computed:  # as a spectral norm does, it may give another each time
                call = Call(self, target, edge_attr)
        out = cast(out, target.dtype)
        if alpha is None:
            return out
        return out, (self.with_self_edges(graph), alpha)

    def _update(self, call: Call, out: Tensor, x: Tensor) -> Tensor:
        if (norm := child(self, "skip_norm")) is not None:
            out = apply_norm(norm, out + x, call.given)
        if (unit := child(self, "sgru")) is not None:
            out = unit(cast(out, call.given), cast(x, call.given))
        return out

    def with_self_edges(self, graph: Graph) -> Tensor:
        """The caller's edges, then the self edges."""
        has_them = self.self_edges and self.self_vector is not None
        selves = torch.arange(graph.num_targets if has_them else 0, device=graph.device)
        return torch.cat([graph.edge_index, selves.expand(2, -1)], 1)

    # propagate_type: (alpha: Tensor, value: Tensor)

    def message(self, alpha: Tensor, value: Tensor) -> Tensor:
        return weigh(alpha, value)

    def explain_message(self, inputs: Tensor, dim_size: int) -> Tensor:
        """PyG's own rule would unmask the caller's loops along with the self edges."""
        mask = explainer_mask(self)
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

    def load_original_state_dict(
        self, state: Mapping[str, Tensor], *, sgru_order: str | None = None
    ) -> None:
        """As `ResRGATConv.load_original_state_dict`, for keys that start with `layers.<i>.`."""
        load_original(self, state, sgru_order)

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
        if (
            len(self.layers) > 1
            and isinstance(x, (tuple, list))
            and not are_same_nodes(x[0], x[-1])
        ):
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

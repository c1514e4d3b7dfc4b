"""A `ResRGATConv` as one call finds it."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..backends import backend_of
from ..core.arguments import check_features, check_probability
from ..core.precision import working_dtype
from ..core.private import child, parameter
from ..reference.fold import Folded
from .modules import Computed, apply_linear, read_linear, read_norm

if TYPE_CHECKING:
    from .resrgat import ResRGATConv

ABSENT = (None, None)  # the weights of a module that the layer does not have


class Call:
    """The layer's weights and options. A module's weights are None if it must be called."""

    dropout = input_dropout = attention_dropout = 0.0
    folded: Folded | None = None  # which the repeats of a call share

    def __init__(self, conv: "ResRGATConv", x: Tensor, edge_attr: Tensor | None) -> None:
        width, joined = conv.channels, conv.channels + conv.edge_dim
        norm, value = child(conv, "norm"), child(conv, "lin_value")
        self.has_norm, self.has_value = norm is not None, value is not None
        self.norm: Any = ABSENT if norm is None else read_norm(norm, joined)
        self.a: Any = read_linear(child(conv, "lin_a"), width, joined, True)
        self.b: Any = read_linear(child(conv, "lin_b"), width, width, True)
        self.query: Any = read_linear(child(conv, "lin_query"), width, width, False)
        keyed = joined if conv.edge_in_key else width
        self.key: Any = read_linear(child(conv, "lin_key"), width, keyed, False)
        self.value: Any = ABSENT if value is None else read_linear(value, width, width, False)
        self.table = parameter(conv, "relation_vectors")
        self.self_vector = parameter(conv, "self_vector") if conv.self_edges else None

        self.like = self.table if self.a is None else self.a[0]
        check_features("x", x, None, self.like)
        self.conv, self.edge_attr, self.backend = conv, edge_attr, backend_of(x)
        self.given, self.dtype = x.dtype, working_dtype(x, self.backend)
        if conv.training and (conv.dropout or conv.input_dropout or conv.attention_dropout):
            self.dropout = check_probability("dropout", conv.dropout)
            self.input_dropout = check_probability("input_dropout", conv.input_dropout)
            self.attention_dropout = check_probability("attention_dropout", conv.attention_dropout)

    def reads(self, *names: str) -> bool:
        """Whether the kernels may take the weights of all of these modules."""
        for name in names:  # noqa: SIM110 (a generator costs the host more)
            if getattr(self, name) is None:
                return False
        return True

    @property
    def is_computed(self) -> bool:
        weights = self.norm, self.a, self.b, self.query, self.key, self.value
        return any(type(pair) is Computed for pair in weights)

    def linear(self, name: str, x: Tensor) -> Tensor:
        """The submodule `lin_<name>`, on `x`."""
        module = child(self.conv, f"lin_{name}")
        return apply_linear(module, getattr(self, name), x, self.given, self.dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return apply_linear(None, (weight, None), x, self.given, self.dtype)

    def check_vectors(self, edges: int) -> None:
        conv, table, edge_dim = self.conv, self.table, self.conv.edge_dim
        if self.edge_attr is None:
            if table is None:
                raise ValueError(f"edge_attr is missing, but edge_dim is {edge_dim}")
        elif conv.num_relations is None and table is not None:
            raise ValueError("edge_attr was passed, but the layer was built without edge_dim")
        else:
            check_features("edge_attr", self.edge_attr, (edges, edge_dim), self.like)
        if table is not None and table.shape != (conv.num_relations or 1, edge_dim):
            lines = max(table.shape[0], conv.num_relations or 1)
            check_features("relation_vectors", table, (lines, edge_dim))
        if self.self_vector is not None and self.self_vector.shape != (edge_dim,):
            check_features("self_vector", self.self_vector, (edge_dim,))

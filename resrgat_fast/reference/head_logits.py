"""One logit for each head of each line, as GAT takes them."""

from typing import NamedTuple

from torch import Tensor

from ..core.layout import Shape


class HeadLogits(NamedTuple):
    x: Tensor
    first: Tensor
    second: Tensor | None
    heads: int

    def shapes(self) -> tuple[Shape, ...]:
        vector = 1, self.heads, max(self.x.shape[-1] // self.heads, 1)
        return (self.x.shape[0], self.heads * vector[2]), vector, vector


def head_logits(inputs: HeadLogits) -> tuple[Tensor | None, ...]:
    """`<x^h, first^h>` and `<x^h, second^h>`: `[N, H]` each, in the accumulator's dtype."""
    x, first, second, heads = inputs
    x = x.unflatten(1, (heads, x.size(1) // heads))
    return (x * first).sum(2), None if second is None else (x * second).sum(2)

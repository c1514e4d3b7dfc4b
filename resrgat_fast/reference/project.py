"""One or two linear maps of one input, with their weights stacked."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..core.layout import Shape


class Project(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    maps: int = 2

    def shapes(self) -> tuple[Shape, ...]:
        depth, width = self.x.shape[-1], self.weight.shape[0] // self.maps * self.maps
        return (self.x.shape[0], depth), (width, depth), (width,)


class Parts(NamedTuple):
    """The results, or their gradients. As a step of another op, there may be up to four."""

    parts: tuple[Tensor, ...]
    whole: Tensor | None  # if they lie side by side in one matrix


def project(inputs: Project) -> tuple[Tensor, ...]:
    return F.linear(inputs.x, inputs.weight, inputs.bias).chunk(inputs.maps, 1)

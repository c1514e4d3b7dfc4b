"""Two linear maps of one input, with their weights stacked."""

import torch.nn.functional as F
from torch import Tensor

from ..signatures import Project


def project(inputs: Project) -> tuple[Tensor, ...]:
    return F.linear(*inputs).chunk(2, 1)

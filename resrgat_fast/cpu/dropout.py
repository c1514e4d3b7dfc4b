from torch import Tensor

from ..reference.dropout import Dropout
from .launch import launch


def forward(inputs: Dropout, out: Tensor | None) -> None:
    launch("dropout_forward", inputs, out=out)

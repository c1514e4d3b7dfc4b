from torch import Tensor

from ..core.layout import Gradients
from ..reference.project import Parts, Project
from ..reference.rgcn import Rgcn
from . import project
from .launch import launch

_NAMES = ("x", "weight", "graph", "view", "blocks", "mean")


def forward(inputs: Rgcn, out: Tensor) -> None:
    if (root := inputs.root) is not None:
        project.forward(Project(inputs.x, root.T.contiguous(), inputs.bias), Parts((out,), None))
    launch("rgcn_forward", inputs, {}, _NAMES, adds=root is not None, out=out)


def backward(inputs: Rgcn, grad: Tensor, into: Gradients) -> None:
    launch("rgcn_backward", inputs, into, _NAMES, grad=grad, adds_to_x=False)
    if (root := inputs.root) is None:
        return
    d_root = into.get("root")
    flipped = None if d_root is None else d_root.new_empty(root.T.shape)
    linear = Project(inputs.x, root.T.contiguous(), None)
    project.backward(linear, Parts((grad,), None), {**into, "weight": flipped}, True)
    if d_root is not None and flipped is not None:
        d_root.copy_(flipped.T)

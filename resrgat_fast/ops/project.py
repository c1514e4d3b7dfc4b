"""One or two linear maps of one input."""

from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.tape import fixed
from ..reference.project import Parts, Project
from ..reference.project import project as reference
from .op import Op, Tensors


def divide(by: Launchers, whole: Tensor, count: int) -> Parts:
    """Of `[N, count * C]` of memory. One product fills it on a GPU; C++ reads contiguous parts."""
    lines, width = whole.shape[0], whole.shape[1] // count
    if by.reads_strided:
        return Parts(tuple(whole.split_with_sizes((width,) * count, 1)), whole)
    return Parts(whole.view(count, lines, width).unbind(), None)


def forward(by: Launchers, inputs: Project) -> Tensors:
    x, maps = inputs.x, fixed(inputs.maps)
    out = tuple(x.new_empty(x.shape[0], inputs.weight.shape[0] // maps) for _ in range(maps))
    by.project.forward(inputs, Parts(out, None))
    return out


def backward(by: Launchers, inputs: Project, _: Tensors, grads: Tensors, into: Gradients) -> None:
    by.project.backward(inputs, Parts(grads, None), into, False)


project = Op("project", Project, reference, forward, backward)

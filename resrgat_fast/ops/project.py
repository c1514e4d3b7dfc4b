"""Two linear maps of one input. Only the CPU has a kernel: on a GPU, cuBLAS is the kernel."""

from ..reference.project import project as reference
from ..signatures import Project
from .primitive import Outputs, Primitive


def _fake(inputs: Project) -> Outputs:
    shape = (inputs.x.size(0), inputs.weight.size(0) // 2)
    return inputs.x.new_empty(shape), inputs.x.new_empty(shape)


_project = Primitive(Project, reference, _fake)


def project(inputs: Project, backend: str) -> Outputs:
    return _project(inputs, backend) if backend == "cpu" else reference(inputs)

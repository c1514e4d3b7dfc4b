from ..core.layout import Gradients
from ..reference.project import Parts, Project
from .launch import launch

_NAMES = ("first", "second", "third", "fourth")


def forward(inputs: Project, out: Parts) -> None:
    launch(
        "project_forward",
        inputs,
        count=len(out.parts),
        **dict(zip(_NAMES, out.parts, strict=False)),
    )


def backward(inputs: Project, grads: Parts, into: Gradients, adds_to_x: bool) -> None:
    parts = dict(zip(_NAMES, grads.parts, strict=False))
    launch("project_backward", inputs, into, count=len(parts), adds_to_x=adds_to_x, **parts)

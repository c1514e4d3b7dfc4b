"""The suites by name. Each yields the cases for one workload."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..measure import Case
from ..workloads import Loader
from . import hops, layer, ops, pyg


class Suite(NamedTuple):
    cases: Callable[[Loader, str], Iterator[Case]]
    workloads: tuple[str, ...]  # those that it runs on unless others are named


SUITES = {
    "layer": Suite(layer.layer, ("chains", "molecules", "syntax-trees", "wn18rr", "fb15k237")),
    "wide": Suite(layer.wide, ("molecules",)),
    "star": Suite(layer.defaults, ("star",)),
    "scaling": Suite(layer.scaling, ("molecules", "power-law")),
    "ops": Suite(ops.fused, ("molecules", "fb15k237")),
    "softmax": Suite(ops.softmax, ("molecules", "fb15k237")),
    "hop-index": Suite(hops.index, ("molhiv", "wn18rr")),
    "propagate": Suite(hops.propagate, ("molecules",)),
    "pyg": Suite(pyg.layers, ("molecules", "fb15k237")),
}

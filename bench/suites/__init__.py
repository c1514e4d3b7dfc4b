"""The suites by name. Each yields the cases for one workload."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..measure import Case
from ..workloads import Loader
from . import admpe, hops, layer, models, ops, own, pyg, relational


class Suite(NamedTuple):
    cases: Callable[[Loader, str], Iterator[Case]]
    workloads: tuple[str, ...]  # those that it runs on unless others are named


SUITES = {
    "layer": Suite(layer.layer, ("chains", "molecules", "syntax-trees", "wn18rr", "fb15k237")),
    "wide": Suite(layer.wide, ("molecules",)),
    "per-edge": Suite(layer.per_edge, ("fb15k237",)),
    "star": Suite(layer.defaults, ("star",)),
    "scaling": Suite(layer.scaling, ("molecules", "power-law")),
    "ops": Suite(ops.fused, ("molecules", "fb15k237")),
    "softmax": Suite(ops.softmax, ("molecules", "fb15k237")),
    "hop-index": Suite(hops.index, ("zinc", "molhiv", "wn18rr")),
    "propagate": Suite(hops.propagate, ("molecules",)),
    "admpe": Suite(admpe.layer, ("molecules",)),
    "admpe-relations": Suite(admpe.relations, ("molecules",)),
    "admpe-search": Suite(admpe.search, ("wn18rr",)),
    "models": Suite(models.models, ("molecule", "molecules")),
    "hetero": Suite(models.hetero, ("aifb",)),
    "adjacency": Suite(models.adjacency, ("molecules", "fb15k237")),
    "common": Suite(own.layers, ("aifb",)),
    "pyg": Suite(pyg.layers, ("molecules", "fb15k237")),
    "relational": Suite(relational.layers, ("molecules", "aifb", "fb15k237")),
}
# About a minute on two cores, without the compiled baselines.
QUICK = {
    "layer": ("molecules",),
    "common": ("aifb",),
    "models": ("molecules",),
    "softmax": ("molecules",),
    "hop-index": ("molecules",),
    "admpe": ("molecules",),
}

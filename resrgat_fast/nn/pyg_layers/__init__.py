"""PyG's layers on our kernels: the same constructors, parameters and results.

Each file here that defines a `DropIn` is found, and its layer joins `DROP_INS`.
"""

import importlib
import pkgutil

from .base import DROP_INS, DropIn

__all__ = ["DROP_INS", "DropIn"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

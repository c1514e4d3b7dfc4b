"""PyG's layers on our kernels: the same constructors, parameters and results.

Each file here that defines a `DropIn` is found, and its layer joins `DROP_INS`.
"""

import importlib
import pkgutil

from .base import DROP_INS, DropIn
from .gat import GATConv
from .gatv2 import GATv2Conv
from .transformer import TransformerConv

# A model pickled in format 1 looks for the three attention layers here.
__all__ = ["DROP_INS", "DropIn", "GATConv", "GATv2Conv", "TransformerConv"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

"""Fused CPU and GPU kernels for attention on graphs with edge types."""

import warnings

import torch

from . import reference
from .backends import available_backends, backend_for, use_backend
from .collate import Collate
from .functional.aggregate import aggregate
from .functional.edge_mlp import edge_mlp
from .functional.khop import khop_propagate, khop_propagate_types
from .functional.segment_attention import segment_attention
from .functional.segment_softmax import scatter_softmax, segment_softmax
from .functional.typed_product import typed_product
from .graph import Graph
from .hop_index import HopIndex
from .nn.accelerate import accelerate, restore
from .nn.admpe import ADMPEConv
from .nn.compare import compare
from .nn.pyg_layers import DROP_INS
from .nn.pyg_layers.gat import GATConv
from .nn.pyg_layers.gatv2 import GATv2Conv
from .nn.pyg_layers.gcn import GCNConv
from .nn.pyg_layers.gin import GINConv
from .nn.pyg_layers.gine import GINEConv
from .nn.pyg_layers.hgt import HGTConv
from .nn.pyg_layers.res_gated import ResGatedGraphConv
from .nn.pyg_layers.rgat import RGATConv
from .nn.pyg_layers.rgcn import FastRGCNConv, RGCNConv
from .nn.pyg_layers.sage import SAGEConv
from .nn.pyg_layers.transformer import TransformerConv
from .nn.resrgat import ResRGAT, ResRGATConv
from .nn.sgru import SGRU
from .transforms import AddDistanceEdges

__version__ = "0.1.0"
__all__ = [
    "SGRU",
    "ADMPEConv",
    "AddDistanceEdges",
    "Collate",
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "Graph",
    "HGTConv",
    "HopIndex",
    "RGATConv",
    "RGCNConv",
    "ResGatedGraphConv",
    "ResRGAT",
    "ResRGATConv",
    "SAGEConv",
    "TransformerConv",
    "accelerate",
    "aggregate",
    "available_backends",
    "backend_for",
    "compare",
    "edge_mlp",
    "khop_propagate",
    "khop_propagate_types",
    "reference",
    "restore",
    "scatter_softmax",
    "segment_attention",
    "segment_softmax",
    "typed_product",
    "use_backend",
]
# Every drop-in is exported. The imports above are for editors.
globals().update({layer.__name__: layer for layer in DROP_INS.values()})
__all__ += sorted({layer.__name__ for layer in DROP_INS.values()} - set(__all__))

# `reference.<op>` is the public op, pinned to plain PyTorch.
for _op in (
    aggregate,
    edge_mlp,
    khop_propagate,
    khop_propagate_types,
    scatter_softmax,
    segment_attention,
    segment_softmax,
    typed_product,
):
    setattr(reference, _op.__name__, use_backend("reference")(_op))

torch.serialization.add_safe_globals([Graph, HopIndex])
# The sizes that a trace takes for constants are widths, or only feed checks.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=rf"{__name__}\.")

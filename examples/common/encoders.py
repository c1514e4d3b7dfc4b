"""Builds ResRGAT, its ablations or a baseline from command-line options."""

from argparse import ArgumentParser, Namespace
from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Batch

import resrgat_fast as rf
from common import baselines
from common.options import positive_int

# name: (layer, whether all steps share one set of weights)
BASELINES = {
    "rgcn": (baselines.RGCN, False),
    "rgcn-shared": (baselines.RGCN, True),
    "ggnn": (baselines.GGNN, True),
    "rgat": (baselines.RGAT, True),
    "gatedgcn": (baselines.GatedGCN, False),
    "transformer": (baselines.RelationalTransformer, False),
    "transformer-shared": (baselines.RelationalTransformer, True),
    "gru": (baselines.BareGRU, True),
    "sgru": (baselines.BareSGRU, True),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "sgru": {"update": "sgru"},
    "skip_attention": {"skip_attention": True},
    "value_transform": {"value_transform": True},
    "no_edge_in_key": {"edge_in_key": False},
}


def add_model_options(parser: ArgumentParser, *, with_baselines: bool = False) -> None:
    add = parser.add_argument_group("model").add_argument
    if with_baselines:
        add("--model", choices=["resrgat", *BASELINES], default="resrgat", help="the network")
    add("--width", type=positive_int, help="size of a node's state")
    add("--heads", type=positive_int, help="attention heads; must divide the width")
    add("--layers", type=positive_int, help="message-passing steps, counting repeats")
    add("--dropout", type=float, default=0.0, help="on messages; in a baseline, on states")
    add("--input-dropout", type=float, default=0.0, help="ResRGAT's input_dropout")
    add("--sgru", action="store_true", help="add the SGRU update to ResRGAT")
    add("--skip-attention", action="store_true", help="ablation: a skip around the attention")
    add("--value-transform", action="store_true", help="ablation: project the values")
    add("--no-edge-in-key", action="store_true", help="ablation: keys without the edge vector")


def _variants(args: Namespace) -> list[str]:
    return [flag for flag in VARIANTS if getattr(args, flag)]


def model_name(args: Namespace) -> str:
    return "-".join([getattr(args, "model", "resrgat"), *_variants(args), f"L{args.layers}"])


class ResRGATEncoder(nn.Module):
    def __init__(self, args: Namespace, num_relations: int, repeats: int) -> None:
        super().__init__()
        if args.layers % repeats:
            raise SystemExit(f"--layers {args.layers} is not a multiple of --repeats {repeats}")
        options = {key: value for flag in _variants(args) for key, value in VARIANTS[flag].items()}
        self.gnn = rf.ResRGAT(
            args.width,
            args.layers // repeats,
            repeats,
            heads=args.heads,
            num_relations=num_relations,
            dropout=args.dropout,
            input_dropout=args.input_dropout,
            **options,
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.gnn(x, batch.graph)


class BaselineEncoder(nn.Module):
    def __init__(self, args: Namespace, num_relations: int) -> None:
        super().__init__()
        layer, shared = BASELINES[args.model]
        self.repeats = args.layers if shared else 1
        self.layers = nn.ModuleList(
            layer(args.width, args.heads, num_relations) for _ in range(args.layers // self.repeats)
        )
        self.dropout = nn.Dropout(args.dropout)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            for _ in range(self.repeats):
                x = layer(self.dropout(x), batch.edge_index, batch.edge_type)
        return x


def build_encoder(args: Namespace, num_relations: int, repeats: int) -> nn.Module:
    """A module `encoder(x, batch)`. Each ResRGAT layer runs `repeats` times."""
    if args.width % args.heads:
        raise SystemExit(f"--heads {args.heads} does not divide --width {args.width}")
    if getattr(args, "model", "resrgat") == "resrgat":
        return ResRGATEncoder(args, num_relations, repeats)
    if _variants(args) or args.input_dropout:
        raise SystemExit(f"--sgru, --input-dropout and the ablations do not apply to {args.model}")
    return BaselineEncoder(args, num_relations)


class TokenClassifier(nn.Module):
    """For both synthetic tasks: embeds a token per node, and predicts a token per node."""

    def __init__(
        self, args: Namespace, num_tokens: int, embedding_size: int, num_relations: int
    ) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Embedding(num_tokens, embedding_size),
            nn.Linear(embedding_size, args.width, bias=False),
            nn.Dropout(args.embedding_dropout),
        )
        self.encoder = build_encoder(args, num_relations, repeats=args.layers)
        self.head = nn.Linear(args.width, num_tokens)

    def forward(self, batch: Batch) -> Tensor:
        """Logits for the nodes that `batch.query_index` lists."""
        return self.head(self.encoder(self.embed(batch.x), batch)[batch.query_index])

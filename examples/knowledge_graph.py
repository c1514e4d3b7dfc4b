"""The two tasks of the R-GCN paper (Schlichtkrull et al., 2018): entity classification on AIFB, and
link prediction on FB15k-237. R-GCN and RGAT are PyG's own layers, under rf.accelerate.
"""

import copy
import itertools
import statistics
import time
from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from common.datasets import add_data_options
from common.knowledge_graphs import LOADERS, Task
from common.optimizer import Optimizer
from common.options import make_parser, parse, positive_int
from common.training import Results, fit, write_results
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import RGATConv, RGCNConv

import resrgat_fast as rf

DEFAULTS: dict[str, dict[str, Any]] = {
    "aifb": {"width": 16, "layers": 2, "blocks": 1, "epochs": 50, "lr": 0.01, "dropout": 0.0},
    "fb15k237": {"width": 100, "layers": 1, "blocks": 5, "epochs": 10, "lr": 0.03, "dropout": 0.2},
}
TIMED_STEPS = 3  # after one that warms up


def make_layer(args: Namespace, relations: int) -> nn.Module:
    width, heads, blocks = args.width, args.heads, args.blocks if args.blocks > 1 else None
    if args.model == "rgcn":
        return RGCNConv(width, width, relations, num_blocks=blocks)
    if args.model == "rgat":
        return RGATConv(width, width // heads, relations, num_blocks=blocks, heads=heads)
    return rf.ResRGATConv(width, heads, relations)


class Model(nn.Module):
    """A learned vector for each entity, the layers, and then a classifier or DistMult."""

    def __init__(self, args: Namespace, task: Task) -> None:
        super().__init__()
        width, self.residual = args.width, args.model != "rgcn"  # R-GCN has its root weight
        self.entities = nn.Parameter(0.1 * torch.randn(task.num_nodes, width))
        self.layers = nn.ModuleList(
            make_layer(args, task.num_relations) for _ in range(args.layers)
        )
        self.dropout = nn.Dropout(args.dropout)
        if task.num_classes is None:
            self.relations = nn.Parameter(0.1 * torch.randn(task.num_relations, width))
        self.head = None if task.num_classes is None else nn.Linear(width, task.num_classes)

    def forward(self, graph: Data) -> Any:
        x: Tensor = self.entities
        for depth, layer in enumerate(self.layers):
            x = self.dropout(F.relu(x) if depth else x)
            out = layer(x, graph.edge_index, graph.edge_type)
            x = x + out if self.residual else out
        if self.head is not None:
            return self.head(x[graph.query_index])
        x, (entity, relation) = F.layer_norm(x, x.shape[1:]), graph.query_index
        return self.dropout(F.embedding(entity, x) * F.embedding(relation, self.relations)), x


def time_step(model: nn.Module, task: Task, args: Namespace) -> float:
    """The median seconds of a whole step: the batch, forward, the loss, backward and the update."""
    optimizer, seconds = Optimizer(model.to(args.device), args), []
    batches = itertools.chain.from_iterable(itertools.repeat(task.loaders.train))
    for _ in range(1 + TIMED_STEPS):
        start, batch = time.perf_counter(), next(batches).to(args.device)
        loss = task.objective.loss(model(batch), batch)
        optimizer.step(loss, 0.5)
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_data_options(parser)
    add = parser.add_argument
    add("--dataset", choices=LOADERS, default="aifb", help=f"sets defaults: {DEFAULTS}")
    add("--model", choices=["rgcn", "rgat", "resrgat"], default="rgcn", help="the encoder")
    add("--width", type=positive_int, help="size of an entity's vector")
    add("--layers", type=positive_int, help="message-passing steps")
    add("--heads", type=positive_int, default=4, help="in RGAT and ResRGAT")
    add("--blocks", type=positive_int, help="of each relation's weight in R-GCN and RGAT")
    add("--dropout", type=float, help="on each layer's input, and on DistMult's queries")
    add("--negatives", type=positive_int, default=256, help="entities drawn in each step")
    add("--valid-triples", type=positive_int, default=2000, help="the most to validate on")
    add("--no-accelerate", action="store_true", help="leave PyG's layers as they are")
    add("--time", action="store_true", help="time a step with and without rf.accelerate; no run")
    parser.set_defaults(batch_size=8192, **DEFAULTS["aifb"])
    parser.set_defaults(**DEFAULTS[parser.parse_args(argv).dataset])
    args = parse(parser, argv)
    for name, unused_by in (("heads", "rgcn"), ("blocks", "resrgat")):
        if args.model != unused_by and args.width % getattr(args, name):
            parser.error(f"--{name} {getattr(args, name)} does not divide --width {args.width}")
    if args.model == "resrgat" and (args.time or args.no_accelerate):
        parser.error("--time and --no-accelerate need a layer of PyG's: rgcn or rgat")

    task = LOADERS[args.dataset](args)
    model = Model(args, task)
    if args.time:
        ours = time_step(rf.accelerate(copy.deepcopy(model)), task, args)
        print(f"A step takes {1e3 * ours:,.1f} ms with rf.accelerate,", flush=True)
        pyg = time_step(model, task, args)
        print(f"and {1e3 * pyg:,.1f} ms without: {pyg / ours:.1f} times as long.")
        results = {"accelerated_seconds": ours, "pyg_seconds": pyg}
        write_results(results, args.results)
        return results
    if args.model != "resrgat" and not args.no_accelerate:
        rf.accelerate(model)
    name = f"{args.dataset}-{args.model}-L{args.layers}"
    return fit(name, model, task.loaders, task.objective, args)


if __name__ == "__main__":
    main()

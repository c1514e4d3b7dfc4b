"""ogbg-code2 (ResRGAT paper, Table 4): predict a function's name from its syntax tree.
Without --ogb, the functions come from Python's standard library."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from common import syntax_trees
from common.embedding import FeatureEmbedding
from common.encoders import add_model_options, build_encoder, model_name
from common.objectives import Outputs
from common.options import make_parser, parse, positive_int
from common.syntax_trees import NAME_LENGTH, NUM_RELATIONS, Trees, Vocabulary
from common.training import Loaders, Results, fit
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from torch_geometric.data import Batch
from torch_geometric.nn import global_mean_pool

import resrgat_fast as rf


class NodeBudgetSampler(Sampler[list[int]]):
    """Batches of at most `max_graphs` graphs and `max_nodes` nodes, for even memory use.

    A graph above the budget gets a batch of its own. With `shuffle`, each pass packs anew, so
    the length is that of the latest packing.
    """

    def __init__(self, sizes: list[int], max_nodes: int, max_graphs: int, shuffle: bool) -> None:
        self.sizes, self.max_nodes, self.max_graphs = sizes, max_nodes, max_graphs
        self.shuffle = shuffle
        self.batches = self._pack()

    def _pack(self) -> list[list[int]]:
        count = len(self.sizes)
        batches: list[list[int]] = []
        nodes = 0
        for graph in torch.randperm(count).tolist() if self.shuffle else range(count):
            nodes += self.sizes[graph]
            if not batches or nodes > self.max_nodes or len(batches[-1]) == self.max_graphs:
                batches.append([])
                nodes = self.sizes[graph]
            batches[-1].append(graph)
        return batches

    def __iter__(self) -> Iterator[list[int]]:
        self.batches = self._pack()
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class NamePredictor(nn.Module):
    """ResRGAT, a mean over the nodes, and a classifier for each word of the name."""

    def __init__(self, trees: Trees, args: Namespace) -> None:
        super().__init__()
        self.embed = FeatureEmbedding(trees.feature_sizes, args.width)
        self.encoder = build_encoder(args, NUM_RELATIONS, args.repeats)
        self.head = nn.Linear(args.width, NAME_LENGTH * len(trees.words.tokens))

    def forward(self, batch: Batch) -> Tensor:
        x = self.encoder(self.embed(batch.x), batch)
        pooled = global_mean_pool(x, batch.batch, batch.num_graphs)
        return self.head(pooled).unflatten(1, (NAME_LENGTH, -1))


def f1(predicted: list[str], true: list[str]) -> float:
    """OGB's score for one name: F1 between the two sets of words."""
    return 2 * len(set(predicted) & set(true)) / max(len(set(predicted)) + len(set(true)), 1)


class NameObjective:
    higher_is_better = True

    def __init__(self, words: Vocabulary) -> None:
        self.words = words

    def predict(self, logits: Tensor) -> list[list[str]]:
        best_known = logits[..., 1:].argmax(-1) + 1  # word 0, "unknown", could never be right
        return [self.words.decode_name(name) for name in best_known.tolist()]

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(output.flatten(0, 1), batch.y.flatten())

    def scores(self, outputs: Outputs) -> dict[str, float]:
        names = (zip(self.predict(logits), batch.words, strict=True) for logits, batch in outputs)
        return {"f1": mean(f1(*pair) for pairs in names for pair in pairs)}


def constant_guess_f1(trees: Trees) -> float:
    """Test F1 of always answering the commonest words, as many as is best on validation."""
    valid, test = ([graph.words for graph in split] for split in trees.splits[1:])
    guesses = (trees.words.commonest(count) for count in range(1, NAME_LENGTH + 1))
    guess = max(guesses, key=lambda guess: sum(f1(guess, name) for name in valid))
    return mean(f1(guess, name) for name in test)


def make_code_parser(doc: str | None) -> ArgumentParser:
    parser = make_parser(doc)
    add_model_options(parser)
    add = parser.add_argument
    add("--repeats", type=positive_int, default=2, help="runs of each layer")
    add("--source", type=Path, help="a folder of Python files, in place of the standard library")
    add("--max-nodes", type=positive_int, default=1000, help="leave out larger parsed functions")
    add("--node-budget", type=positive_int, default=20_000, help="most nodes in a batch")
    add("--vocabulary", type=positive_int, default=5000, help="words that can be predicted")
    parser.set_defaults(batch_size=128)
    return parser


def make_budget_loaders(trees: Trees, args: Namespace) -> Loaders:
    def loader(graphs: Any, shuffle: bool) -> DataLoader[Batch]:
        sizes = [graph.num_nodes for graph in graphs]
        sampler = NodeBudgetSampler(sizes, args.node_budget, args.batch_size, shuffle)
        return DataLoader(graphs, batch_sampler=sampler, collate_fn=rf.Collate())

    train, valid, test = trees.splits
    return Loaders(loader(train, True), list(loader(valid, False)), list(loader(test, False)))


def main(argv: list[str] | None = None) -> Results:
    parser = make_code_parser(__doc__)
    parser.add_argument("--ogb", type=Path, help="OGB's root folder; it downloads what is missing")
    parser.set_defaults(width=300, heads=4, layers=10, dropout=0.1, lr=2.5e-4, epochs=25)
    parser.set_defaults(schedule="constant")
    args = parse(parser, argv)

    if args.ogb:
        trees = syntax_trees.load_ogb(args.ogb, args.vocabulary)
    else:
        trees = syntax_trees.load_source(args.source, args.max_nodes, args.vocabulary)
    name = f"code2-{'ogb' if args.ogb else 'source'}-{model_name(args)}"
    model, loaders = NamePredictor(trees, args), make_budget_loaders(trees, args)
    results = fit(name, model, loaders, NameObjective(trees.words), args)
    print(f"always guessing the commonest words: test f1 {constant_guess_f1(trees):.4f}")
    return results


if __name__ == "__main__":
    main()

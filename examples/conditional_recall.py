"""Conditional recall (ResRGAT paper, Table 1): name the first digit of a string, or else its
first capital, or else its first letter, from the state of the last node of a chain."""

import random
import string
from argparse import ArgumentParser, Namespace

import torch
from common.encoders import TokenClassifier, add_model_options, model_name
from common.objectives import Classification
from common.options import make_parser, parse, positive_int
from common.training import Results, Splits, fit, make_loaders
from torch_geometric.data import Data

# In rising priority. The paper's 61 classes leave out Z.
GROUPS = (string.ascii_lowercase, string.ascii_uppercase[:-1], string.digits)
ALPHABET = "".join(GROUPS)


def make_string(answer: str, length: int, rng: random.Random) -> str:
    rank = next(rank for rank, group in enumerate(GROUPS) if answer in group)
    position = rng.randrange(length - 1) if rank else 0  # never the node that is read out
    before = rng.choices("".join(GROUPS[:rank]), k=position)
    after = rng.choices("".join(GROUPS[: rank + 1]), k=length - position - 1)
    return "".join([*before, answer, *after])


def make_splits(length: int, per_class: int, seed: int) -> Splits:
    rng = random.Random(seed)
    nodes = torch.arange(length)
    edge_index = torch.stack([nodes[:-1], nodes[1:]])
    graphs = [
        Data(
            x=torch.tensor([ALPHABET.index(token) for token in make_string(answer, length, rng)]),
            edge_index=edge_index,
            edge_type=torch.zeros(length - 1, dtype=torch.long),
            query_index=nodes[-1:],
            y=torch.tensor([ALPHABET.index(answer)]),
        )
        for answer in ALPHABET * per_class
    ]
    rng.shuffle(graphs)
    return Splits.cut(graphs, held_out=0.1)


def make_recall_parser(doc: str | None) -> ArgumentParser:
    parser = make_parser(doc)
    add_model_options(parser, with_baselines=True)
    add = parser.add_argument
    add("--length", type=positive_int, default=15, help="of a string; --layers defaults to 1 more")
    add("--per-class", type=positive_int, default=20, help="strings for each answer")
    add("--embedding-dropout", type=float, default=0.1, help="on the first node states")
    # The authors use --lr 5e-4 --weight-decay 0 --schedule constant, which generalises less well.
    parser.set_defaults(width=100, heads=2, lr=1e-3, weight_decay=1.0)
    return parser


def train(args: Namespace, prefix: str = "recall") -> Results:
    if args.length < 2:
        raise SystemExit("--length must be at least 2")
    args.layers = args.layers or args.length + 1
    loaders = make_loaders(make_splits(args.length, args.per_class, args.seed), args.batch_size)
    model = TokenClassifier(args, len(ALPHABET), embedding_size=20, num_relations=1)
    name = f"{prefix}-N{args.length}-{model_name(args)}"
    return fit(name, model, loaders, Classification(label_smoothing=0.1), args)


def main(argv: list[str] | None = None) -> Results:
    return train(parse(make_recall_parser(__doc__), argv))


if __name__ == "__main__":
    main()

"""Trains ResRGAT for about a minute to name the functions of Python's standard library from
their syntax trees. This is the ogbg-code2 task in small, with nothing to download."""

import random
from pathlib import Path
from statistics import median

import torch
from code2 import (
    NameObjective,
    NamePredictor,
    constant_guess_f1,
    make_budget_loaders,
    make_code_parser,
)
from common.options import parse
from common.syntax_trees import load_source
from common.training import Results, fit
from torch.utils.benchmark import Timer
from torch_geometric.data import Batch

import resrgat_fast as rf
from resrgat_fast.plain import PlainResRGAT


def time_layers(conv: rf.ResRGATConv, batch: Batch, width: int) -> dict[str, float]:
    """Milliseconds for forward and backward, fused and plain, on the same weights and batch."""
    x = torch.randn(batch.num_nodes, width, device=batch.x.device, requires_grad=True)
    plain = PlainResRGAT(conv)
    steps = {
        "fused": lambda: conv(x, batch.graph).sum().backward(),
        "plain": lambda: plain(x, batch.edge_index, batch.edge_type).sum().backward(),
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(7):  # in turns, so that other load on the machine falls on both
        for name, step in steps.items():
            timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
            times[name].append(1e3 * timer.timeit(3).mean)
    return {name: median(values) for name, values in times.items()}


@torch.no_grad()
def show_guesses(model: NamePredictor, objective: NameObjective, batch: Batch) -> None:
    print("\nSome held-out functions, drawn at random:")
    for true, guess in zip(batch.words, objective.predict(model(batch)), strict=True):
        print(f"  {'_'.join(true):32} guessed {'_'.join(guess)}")


def main(argv: list[str] | None = None) -> Results:
    parser = make_code_parser(__doc__)
    parser.set_defaults(width=64, heads=2, layers=2, repeats=1, max_nodes=100, vocabulary=500)
    parser.set_defaults(lr=4e-3, batch_size=64, epochs=8)
    args = parse(parser, argv)

    print(f"Parsing {args.source or 'the standard library'} ...")
    trees = load_source(args.source, args.max_nodes, args.vocabulary)
    train, _, test = trees.splits
    print(f"{len(train):,} functions to train on, and {len(test):,} from other files to test on")
    model, objective = NamePredictor(trees, args), NameObjective(trees.words)
    loaders = make_budget_loaders(trees, args)

    def compare(folder: Path, results: Results) -> None:
        sample = random.Random(args.seed).sample(test, min(8, len(test)))
        show_guesses(model, objective, rf.Collate()(sample).to(args.device))

        conv = next(m for m in model.train().modules() if isinstance(m, rf.ResRGATConv))
        batch = next(iter(loaders.train)).to(args.device)
        times = time_layers(conv, batch, args.width)
        results.update(baseline=constant_guess_f1(trees), speedup=times["plain"] / times["fused"])
        print(
            f"\nHeld-out F1  {results['test']:.3f}, "
            f"against {results['baseline']:.3f} for always guessing the commonest words\n"
            f"Backend      {results['backend']}\n"
            f"Speed-up     {results['speedup']:.1f}x over the plain layer ({times['fused']:.1f} ms "
            f"against {times['plain']:.1f} ms, forward and backward, {batch.num_nodes:,} nodes)\n"
        )

    return fit("quickstart", model, loaders, objective, args, on_finish=compare)


if __name__ == "__main__":
    main()

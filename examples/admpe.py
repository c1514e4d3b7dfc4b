"""ADMPE (Sun et al., Table 1): GPS, Graph MLP-Mixer and ResRGAT on ZINC or MolHIV, each with or
without edges that travel a learned number of hops. The defaults are a short budget for a CPU."""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from common.datasets import Molecules, add_data_options, load_molhiv, load_zinc
from common.gps import GPSEncoder, add_admpe, add_walks
from common.graph_mixer import GraphMixer, add_patches
from common.molecule_model import MoleculeModel
from common.options import make_parser, parse, positive_float, positive_int
from common.training import Results, Splits, fit, make_loaders
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch_geometric.data import Batch

import resrgat_fast as rf

DATASETS = {"zinc": load_zinc, "molhiv": load_molhiv}


class ResRGATEncoder(nn.Module):
    def __init__(self, num_relations: int, args: Namespace) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(args.layers):
            conv = rf.ResRGATConv(args.width, args.heads, num_relations, dropout=args.dropout)
            self.layers.append(add_admpe(conv, num_relations, args) if args.admpe else conv)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            x = layer(x, batch.graph)
        return x


def build(data: Molecules, args: Namespace) -> tuple[nn.Module, Splits]:
    """The model, and the molecules with whatever else it needs of them."""
    if args.model == "mixer":
        splits = Splits(*([add_patches(g, args.patches) for g in split] for split in data.splits))
        return GraphMixer(data.atom_sizes, data.bond_sizes, args), splits
    if args.model == "gps":
        splits = Splits(*([add_walks(graph) for graph in split] for split in data.splits))
        return MoleculeModel(data.atom_sizes, args.width, GPSEncoder(data.bond_sizes, args)), splits
    encoder = ResRGATEncoder(data.bond_sizes[0], args)
    return MoleculeModel(data.atom_sizes, args.width, encoder), data.splits


def reach_by_bond(model: nn.Module, bond_names: dict[int, str]) -> dict[str, list[float]]:
    """For each bond type, its reach in hops in each ADMPE layer."""
    layers = [module for module in model.modules() if isinstance(module, rf.ADMPEConv)]
    return {name: [conv.hops[i].item() for conv in layers] for i, name in bond_names.items()}


def plot_reach(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle(f"{title}: reach at the start (open) and after training (filled)")
    panels = figure.subplots(1, len(results["reach"]), sharey=True)
    for axes, (bond, learned) in zip(panels, results["reach"].items(), strict=True):
        initial, layers = results["initial_reach"][bond], range(1, len(learned) + 1)
        axes.vlines(layers, initial, learned)
        axes.plot(layers, initial, "oC0", markerfacecolor="white")
        axes.plot(layers, learned, "oC0")
        axes.set(title=f"{bond} bonds", xlabel="layer", xticks=layers)
    panels[0].set(ylabel="hops")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_data_options(parser)
    add = parser.add_argument
    add("--dataset", choices=DATASETS, default="zinc", help="the benchmark")
    add("--model", choices=["gps", "mixer", "resrgat"], default="gps", help="the host network")
    add("--admpe", action=BooleanOptionalAction, default=True, help="add ADMPE to each layer")
    add("--max-hops", type=positive_int, default=10, help="upper limit of the reach")
    add("--reach-boost", type=positive_float, default=20.0, help="the reach's rate, over --lr")
    add("--width", type=positive_int, default=32, help="size of a node's state")
    add("--layers", type=positive_int, default=4, help="the mixer has as many blocks again")
    add("--heads", type=positive_int, default=4, help="attention heads; must divide the width")
    add("--patches", type=positive_int, default=8, help="per molecule, for the mixer")
    add("--pool", choices=["mean", "sum"], default="mean", help="of the mixer's atoms and patches")
    add("--shuffle-patches", action="store_true", help="in training, so that no order is learnt")
    add("--dropout", type=float, default=0.0, help="inside each layer")
    parser.set_defaults(batch_size=128, lr=3e-3, epochs=10)
    args = parse(parser, argv)
    if args.model != "mixer" and args.width % args.heads:
        parser.error(f"--heads {args.heads} does not divide --width {args.width}")

    data = DATASETS[args.dataset](args)
    model, splits = build(data, args)
    # The propagated values depend on the bond type alone, so counts per hop are enough.
    collate = rf.Collate(args.max_hops, pairs=False) if args.admpe else rf.Collate()
    loaders = make_loaders(splits, args.batch_size, collate)
    name = f"admpe-{args.dataset}-{args.model}-{'with' if args.admpe else 'without'}"
    initial_reach = reach_by_bond(model, data.bond_names)

    def add_reach(folder: Path, results: Results) -> None:
        if args.admpe:
            results.update(initial_reach=initial_reach, reach=reach_by_bond(model, data.bond_names))
            plot_reach(results, name, folder / "reach.png")

    return fit(name, model, loaders, data.objective, args, on_finish=add_reach)


if __name__ == "__main__":
    main()

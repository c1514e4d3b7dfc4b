"""ZINC (ResRGAT paper, Table 3): predict the constrained solubility of 12,000 molecules.
--sgru and --deep choose the paper's row, and set the options that you leave out."""

from typing import Any

from common.datasets import add_data_options, load_zinc
from common.encoders import add_model_options, build_encoder, model_name
from common.molecule_model import MoleculeModel
from common.objectives import Regression
from common.options import make_parser, parse, positive_int
from common.training import Results, fit, make_loaders
from torch import nn

import resrgat_fast as rf

DEEP = {"layers": 16, "repeats": 2, "heads": 3, "input_dropout": 0.1, "lr": 5e-4}
# The authors' training, which the 16-layer rows use.
AUTHORS = {"schedule": "plateau", "epochs": 1000, "weight_decay": 0.0, "clip": 3.0}
AUTHORS |= {"muon": False, "huber_weight": 0.0}
# By (deep, sgru). The widths give the paper's parameter counts.
SETTINGS: dict[tuple[bool, bool], dict[str, Any]] = {
    (False, False): {"width": 64, "heads": 8, "lr": 5e-3},
    (False, True): {"width": 36, "heads": 2, "lr": 1e-2},
    (True, False): {"width": 99, **DEEP, **AUTHORS},
    (True, True): {"width": 57, **DEEP, **AUTHORS},
}


def initialise(encoder: nn.Module) -> None:
    """As the authors do on ZINC: bond vectors as large as atom vectors, and no bias on a gate."""
    for module in encoder.modules():
        if isinstance(module, rf.ResRGATConv):
            for vectors in module.parameters(recurse=False):
                nn.init.normal_(vectors)
        elif isinstance(module, rf.SGRU):
            module.lin_gates.reset_parameters()


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_model_options(parser)
    add_data_options(parser)
    parser.add_argument("--deep", action="store_true", help="the paper's 16-layer settings")
    parser.add_argument("--repeats", type=positive_int, default=1, help="runs of each layer")
    parser.add_argument("--huber-weight", type=float, help="of a Huber term beside the MAE loss")
    parser.set_defaults(layers=4, batch_size=128, epochs=60, weight_decay=0.1, clip=10.0)
    parser.set_defaults(muon=True, huber_weight=1.0)
    row = parser.parse_args(argv)
    parser.set_defaults(**SETTINGS[row.deep, row.sgru])
    args = parse(parser, argv)

    data = load_zinc(args)
    encoder = build_encoder(args, data.bond_sizes[0], args.repeats)
    initialise(encoder)
    model = MoleculeModel(data.atom_sizes, args.width, encoder)
    loaders = make_loaders(data.splits, args.batch_size)
    return fit(f"zinc-{model_name(args)}", model, loaders, Regression(args.huber_weight), args)


if __name__ == "__main__":
    main()

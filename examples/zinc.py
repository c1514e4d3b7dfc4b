"""ZINC (ResRGAT paper, Table 3): predict the constrained solubility of 12,000 molecules.
--sgru and --deep choose the paper's row, and set the options that you leave out."""

from typing import Any

from common.datasets import add_data_options, load_zinc
from common.encoders import add_model_options, build_encoder, model_name
from common.molecule_model import MoleculeModel
from common.options import make_parser, parse, positive_int
from common.training import Results, fit, make_loaders

# The authors' recipe. The 4-layer rows use a shorter one, for a CPU.
DEEP = {"layers": 16, "repeats": 2, "heads": 3, "input_dropout": 0.1, "lr": 5e-4}
DEEP_TRAINING = {"schedule": "plateau", "epochs": 1000, "batch_size": 128, "weight_decay": 0.0}
# By (deep, sgru). The widths give the paper's parameter counts.
SETTINGS: dict[tuple[bool, bool], dict[str, Any]] = {
    (False, False): {"width": 64, "heads": 8},
    (False, True): {"width": 36, "heads": 6},
    (True, False): {"width": 99, **DEEP, **DEEP_TRAINING},
    (True, True): {"width": 57, **DEEP, **DEEP_TRAINING},
}


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_model_options(parser)
    add_data_options(parser)
    parser.add_argument("--deep", action="store_true", help="the paper's 16-layer settings")
    parser.add_argument("--repeats", type=positive_int, default=1, help="runs of each layer")
    parser.set_defaults(layers=4, batch_size=64, epochs=100, lr=2e-3, weight_decay=0.01)
    row = parser.parse_args(argv)
    parser.set_defaults(**SETTINGS[row.deep, row.sgru])
    args = parse(parser, argv)

    data = load_zinc(args)
    encoder = build_encoder(args, data.bond_sizes[0], args.repeats)
    model = MoleculeModel(data.atom_sizes, args.width, encoder)
    loaders = make_loaders(data.splits, args.batch_size)
    return fit(f"zinc-{model_name(args)}", model, loaders, data.objective, args)


if __name__ == "__main__":
    main()

"""Trains the same PyG GAT on Cora twice, without and with rf.accelerate, and compares."""

import copy

import torch.nn.functional as F
from common.datasets import add_data_options, load_cora
from common.objectives import Classification
from common.options import make_parser, parse
from common.run_folders import CannotResume
from common.training import Loaders, Results, evaluate, fit, write_results
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

import resrgat_fast as rf


class GAT(nn.Module):
    """The network of Veličković et al. (2018), in PyG alone."""

    def __init__(self, num_features: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.hidden = GATConv(num_features, 8, heads=8, dropout=dropout)
        self.out = GATConv(64, num_classes, dropout=dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Data) -> Tensor:
        # 99% of the features are 0, and drawing a mask for them would take most of the time.
        present = tuple(graph.present)
        x = graph.x.index_put(present, self.dropout(graph.x[present]))
        x = F.elu(self.hidden(x, graph.edge_index))
        return self.out(self.dropout(x), graph.edge_index)


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_data_options(parser)
    parser.add_argument("--dropout", type=float, default=0.6, help="on features and attention")
    parser.set_defaults(epochs=200, lr=5e-3, schedule="constant")
    args = parse(parser, argv)

    graphs = load_cora(args)
    for graph in graphs:
        graph.x = F.normalize(graph.x, p=1)
        graph.present = graph.x.nonzero().T
    loaders, objective = Loaders(*([graph] for graph in graphs)), Classification()
    num_classes = max(int(graph.y.max()) for graph in graphs) + 1
    plain = GAT(graphs[0].num_features, num_classes, args.dropout)
    initial = copy.deepcopy(plain)

    def fit_accelerated() -> Results:
        fast = rf.accelerate(copy.deepcopy(initial))
        return fit("cora-accelerated", fast, loaders, objective, args)

    pyg = fit("cora-pyg", plain, loaders, objective, args)
    try:
        results = fit_accelerated()
    except CannotResume as refusal:  # the first training was cut short, so this one never began
        print(refusal)
        args.resume = False
        results = fit_accelerated()
    swapped = evaluate(rf.accelerate(plain), loaders.test, objective, args.device)["accuracy"]
    results.update(pyg=pyg, pyg_weights_accelerated=swapped)
    write_results(results, args.results)

    print(f"\n{'':34}test accuracy   training time")
    for label, run in [("PyG", pyg), (f"accelerated ({results['backend']})", results)]:
        print(f"{label:34}{run['test']:13.3f}{run['train_seconds']:14.2f} s")
    print(f"{'trained by PyG, then accelerated':34}{swapped:13.3f}")
    if args.dropout:
        print("The two trainings draw different dropout masks; with --dropout 0 they agree.")
    return results


if __name__ == "__main__":
    main()

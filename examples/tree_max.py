"""Tree Max (ResRGAT paper, Table 2): label each node with the largest value in its subtree."""

import random

import torch
from common.encoders import TokenClassifier, add_model_options, model_name
from common.objectives import Classification, Outputs
from common.options import make_parser, parse, positive_int
from common.training import Results, Splits, fit, make_loaders
from torch_geometric.data import Data
from torch_geometric.utils import scatter

NUM_VALUES = 100
MAX_CHILDREN = 3
MIN_DEPTH, MAX_DEPTH = 5, 17


def grow_tree(depth: int, rng: random.Random) -> list[tuple[int, int, int]]:
    """Links (parent, child, place among the siblings) of a tree of `depth` levels, top down."""
    links: list[tuple[int, int, int]] = []
    level = [0]
    for _ in range(depth - 1):
        first_child = len(links) + 1
        for node in level:
            leaf_weight = 0 if node == level[-1] else 6  # so the tree cannot end early
            for place in range(rng.choices([0, 2, 3], [leaf_weight, 3, 1])[0]):
                links.append((node, len(links) + 1, place))
        level = list(range(first_child, len(links) + 1))
        rng.shuffle(level)
    return links


def make_tree(rng: random.Random) -> Data:
    links = grow_tree(rng.randint(MIN_DEPTH, MAX_DEPTH), rng)
    values = rng.choices(range(NUM_VALUES), k=len(links) + 1)
    maximum, distance = list(values), [0] * len(values)
    for parent, child, _ in reversed(links):
        if (maximum[child], -distance[child] - 1) > (maximum[parent], -distance[parent]):
            maximum[parent], distance[parent] = maximum[child], distance[child] + 1

    # Only nodes far from their maximum have a label, and only half of those.
    nearest = min(4, max(distance) / 2)
    far = [node for node, hops in enumerate(distance) if hops >= nearest]
    labelled = torch.tensor(rng.sample(far, (len(far) + 1) // 2))

    columns = torch.tensor(links).T
    downward, place = columns[:2], columns[2]
    return Data(
        x=torch.tensor(values),
        edge_index=torch.cat([downward, downward.flip(0)], dim=1),
        edge_type=torch.cat([place, place + MAX_CHILDREN]),
        query_index=labelled,
        y=torch.tensor(maximum)[labelled],
    )


class TreeAccuracy(Classification):
    def scores(self, outputs: Outputs) -> dict[str, float]:
        """A graph counts as right if all its labelled nodes are."""
        nodes, graphs = [], []
        for logits, batch in outputs:
            nodes.append((logits.argmax(-1) == batch.y).float())
            graphs.append(scatter(nodes[-1], batch.batch[batch.query_index], reduce="min"))
        return {
            "node_accuracy": torch.cat(nodes).mean().item(),
            "graph_accuracy": torch.cat(graphs).mean().item(),
        }


def main(argv: list[str] | None = None) -> Results:
    parser = make_parser(__doc__)
    add_model_options(parser, with_baselines=True)
    parser.add_argument("--trees", type=positive_int, default=800, help="half are for training")
    parser.add_argument("--embedding-dropout", type=float, default=0.1, help="on the first states")
    # Narrower than the authors' 150, so that a CPU trains it in minutes.
    parser.set_defaults(width=64, heads=2, layers=MAX_DEPTH, lr=1.5e-3, weight_decay=0.3)
    args = parse(parser, argv)

    rng = random.Random(args.seed)
    splits = Splits.cut([make_tree(rng) for _ in range(args.trees)], held_out=0.25)
    loaders = make_loaders(splits, args.batch_size)
    model = TokenClassifier(args, NUM_VALUES, embedding_size=30, num_relations=2 * MAX_CHILDREN)
    objective = TreeAccuracy(label_smoothing=0.1)
    return fit(f"tree_max-{model_name(args)}", model, loaders, objective, args)


if __name__ == "__main__":
    main()

"""A network that predicts one number for a molecule."""

from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import global_add_pool

from common.embedding import FeatureEmbedding


def readout_mlp(width: int) -> nn.Module:
    half, quarter = max(width // 2, 1), max(width // 4, 1)
    layers = [nn.Linear(width, half), nn.ReLU(), nn.Linear(half, quarter), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(quarter, 1), nn.Flatten(0))


class MoleculeModel(nn.Module):
    """Atom embeddings, `encoder(x, batch)`, a sum over the atoms, and an MLP."""

    def __init__(self, atom_sizes: list[int], width: int, encoder: nn.Module) -> None:
        super().__init__()
        self.embed = FeatureEmbedding(atom_sizes, width)
        self.encoder = encoder
        self.head = readout_mlp(width)

    def forward(self, batch: Batch) -> Tensor:
        x = self.encoder(self.embed(batch.x), batch)
        return self.head(global_add_pool(x, batch.batch, batch.num_graphs))

"""Link prediction: batches of triples, a loss over sampled entities, and filtered ranks.

A triple is a head, a relation and a tail. It makes two queries: for its tail, and through the
inverse relation, for its head.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.data import Data

SCORES = 2**22  # that are held at a time while ranking


def as_edges(triples: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    """`edge_index` and `edge_type`, with the inverse of relation `r` as `relations + r`."""
    head, relation, tail = triples.T
    index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
    return index, torch.cat([relation, relation + relations])


def as_queries(asked: Tensor, given: Tensor, relations: int) -> Data:
    """The graph of the triples `given`, and the queries of those `asked` with their answers `y`."""
    (entity, answer), relation = as_edges(asked, relations)
    edge_index, edge_type = as_edges(given, relations)
    queries = torch.stack([entity, relation])
    return Data(edge_index=edge_index, edge_type=edge_type, query_index=queries, y=answer)


class MaskedTriples:
    """Shuffled batches. A batch's graph lacks the triples that it asks for, as the test's does."""

    def __init__(self, triples: Tensor, relations: int, batch_size: int) -> None:
        self.triples, self.relations, self.batch_size = triples, relations, batch_size
        self.dataset = [Data(edge_index=triples.T)]  # for the run's fingerprint

    def __len__(self) -> int:
        return -(-len(self.triples) // self.batch_size)

    def __iter__(self) -> Iterator[Data]:
        batch_of = torch.randperm(len(self.triples)) % len(self)
        for batch in range(len(self)):
            asked = batch_of == batch
            yield as_queries(self.triples[asked], self.triples[~asked], self.relations)


class LinkPrediction:
    """For a model that returns a vector for each query and one for each entity."""

    higher_is_better = True

    def __init__(self, known: Tensor, nodes: int, relations: int, negatives: int) -> None:
        (entity, answer), relation = as_edges(known, relations)
        self.negatives = negatives
        self.pairs, row = (relation * nodes + entity).unique(return_inverse=True)
        marks = torch.ones(len(row), dtype=torch.bool).numpy()
        self.answers = csr_array((marks, (row.numpy(), answer.numpy())), (len(self.pairs), nodes))

    def loss(self, output: Any, batch: Data) -> Tensor:
        """Cross-entropy among the answer and some entities that all queries share."""
        queries, entities = output
        drawn = torch.randperm(len(entities), device=entities.device)[: self.negatives]
        right = (queries * entities.index_select(0, batch.y)).sum(1)
        others = (queries @ entities.index_select(0, drawn).T).logsumexp(1)
        return F.softplus(others - right).mean()

    def ranks(self, queries: Tensor, entities: Tensor, batch: Data) -> Tensor:
        """Filtered: no other true answer counts. A tie gets the mean of the ranks that it spans."""
        entity, relation = batch.query_index.cpu()
        rows, found = torch.searchsorted(self.pairs, relation * len(entities) + entity), []
        for at in torch.arange(len(rows)).split(max(SCORES // len(entities), 1)):
            scores = queries[at] @ entities.T
            right = scores.gather(1, batch.y[at, None])
            query, answer = map(torch.from_numpy, self.answers[rows[at].numpy()].nonzero())
            scores[query, answer] = -torch.inf
            found.append((scores.sub_(right).sign_().sum(1) + len(entities)) / 2 + 1)
        return torch.cat(found)

    def scores(self, outputs: Any) -> dict[str, float]:
        ranks = torch.cat([self.ranks(out[0], out[1], batch) for out, batch in outputs])
        hits = {f"hits@{k}": (ranks <= k).float().mean().item() for k in (1, 3, 10)}
        return {"mrr": ranks.reciprocal().mean().item(), **hits}

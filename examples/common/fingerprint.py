"""A digest of a run's data, which `--resume` compares."""

import hashlib
from collections.abc import Iterable

from torch import Tensor
from torch_geometric.data import Data

# Inputs and targets. What is computed from them may round differently on another machine.
FIELDS = ("x", "edge_index", "edge_type", "edge_attr", "query_index", "ptr", "y", "words")


def fingerprint(*splits: Iterable[Data]) -> str:
    """Changes with the content, the order or the split of any graph."""
    digest = hashlib.sha256()
    for split in splits:
        digest.update(b"split")
        for graph in split:
            for field in FIELDS:
                value = getattr(graph, field, None)
                if isinstance(value, Tensor):
                    digest.update(value.numpy(force=True).tobytes())
                    value = tuple(value.shape)
                digest.update(ascii(value).encode())
    return digest.hexdigest()

"""Reads a user's graph from a `.npz`, or from a `.pt` of a dict or a PyG `Data`."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from resrgat_fast.collate import edge_types
from resrgat_fast.core.layout import MAX_ITEMS, MAX_TYPES

from .workloads import Edges, joined

_KEYS = ("edge_index", "edge_type", "edge_attr", "x", "num_nodes", "node_ptr", "edge_ptr")
_SAVE = "write it with torch.save({'edge_index': tensor, ...}, path)"
# By the first class in the file that is not loaded.
_OF_PYG = {
    "torch_geometric.data.storage.BaseStorage": "a HeteroData; save its to_homogeneous()",
    "torch_geometric.data.batch.DynamicInheritanceGetter": "a Batch; save its to_dict()",
}


class BadGraph(ValueError):
    """Its text is one line, which follows the file's name."""


def _load_npz(path: Path) -> tuple[list[Any], dict[str, Any]]:
    if not zipfile.is_zipfile(path):
        raise BadGraph("is not a whole .npz archive; write it with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return list(archive), {key: archive[key] for key in _KEYS if key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadGraph(f"is damaged, or holds arrays that are not numbers ({error})") from None


def _load_pt(path: Path) -> tuple[list[Any], dict[str, Any]]:
    try:
        with torch.serialization.safe_globals([Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # what is not a pickle can end in any error
        if other := re.search(r"GLOBAL (\S+)", str(error)):
            unsafe = f"{other[1]}, which is not safe to load; {_SAVE}"
            raise BadGraph(f"holds {_OF_PYG.get(other[1], unsafe)}") from None
        raise BadGraph(f"is damaged, or torch.save did not write it; {_SAVE}") from None
    if isinstance(content, Data):
        content = content.to_dict()
    if not isinstance(content, Mapping):
        raise BadGraph(f"holds a {type(content).__name__}, not a dict or one PyG Data")
    return list(content), {key: content[key] for key in _KEYS if content.get(key) is not None}


def _tensor(key: str, value: Any) -> Tensor:
    """Of int64, or of floats."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            raise BadGraph(f"has a sparse {key}; save it as a dense tensor")
        value = value.detach().as_subclass(Tensor)
        return value if value.is_floating_point() else value.long()
    try:
        array = np.asarray(value)
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        return torch.from_numpy(array.astype(kind, casting="same_kind"))
    except (ValueError, TypeError):
        raise BadGraph(f"has an entry {key} that is not an array of numbers") from None


def _ids(key: str, ids: Tensor, limit: int) -> np.ndarray:
    if ids.is_floating_point():
        raise BadGraph(f"has floats in {key}, which must hold integers")
    if ids.numel() and (ids.min() < 0 or ids.max() >= limit):
        odd = ids.min() if ids.min() < 0 else ids.max()
        raise BadGraph(f"has {odd} in {key}, which is outside [0, {limit})")
    return ids.numpy()


def _edge_index(found: dict[str, Any]) -> np.ndarray:
    index = found["edge_index"]
    if index.ndim != 2 or 2 not in index.shape:
        raise BadGraph(f"has an edge_index of shape {list(index.shape)}, not [2, E] or [E, 2]")
    if not index.numel():
        raise BadGraph("has no edges")
    index = _ids("edge_index", index if len(index) == 2 else index.T, MAX_ITEMS)
    if "node_ptr" not in found or "edge_ptr" not in found:
        return index
    nodes, edges = (_ids(key, found[key].flatten(), MAX_ITEMS) for key in ("node_ptr", "edge_ptr"))
    counts = np.diff(edges)
    if len(nodes) != len(edges) or (counts < 0).any() or counts.sum() != index.shape[1]:
        raise BadGraph("has a node_ptr and an edge_ptr that do not divide its edges into graphs")
    return joined(index, nodes, edges)


def _num_nodes(found: dict[str, Any], index: np.ndarray) -> int:
    key: str | None = next((key for key in ("num_nodes", "node_ptr") if key in found), None)
    if key is not None and found[key].numel():
        nodes = int(_ids(key, found[key].flatten(), MAX_ITEMS)[-1])
    elif shape := getattr(found.get("x"), "shape", ()):
        key, nodes = "x", shape[0]
    else:
        return int(index.max()) + 1
    if index.max() >= nodes:
        raise BadGraph(f"has the node {index.max()} in edge_index, but {key} gives {nodes} nodes")
    return nodes


def read_graph(path: Path) -> Edges:
    """Raises `BadGraph`. Of `x` and of real edge features, only the shapes count."""
    if not path.is_file():
        raise BadGraph("is a folder" if path.is_dir() else "does not exist")
    load = {".npz": _load_npz, ".pt": _load_pt, ".pth": _load_pt}.get(path.suffix.lower())
    if load is None:
        raise BadGraph("must be a .npz or a .pt")
    try:
        path.open("rb").close()
    except OSError as error:
        raise BadGraph(f"cannot be read: {error.strerror}") from None
    keys, found = load(path)
    if "edge_index" not in found:
        raise BadGraph(f"has no edge_index; its keys are {keys[:12]}")
    found = {key: value if key == "x" else _tensor(key, value) for key, value in found.items()}
    index = _edge_index(found)
    count, types, attr = index.shape[1], edge_types(found), found.get("edge_attr")
    if "edge_type" not in found and types is not None:
        key, attr = "edge_attr", None
    else:
        key, types = "edge_type", torch.zeros(count, dtype=torch.long) if types is None else types
    if types.shape not in ((count,), (count, 1)):
        raise BadGraph(f"has {count} edges, but an {key} of shape {list(types.shape)}")
    if attr is not None and attr.shape[:1] != (count,):
        raise BadGraph(f"has {count} edges, but an edge_attr of shape {list(attr.shape)}")
    kinds = _ids(key, types.flatten(), MAX_TYPES)
    edge_dim = None if attr is None else attr.numel() // count or None
    return Edges(index, kinds, _num_nodes(found, index), int(kinds.max()) + 1, path.name, edge_dim)

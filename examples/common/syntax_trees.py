"""Functions as syntax trees whose target is the function's name, as in ogbg-code2.

A graph has `x` (node type, attribute, depth), and `words`, the parts of the name.
"""

import ast
import os
import re
import sysconfig
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from common.datasets import SPLITS, ogb_dataset
from common.training import Splits

NUM_RELATIONS = 4  # tree and next-token edges, both ways; the layer adds the self edges
MAX_DEPTH = 20
NAME_LENGTH = 5
UNKNOWN, END = "<unknown>", "<end>"
MASK = "<name>"
NOT_LIBRARY_CODE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Vocabulary:
    """The commonest tokens; all others share an index."""

    def __init__(self, tokens: Iterable[str], size: int) -> None:
        self.tokens = [UNKNOWN, END, *(token for token, _ in Counter(tokens).most_common(size))]
        self._indices = {token: index for index, token in enumerate(self.tokens)}

    def commonest(self, count: int) -> list[str]:
        return self.tokens[2 : 2 + count]

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self._indices.get(token, 0) for token in tokens]

    def encode_name(self, words: list[str]) -> Tensor:
        return torch.tensor([self.encode([*words, *[END] * NAME_LENGTH][:NAME_LENGTH])])

    def decode_name(self, indices: list[int]) -> list[str]:
        return list(takewhile(END.__ne__, (self.tokens[index] for index in indices)))


class Trees(NamedTuple):
    splits: Splits
    feature_sizes: list[int]
    words: Vocabulary


def _graph(x: Tensor, tree: Tensor, has_attribute: Tensor, name: list[str], y: Tensor) -> Data:
    """Adds next-token edges, along the nodes with an attribute, and the reverse of every edge."""
    tokens = has_attribute.view(-1).nonzero().view(-1)
    chain = torch.stack([tokens[:-1], tokens[1:]])
    edges = [tree, tree.flip(0), chain, chain.flip(0)]
    edge_type = torch.repeat_interleave(torch.tensor([part.size(1) for part in edges]))
    return Data(x, torch.cat(edges, dim=1), y=y, edge_type=edge_type, words=name)


class _Node(NamedTuple):
    kind: str
    attribute: str
    depth: int
    parent: int


class _Tree(NamedTuple):
    nodes: list[_Node]
    words: list[str]


def split_name(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def flatten(function: Function) -> list[_Node]:
    """The nodes in depth-first order. The name is masked wherever it occurs."""
    nodes: list[_Node] = []
    stack: list[tuple[ast.AST, int, int]] = [(function, 0, -1)]
    while stack:
        node, depth, parent = stack.pop()
        fields = (field for _, field in ast.iter_fields(node))
        attribute = next((str(f)[:40] for f in fields if isinstance(f, str | int | float)), "")
        if attribute == function.name[:40]:
            attribute = MASK
        children = [c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr_context)]
        stack += [(child, depth + 1, len(nodes)) for child in reversed(children)]
        nodes.append(_Node(type(node).__name__, attribute, min(depth, MAX_DEPTH), parent))
    return nodes


def _functions(scope: ast.Module | ast.ClassDef) -> Iterator[Function]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node)
        elif isinstance(node, Function):
            if ast.get_docstring(node, clean=False) is not None:
                del node.body[0]  # it would often give the name away
            yield node


def _read_trees(path: Path, max_nodes: int) -> list[_Tree]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the parsed code's style
            module = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        print(f"Skipped {path}: {error}")
        return []
    trees = (_Tree(flatten(function), split_name(function.name)) for function in _functions(module))
    return [tree for tree in trees if tree.words and len(tree.nodes) <= max_nodes]


def load_source(folder: Path | None, max_nodes: int, vocabulary_size: int) -> Trees:
    """Parses the Python files in `folder`, or the standard library. A file is in one split."""
    folder = folder or Path(sysconfig.get_path("stdlib"))
    parts: list[list[_Tree]] = [[], [], []]
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - NOT_LIBRARY_CODE)
        for path in (Path(parent, name) for name in sorted(files) if name.endswith(".py")):
            tenth = zlib.crc32(path.relative_to(folder).as_posix().encode()) % 10
            parts[max(tenth - 7, 0)] += _read_trees(path, max_nodes)
    if not all(parts):
        raise SystemExit(f"{folder} has too few Python files with functions for three splits")

    train_nodes = [node for tree in parts[0] for node in tree.nodes]
    kinds = Vocabulary((node.kind for node in train_nodes), vocabulary_size)
    attributes = Vocabulary((node.attribute for node in train_nodes), 2 * vocabulary_size)
    words = Vocabulary((word for tree in parts[0] for word in tree.words), vocabulary_size)

    def convert(tree: _Tree) -> Data:
        kind, attribute, depth, parent = zip(*tree.nodes, strict=True)
        x = torch.tensor([kinds.encode(kind), attributes.encode(attribute), depth]).T
        links = torch.tensor([parent, range(len(parent))])[:, 1:]
        has_attribute = torch.tensor([bool(text) for text in attribute])
        return _graph(x, links, has_attribute, tree.words, words.encode_name(tree.words))

    splits = Splits(*([convert(tree) for tree in part] for part in parts))
    return Trees(splits, [len(kinds.tokens), len(attributes.tokens), MAX_DEPTH + 1], words)


def load_ogb(root: Path, vocabulary_size: int) -> Trees:
    dataset = ogb_dataset("ogbg-code2", root)
    indices = dataset.get_idx_split()
    train_words = (word for graph in dataset[indices["train"]] for word in graph.y)
    words = Vocabulary(train_words, vocabulary_size)
    num_kinds, num_attributes = (dataset.x.amax(0) + 1).tolist()

    def convert(graph: Data) -> Data:
        x = torch.cat([graph.x, graph.node_depth.clamp(max=MAX_DEPTH)], dim=1)
        y = words.encode_name(graph.y)
        return _graph(x, graph.edge_index, graph.node_is_attributed, graph.y, y)

    dataset.transform = convert  # on each access, as 450,000 converted graphs take much memory
    splits = Splits(*(dataset[indices[split]] for split in SPLITS))
    return Trees(splits, [num_kinds, num_attributes, MAX_DEPTH + 1], words)

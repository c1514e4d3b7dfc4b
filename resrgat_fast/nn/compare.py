"""What `accelerate` does for one model on one input."""

import contextlib
import copy
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing

from ..backends import backend_for
from ..core.meters import time_in_turns, with_peak_memory
from ..core.private import tree_map
from ..graph import Graph, HoldsGraph
from ..ops.prepare import forget_recent
from .accelerate import check_model, is_ours, swap, why_left
from .modules import why_propagate
from .pyg_layers import DropIn
from .pyg_layers.paths import Reason, Removable, recording
from .resrgat import ResRGAT

SECONDS = 2.0  # for timing both models. Each takes three steps at least.


class LayerPath(NamedTuple):
    name: str
    kind: str
    on_kernels: bool  # in all its calls
    path: str


class Cost(NamedTuple):
    """Of one step: its median time, and the most memory that it adds to the model and inputs."""

    seconds: float
    peak_bytes: int


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table. `stock` and `difference` are None if PyG ran out of GPU memory."""

    layers: list[LayerPath]
    step: str  # what was timed
    stock: Cost | None
    accelerated: Cost
    difference: float | None  # the largest between the two models' outputs in eval mode
    largest_output: float

    @property
    def speedup(self) -> float | None:
        return None if self.stock is None else self.stock.seconds / self.accelerated.seconds

    def __repr__(self) -> str:
        layers = [(each.name or "(the model)", each.kind, each.path) for each in self.layers]
        costs = [(self.step, "time", "peak memory")]
        for name, cost in (("stock", self.stock), ("accelerated", self.accelerated)):
            if cost is None:
                costs.append((name, "-", "out of memory"))
            else:
                costs.append((name, f"{cost[0] * 1e3:,.2f} ms", f"{cost[1] / 1e6:,.2f} MB"))
        parts = [_table([("layer", "class", "runs on"), *layers])] * bool(layers)
        if self.stock is None:
            return "\n\n".join([*parts, _table(costs)])
        memory = max(self.stock.peak_bytes, 1) / max(self.accelerated.peak_bytes, 1)
        costs.append(("stock / accelerated", f"{self.speedup:.2f}x", f"{memory:.2f}x"))
        difference = f"{self.difference:.1e}, in outputs of up to {self.largest_output:.1e}"
        return "\n\n".join(
            [*parts, _table(costs), f"largest difference in eval mode: {difference}"]
        )


def _table(rows: list[tuple[str, str, str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _map(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """New lists, dictionaries and `Data` objects, with `function` of each tensor in them."""

    def each(leaf: Any) -> Any:
        if isinstance(leaf, BaseData):
            leaf = copy.copy(leaf)
            for store in leaf.stores:
                store.update({key: _map(function, value) for key, value in store.items()})
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(each, tree)


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def _detached(tensors: list[Tensor]) -> dict[int, Any]:
    """Copies by the ids of their originals, cut off from the graph that made those."""
    return {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as a pruned weight."""
    held = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in held if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, _detached(computed))


@contextlib.contextmanager
def _same_draws(devices: set[torch.device]) -> Iterator[None]:
    """Puts each generator back. PyG's samplers draw from Python's and NumPy's too."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Trial:
    """A copy of the model, with its own copy of the arguments."""

    def __init__(self, model: nn.Module, arguments: Any) -> None:
        copies = _detached(_tensors(arguments))
        self.model, self.arguments = _copy(model), _map(lambda t: copies[id(t)], arguments)
        self.leaves = [*self.model.parameters(), *copies.values()]

    def forward(self) -> list[Tensor]:
        args, kwargs = _map(lambda tensor: tensor, self.arguments)
        outs = _tensors(self.model(*args, **kwargs))
        torch.clear_autocast_cache()
        return [t if t.layout is torch.strided else t.to_sparse().coalesce().values() for t in outs]

    def evaluate(self) -> list[Tensor]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.no_grad():
            outs = [out for out in self.forward() if out.numel()]
        for module, training in modes.items():
            module.training = training
        scores = [out for out in outs if out.is_floating_point()]  # ids would hide their scale
        return [out.cpu().double() for out in scores or outs]

    def step(self) -> bool:
        """Forward, and backward if there is anything to differentiate."""
        outs = [out for out in self.forward() if out.requires_grad]
        torch.autograd.backward(outs, [torch.ones_like(out) for out in outs])
        for leaf in self.leaves:
            leaf.grad = None
        forget_recent()  # the next step sorts its edges, as it would those of a new batch
        return bool(outs)


def _describe(reason: Reason, backend: str) -> str:
    if reason is None:
        return "the PyTorch reference" if backend == "reference" else f"the {backend} kernels"
    cause = f"{reason.cause}; {reason.remedy}" if isinstance(reason, Removable) else reason
    return f"PyG's code: {cause}"


def _path(name: str, layer: nn.Module, calls: list[Reason], backend: str) -> LayerPath:
    if not is_ours(layer):
        calls = [f"it {why_left(layer)}"]
    elif not isinstance(layer, DropIn):
        calls = [why_propagate(layer)]
    counts = Counter(_describe(reason, backend) for reason in calls)
    path = " / ".join(f"{way} ({n} of {len(calls)} calls)" for way, n in counts.items())
    path = path if len(counts) > 1 else next(iter(counts), "nothing: it was not called")
    if is_ours(layer) and not isinstance(layer, DropIn):
        path += ", in the stock model too"
    on_kernels = set(calls) == {None} and backend != "reference"
    return LayerPath(name, type(layer).__name__, on_kernels, path)


def _largest(tensors: list[Tensor]) -> float:
    """NaN if there is one, or if there are no tensors."""
    return torch.stack([t.abs().max() for t in tensors]).max().item() if tensors else torch.nan


def _difference(found: list[Tensor], expected: list[Tensor]) -> float:
    if [t.shape for t in found] != [t.shape for t in expected]:
        return torch.inf
    return _largest([(a - b).where(a != b, 0) for a, b in zip(found, expected, strict=True)])


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` with PyG's layers and with ours, forward and backward.

    Both run on copies, in the mode that `model` is in. The model, the arguments and the random
    generators stay as they were. Print the result.
    """
    check_model(model)
    if any(isinstance(each, (Graph, HoldsGraph)) for each in (*args, *kwargs.values())) and not any(
        is_ours(each) and not isinstance(each, DropIn) for each in model.modules()
    ):
        raise TypeError("PyG's own layers take no prepared graph: pass edge_index to compare")
    arguments = args, kwargs
    devices = {t.device for t in (*model.parameters(), *model.buffers(), *_tensors(arguments))}
    device = max(devices, key=lambda each: (each.type != "cpu", str(each)), default="cpu")
    with _same_draws(devices), torch.inference_mode(False), torch.enable_grad():
        # PyG names the code of a copied `Sequential` by a draw. The caller's next one must differ.
        random.seed()
        return _compare(model, arguments, torch.device(device), devices)


def _compare(
    model: nn.Module, arguments: Any, device: torch.device, devices: set[torch.device]
) -> Comparison:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        first = _Trial(model, arguments)  # it draws the lazy weights, for both models
        model = swap(first.model, True)
        with recording(), torch.no_grad():
            first.forward()
    ours, stock = _Trial(model, arguments), _Trial(model, arguments)
    swap(ours.model, True), swap(stock.model, False)
    with recording():
        with _same_draws(devices):
            found = ours.evaluate()
        trials, difference = [ours], None
        with contextlib.suppress(torch.OutOfMemoryError):
            expected = stock.evaluate()
            stock.step()
            trials, difference = [ours, stock], _difference(found, expected)
        with recording() as paths, torch.compiler.set_stance("force_eager"):
            differentiates = ours.step()
        ours.step()  # a compiled model warms up
        times = time_in_turns([trial.step for trial in trials], device, SECONDS)
        peaks = [with_peak_memory(trial.step, device)[1] for trial in trials]
    cost, *others = map(Cost, map(statistics.median, times), peaks)
    layers = [
        _path(name, layer, paths.get(layer, []), backend_for(device))
        for name, layer in ours.model.named_modules()
        if isinstance(layer, MessagePassing) and not isinstance(layer, ResRGAT)  # a mere stack
    ]
    step = f"{'forward and backward' if differentiates else 'forward'} on {device}"
    return Comparison(layers, step, next(iter(others), None), cost, difference, _largest(found))

"""Whether a layer's modules are as it built them, so that kernels may stand in for their calls.

`read_linear` and `read_norm` give a module's weights if they say all that it does, and None if it
must be called. They are asked in every call, so an edit at any time is seen.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..core.precision import NORM_EPS, cast, linear, without_autocast
from ..core.private import child, is_compiling, is_observed, pre_hooks, unhooked_parameters
from ..ops.signature import PLAIN

Layer = TypeVar("Layer", bound=type[pyg.MessagePassing])
Weights = tuple[Tensor, Tensor | None]
Kinds = tuple[type[nn.Module], ...]


class Computed(tuple[Tensor, Tensor | None]):
    """Weights that a hook, a parametrization or an adapter gave, perhaps for this call alone."""


LINEARS, _NORMS, _SUMS = (nn.Linear, pyg.Linear), (nn.LayerNorm,), (pyg.SumAggregation,)
SUM_OR_MEAN = (*_SUMS, pyg.MeanAggregation)
_READ = (*LINEARS, *_NORMS, *SUM_OR_MEAN, nn.Sigmoid, pyg.HeteroLinear, pyg.HeteroDictLinear)
_FORWARDS = {kind: kind.forward for kind in _READ}
_SET_A_WEIGHT = (BasePruningMethod, SpectralNorm, WeightNorm)  # forward pre-hooks that do no more
_STEPS = ("message", "aggregate", "update", "edge_update", "message_and_aggregate")


def as_built(module: Any, kinds: Kinds) -> Mapping[str, Any] | None:
    """The quick test. It gives the parameters of a module that is exactly one of `kinds`, and whose
    call runs nothing but that class's own `forward`.
    """
    kind = type(module)
    return (
        unhooked_parameters(module) if kind in kinds and kind.forward is _FORWARDS[kind] else None
    )


def _stated_shape(module: Any) -> tuple[int, ...]:
    if isinstance(module, nn.LayerNorm):
        return module.normalized_shape
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return module.out_channels, module.in_channels


def _computed(module: Any, kinds: Kinds, shape: tuple[int, ...], bias: bool) -> Weights | None:
    """The weights of a module that differs from that only in where they come from.

    Computing them may advance a spectral norm, so all that rules a module out comes first.
    """
    if not isinstance(module, kinds) or unhooked_parameters(module, but_pre_hooks=True) is None:
        return None
    kind, hooks = parametrize.type_before_parametrizations(module), pre_hooks(module).values()
    if (
        kind not in kinds
        or type(module).forward is not _FORWARDS[kind]
        or bias != _has_bias(module)
        or shape != _stated_shape(module)
    ):
        return None
    if not all(isinstance(hook, _SET_A_WEIGHT) for hook in hooks):
        return None
    for hook in hooks:
        hook(module, ())
    weights = Computed((module.weight, module.bias))  # type: ignore[arg-type]
    return weights if _is_ordinary(weights[0]) else None


def _read(module: Any, kinds: Kinds, shape: tuple[int, ...], bias: bool) -> Weights | None:
    own: Any = as_built(module, kinds)
    if own and type(weight := own.get("weight")) in PLAIN and "bias" in own:
        return (weight, own["bias"]) if bias != (own["bias"] is None) else None
    return _computed(module, kinds, shape, bias)


def _has_bias(module: nn.Module) -> bool:
    """Without computing it."""
    return parametrize.is_parametrized(module, "bias") or module.bias is not None


def _is_ordinary(weight: Any) -> bool:
    """A quantised or sharded subclass gives `linear` a meaning of its own. A tracer's does not."""
    return type(weight) in PLAIN or (isinstance(weight, Tensor) and is_compiling())


def _read_lora(module: Any, shape: tuple[int, ...], bias: bool) -> Weights | None:
    """`W + scaling * B A`, where PEFT's LoRA layer adds just that."""
    lora = sys.modules.get("peft.tuners.lora.layer")
    if lora is None or type(module) is not lora.Linear:
        return None
    if unhooked_parameters(module) is None or (module.disable_adapters and module.merged):
        return None
    idle = module.disable_adapters or module.merged
    names = [name for name in module.active_adapters if name in module.lora_A and not idle]
    for name in names:
        factors, dropout = (module.lora_A[name], module.lora_B[name]), module.lora_dropout[name]
        drops = type(dropout) is not nn.Identity and (
            type(dropout) is not nn.Dropout or dropout.training
        )
        if drops or name in module.lora_variant:
            return None
        if not all(as_built(factor, LINEARS) and factor.bias is None for factor in factors):
            return None
    if (base := _read(module.base_layer, LINEARS, shape, bias)) is None:
        return None
    weight = base[0]
    with without_autocast(weight.device):
        for name in names:
            first, second = module.lora_A[name].weight, module.lora_B[name].weight
            wide = torch.promote_types(weight.dtype, first.dtype)
            factors = cast(second, wide), cast(first, wide)
            weight = torch.addmm(cast(weight, wide), *factors, alpha=module.scaling[name])
    return Computed((cast(weight, base[0].dtype), base[1]))


def read_linear(module: Any, outputs: int, inputs: int, bias: bool) -> Weights | None:
    """`bias` says whether there must be one."""
    shape = outputs, inputs
    weights = _read(module, LINEARS, shape, bias) or _read_lora(module, shape, bias)
    if weights is None or weights[0].shape != shape:
        return None
    return weights if weights[1] is None or weights[1].shape == (outputs,) else None


def read_norm(module: Any, width: int) -> Weights | None:
    if not isinstance(module, nn.LayerNorm) or module.eps != NORM_EPS:
        return None
    shape = (width,)
    weights = _read(module, _NORMS, shape, True)
    if weights is None or weights[1] is None or module.normalized_shape != shape:
        return None
    return weights if weights[0].shape == shape and weights[1].shape == shape else None


def apply_linear(
    module: Any, weights: Weights | None, x: Tensor, given: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """The product in `dtype`, if it has `weights`. Else its call on the caller's dtype, `given`."""
    if weights is None:
        return cast(module(cast(x, given)), dtype)
    with without_autocast(x.device):
        return linear(cast(x, dtype), *weights)


def apply_norm(module: nn.Module, x: Tensor, given: torch.dtype) -> Tensor:
    """In the dtype of `x`."""
    return normalise(module, read_norm(module, x.shape[1]), x, given)


def normalise(module: nn.Module, weights: Any, x: Tensor, given: torch.dtype) -> Tensor:
    if weights is None:
        return cast(module(cast(x, given)), x.dtype)
    gain, shift = (cast(weight, x.dtype) for weight in weights)
    with without_autocast(x.device):
        return F.layer_norm(x, gain.shape, gain, shift, NORM_EPS)


def watch_steps(layer: Layer) -> Layer:
    """Notes the message-passing steps for which a class's kernels stand in."""
    layer.built_steps = tuple(getattr(layer, step) for step in _STEPS)
    return layer


def _are_pygs(propagate: Any, edge_updater: Any) -> bool:
    """PyG generates both for each class, in modules whose names end with theirs."""
    ends = "_propagate", "_edge_updater", ".message_passing"
    first, second = getattr(propagate, "__module__", ""), getattr(edge_updater, "__module__", "")
    return first.endswith(ends) and second.endswith(ends)


def why_propagate(layer: Any, aggregations: Kinds = _SUMS) -> str | None:
    """Why the layer must run PyG's `propagate`, edge by edge; or None."""
    if is_observed(layer):
        return "an explainer or a message-passing hook is attached"
    kind, own = type(layer), layer.__dict__
    steps = kind.message, kind.aggregate, kind.update, kind.edge_update, kind.message_and_aggregate
    replaced = "message" in own or "aggregate" in own or "update" in own or "edge_update" in own
    if replaced or "message_and_aggregate" in own or steps != kind.built_steps:
        return "a step of its message passing is overridden"
    if not _are_pygs(
        own.get("propagate", kind.propagate), own.get("edge_updater", kind.edge_updater)
    ):
        return "its propagate is overridden"
    aggregation = child(layer, "aggr_module")
    if aggregation is not None and as_built(aggregation, aggregations) is None:
        return "the kernels lack its aggregation, or that has a hook"
    return None

"""Every private name of torch and PyG that the package uses.

A release may move any of them. `tests/test_private.py` then fails, and this file alone changes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import Module
from torch.nn.modules import module as modules
from torch_geometric.nn import MessagePassing

TORCH_LIBRARY = torch._C.__file__

# `torch.backends.cuda.matmul.fp32_precision`, at a tenth of the cost
matmul_precision = torch._C._get_fp32_precision_getter
transforms_are_active = torch._C._are_functorch_transforms_active


def is_compiling() -> bool:
    """In this thread. `torch.compiler.is_compiling()` is true in all threads while one compiles."""
    return torch.compiler.is_dynamo_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0 and torch.compiler.is_compiling()
    )


def is_exporting() -> bool:
    # In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    return torch.compiler._is_exporting_flag and is_compiling()


def needs_standard_ops() -> bool:
    """Whether export, tracing, forward mode or `torch.func` must see PyTorch's own ops only."""
    return (
        (torch.compiler._is_exporting_flag and is_compiling())
        or transforms_are_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_recorded() -> bool:
    """Whether a compiler is recording ops, so that tensors' values may not be read."""
    return torch.compiler.is_dynamo_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0
        and (torch.compiler.is_compiling() or get_proxy_mode() is not None)
    )


def are_batched(grads: tuple[Tensor | None, ...]) -> bool:
    """Whether backward runs under `vmap`, or for a vectorised Jacobian."""
    for grad in grads:
        if grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad):
            return True
    return transforms_are_active()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its support for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,arg-type]


def is_observed(layer: MessagePassing) -> bool:
    """Whether an explainer or a message-passing hook expects to see each edge's message."""
    state = layer.__dict__
    return bool(
        state["_explain"]
        or state["_propagate_forward_pre_hooks"]
        or state["_propagate_forward_hooks"]
        or state["_message_forward_pre_hooks"]
        or state["_message_forward_hooks"]
        or state["_aggregate_forward_pre_hooks"]
        or state["_aggregate_forward_hooks"]
        or state["_edge_update_forward_pre_hooks"]
        or state["_edge_update_forward_hooks"]
    )


_GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)


def pre_hooks(module: Module) -> Mapping[int, Any]:
    return module._forward_pre_hooks


def unhooked_parameters(module: Module, but_pre_hooks: bool = False) -> Mapping[str, Any] | None:
    """Its own parameters, if its call runs its class's `forward` and nothing else."""
    state = module.__dict__
    if (
        (state["_forward_pre_hooks"] and not but_pre_hooks)
        or state["_forward_hooks"]
        or state["_backward_pre_hooks"]
        or state["_backward_hooks"]
        or "forward" in state
        or any(_GLOBAL_HOOKS)
    ):
        return None
    return state["_parameters"]


def child(module: Module, name: str) -> Any:
    """A submodule, as `getattr` gives it at ten times the cost."""
    own = module._modules
    return own[name] if name in own else getattr(module, name)


def parameter(module: Module, name: str) -> Any:
    """The same for a parameter, which may have become an attribute, a buffer or a property."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def explainer_mask(layer: MessagePassing) -> Tensor:
    return layer._edge_mask.sigmoid() if layer._apply_sigmoid else layer._edge_mask


class Explainable(MessagePassing):
    """A base for subclasses of PyG's own layers, which explainers would otherwise miss."""

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        super()._set_jittable_templates(raise_on_error)
        # Explainers fall back on this. A subclass would get its parent's generated method, which
        # ignores their mask.
        type(self)._orig_propagate = MessagePassing.propagate

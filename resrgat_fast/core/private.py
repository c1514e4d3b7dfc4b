"""Every private name of torch and PyG that the package uses.

A release may move any of them. A test then fails, and this file alone changes.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils import _pytree, checkpoint, flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.module_tracker import ModuleTracker
from torch_geometric.nn import MessagePassing

TORCH_LIBRARY = torch._C.__file__
GCN_CACHE = "_cached_edge_index"  # the attribute in which `GCNConv` keeps its normalised edges

# `torch.backends.cuda.matmul.fp32_precision`, at a tenth of the cost
matmul_precision = torch._C._get_fp32_precision_getter
transforms_are_active = torch._C._are_functorch_transforms_active
tree_map = _pytree.tree_map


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


def is_recorded(or_counted: bool = False) -> bool:
    """Whether a compiler records ops, so that values may not be read; or FLOPs are counted."""
    return torch.compiler.is_dynamo_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0
        and (
            torch.compiler.is_compiling()
            or get_proxy_mode() is not None
            or (or_counted and _counts_flops())
        )
    )


def _counts_flops() -> bool:
    modes = _get_current_dispatch_mode_stack()
    return any(isinstance(mode, flop_counter._FlopCounterMode) for mode in modes)


def _locals_of_caller(code: Any) -> dict[str, Any] | None:
    """Those of the innermost running call of a function."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def fills_tensors_later() -> bool:
    """Whether `torch.load` is reading its legacy format, where data follows all objects."""
    return _locals_of_caller(torch.serialization._legacy_load.__code__) is not None


_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_mode_is_on = torch._C._is_fwd_grad_enabled  # a Function's forward turns it off


def innermost_checkpoint() -> Any:
    """An object that stands for the running pass of `torch.utils.checkpoint`, or None."""
    if not _forward_mode_is_on() and not torch.is_inference_mode_enabled():
        found = _locals_of_caller(checkpoint.CheckpointFunction.forward.__code__)
        return None if found is None else found["ctx"]
    hooks = _top_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", 0) == checkpoint.__name__ else None


def wrap_recomputation(running: Any, wrap: Callable[[Any], Any]) -> bool:
    """Wraps, once, the function that a checkpoint reruns. False if `running` is such a rerun."""
    holder, name = running, "run_function"
    if not hasattr(running, name):
        cells = dict(zip(running.__code__.co_freevars, running.__closure__, strict=True))
        if "frame" not in cells:
            return False
        holder, name = cells["frame"].cell_contents, "recompute_fn"
    if not hasattr(holder, "resrgat_fast_wrapped"):
        holder.resrgat_fast_wrapped = True
        setattr(holder, name, wrap(getattr(holder, name)))
    return True


def of_all_graphs(ids: Tensor) -> Tensor:
    """Under `vmap`, the whole stack, whose values may be read."""
    return torch.func.debug_unwrap(ids) if transforms_are_active() and not is_compiling() else ids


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
        or state["_message_and_aggregate_forward_pre_hooks"]
        or state["_message_and_aggregate_forward_hooks"]
        or state["_edge_update_forward_pre_hooks"]
        or state["_edge_update_forward_hooks"]
    )


_GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)


def _hooks_only_count_flops() -> bool:
    """The counter's own hooks must not change the work that it counts."""
    if torch.compiler.is_dynamo_compiling() or not _counts_flops():
        return False
    owners = [getattr(hook, "__self__", None) for kind in _GLOBAL_HOOKS for hook in kind.values()]
    return all(isinstance(owner, ModuleTracker) for owner in owners)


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
        or (any(_GLOBAL_HOOKS) and not _hooks_only_count_flops())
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


def num_entries(matrix: Tensor) -> int:
    """Of a sparse tensor, coalesced or not."""
    return matrix._nnz()


def become(layer: Any, kind: type) -> None:
    """Changes a layer's class. Its inspector names that too, and would do so in a pickle."""
    layer.__class__ = layer.inspector._cls = kind


def explainer_mask(layer: MessagePassing) -> Tensor:
    return layer._edge_mask.sigmoid() if layer._apply_sigmoid else layer._edge_mask


class Explainable(MessagePassing):
    """A base for subclasses of PyG's own layers, which explainers would otherwise miss."""

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        super()._set_jittable_templates(raise_on_error)
        # Explainers fall back on this. A subclass would get its parent's generated method, which
        # ignores their mask.
        type(self)._orig_propagate = MessagePassing.propagate

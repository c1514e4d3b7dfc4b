"""Turns a reference function and its kernels into a differentiable, compilable op."""

import itertools
import typing
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..backends import backend_for, kernels
from ..layout import View
from ..precision import cast, without_autocast
from ..signatures import Gradients, accumulator

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Outputs = tuple[Tensor, ...]

READS_VALUES = (torch.Tag.cudagraph_unsafe,)  # the tags of an op that waits for the device

_library = torch.library.Library("resrgat_fast", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    View: "SymInt[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
}


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a call must go through a registered op, because its data may not be read."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or (torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None)
    )


def _launch(step: Callable[..., Any], backend: str, inputs: Any, *rest: Any) -> Any:
    """Runs a backend's steps on the inputs' device, out of autocast's reach."""
    first = inputs[0]
    if first.is_cpu and not torch.is_autocast_enabled("cpu"):
        return step(kernels(backend), inputs, *rest)
    with torch.cuda.device_of(first), without_autocast(first.device):
        return step(kernels(backend), inputs, *rest)


class Primitive(Generic[Inputs]):
    """An op on the fields of a named tuple from `signatures`, whose tensors come first.

    Eager calls use an autograd function; traced calls use `torch.ops.resrgat_fast.<name>`. Both
    save the inputs alone. Second derivatives go through the reference.

    Args:
        reference: the op in PyTorch. It gives the op its name.
        fake: empty outputs of the right shapes and dtypes.
        forward, backward: steps shared by the kernel backends, given a backend's launchers. By
            default the launchers `<name>_forward` and `<name>_backward` do it all.
        rounds: whether the backends that compute halves in float32 round their results to the
            dtype of the first input.
    """

    def __init__(
        self,
        signature: type[Inputs],
        reference: Callable[[Inputs], Outputs],
        fake: Callable[[Inputs], Outputs],
        *,
        forward: Callable[[ModuleType, Inputs], Outputs] | None = None,
        backward: Callable[[ModuleType, Inputs, Outputs, set[str]], Gradients] | None = None,
        rounds: bool = True,
    ) -> None:
        name = reference.__name__
        types = {key: _SCHEMA_TYPES[hint] for key, hint in typing.get_type_hints(signature).items()}
        self.signature: Any = signature
        self.reference, self.rounds = reference, rounds
        self.fields = list(types)
        self.views = [i for i, kind in enumerate(types.values()) if kind == "SymInt[]"]
        self.num_tensors = sum(kind.startswith("Tensor") for kind in types.values())
        self.forward = forward or (lambda by, *args: getattr(by, f"{name}_forward")(*args))
        self.backward = backward or (lambda by, *args: getattr(by, f"{name}_backward")(*args))

        arguments = ", ".join(f"{kind} {key}" for key, kind in types.items()) + ", str backend"
        self.forward_op = self._register(
            f"{name}({arguments}) -> Tensor[]",
            lambda *args: _unaliased(self._run_forward(self._inputs(args), args[-1]), args),
            lambda *args: list(fake(self._inputs(args))),
        )
        self.backward_op = self._register(
            f"{name}_backward(Tensor[] grads, int[] needs, {arguments}) -> Tensor[]",
            self._registered_backward,
            lambda grads, needs, *args: [args[i].new_empty(args[i].shape) for i in needs],
        )
        torch.library.register_autograd(
            self.forward_op,
            self._differentiate,
            setup_context=lambda ctx, inputs, output: self._save(ctx, inputs),
            lib=_library,
        )
        methods = {
            "forward": staticmethod(self._eager_forward),
            "backward": staticmethod(lambda ctx, *grads: self._differentiate(ctx, grads)),
        }
        function = type(signature.__name__, (torch.autograd.Function,), methods)
        # `Function.apply` only adds support for `torch.func`, which gets the reference.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc,arg-type]

    def __call__(self, inputs: Inputs, backend: str | None = None) -> Outputs:
        first = inputs[0]
        backend = backend or backend_for(first.device)
        if backend == "reference":
            outputs = self._run_reference(inputs)
        else:
            args = self._upcast(inputs) if backend == "cpu" else inputs
            if is_symbolic(first):
                outputs = tuple(self.forward_op(*args, backend))
            else:
                outputs = self.apply(*args, backend)
        if self.rounds and backend != "triton" and outputs[0].dtype != first.dtype:
            return tuple(output.to(first.dtype) for output in outputs)
        return outputs

    @staticmethod
    def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"resrgat_fast::{name}", fake, lib=_library)
        return getattr(torch.ops.resrgat_fast, name).default

    def _inputs(self, args: Sequence[Any]) -> Inputs:
        fields = list(args[: len(self.fields)])
        for i in self.views:  # the dispatcher turns them into lists
            fields[i] = View._make(fields[i])
        return self.signature._make(fields)

    def _upcast(self, inputs: Inputs) -> list[Any]:
        dtype = accumulator(inputs[0].dtype)
        tensors = [
            tensor
            if tensor is None or tensor.dtype == dtype or not tensor.is_floating_point()
            else tensor.to(dtype)
            for tensor in inputs[: self.num_tensors]
        ]
        return [*tensors, *inputs[self.num_tensors :]]

    def _run_reference(self, inputs: Inputs) -> Outputs:
        with without_autocast(inputs[0].device):
            return self.reference(self.signature(*self._upcast(inputs)))

    def _run_forward(self, inputs: Inputs, backend: str) -> Outputs:
        return tuple(_launch(self.forward, backend, inputs))

    def _run_backward(
        self, inputs: Inputs, backend: str, grads: Sequence[Tensor], needs: Sequence[int]
    ) -> list[Tensor]:
        names = [self.fields[i] for i in needs]
        found = _launch(self.backward, backend, inputs, tuple(grads), set(names))
        return [cast(found[name], inputs[i].dtype) for name, i in zip(names, needs, strict=True)]

    def _registered_backward(self, grads: list[Tensor], needs: list[int], *args: Any) -> Any:
        found = self._run_backward(self._inputs(args), args[-1], grads, needs)
        return _unaliased(found, [*grads, *args])

    def _save(self, ctx: Any, args: Sequence[Any]) -> None:
        ctx.save_for_backward(*args[: self.num_tensors])
        ctx.options = args[self.num_tensors :]

    def _eager_forward(self, ctx: Any, *args: Any) -> Outputs:
        self._save(ctx, args)
        return self._run_forward(self.signature(*args[:-1]), args[-1])

    def _differentiate(self, ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        args = (*ctx.saved_tensors, *ctx.options)
        needs = list(itertools.compress(range(self.num_tensors), ctx.needs_input_grad))
        if torch.is_grad_enabled():
            found = self._reference_backward(self._inputs(args), grads, needs)
        elif is_symbolic(args[0]):
            found = self.backward_op(list(grads), needs, *args)
        elif torch._C._functorch.is_legacy_batchedtensor(grads[0]):  # a vectorised Jacobian
            with torch.enable_grad():
                inputs = self._inputs(args)
                found = self._reference_backward(inputs, grads, needs, create_graph=False)
        else:
            found = self._run_backward(self._inputs(args), args[-1], grads, needs)
        return tuple(map(dict(zip(needs, found, strict=True)).get, range(len(args))))

    def _reference_backward(
        self, inputs: Inputs, grads: Sequence[Tensor], needs: list[int], create_graph: bool = True
    ) -> Sequence[Tensor]:
        # Fresh views, so that an input computed from another is not differentiated through.
        args = [arg.view_as(arg) if i in needs else arg for i, arg in enumerate(inputs)]
        outputs = self._run_reference(self.signature(*args))
        live = [i for i, output in enumerate(outputs) if output.requires_grad]
        return torch.autograd.grad(
            [outputs[i] for i in live],
            [args[i] for i in needs],
            [cast(grads[i], outputs[i].dtype) for i in live],
            create_graph=create_graph,
            materialize_grads=True,
        )


def _unaliased(tensors: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """A registered op returns contiguous tensors that own their memory."""
    # Views are not tracked beneath autograd, so `_base` cannot tell.
    taken = {arg.untyped_storage().data_ptr() for arg in inputs if isinstance(arg, Tensor)}
    owners = []
    for tensor in tensors:
        start = tensor.untyped_storage().data_ptr()
        if start in taken or tensor.storage_offset() or not tensor.is_contiguous():
            owners.append(tensor.clone(memory_format=torch.contiguous_format))
        else:
            owners.append(tensor)
            taken.add(start)
    return owners

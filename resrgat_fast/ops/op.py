"""Makes an op differentiable and compilable, from its reference, `forward` and `backward`."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..backends import Launchers, backend_of, launchers
from ..core.layout import Gradients
from ..core.precision import cast, without_autocast
from ..core.private import are_batched, direct_apply, is_recorded
from ..core.replay import Replay
from .flops import PRODUCTS
from .signature import PLAIN, Signature

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Tensors = tuple[Any, ...]  # each a tensor, or None where the inputs call for none

READS_VALUES = (torch.Tag.cudagraph_unsafe,)  # the tags of an op that waits for the device

_library = torch.library.Library("resrgat_fast", "FRAGMENT")


def is_symbolic(tensor: Tensor, or_counted: bool = False) -> bool:
    """Whether a call must go through a registered op, because its data may not be read."""
    return is_recorded(or_counted) or type(tensor) not in PLAIN or tensor.is_meta


class _NoLaunchers:
    """A backend that computes nothing, with which `forward` only allocates its results."""

    def __getattr__(self, name: str) -> "_NoLaunchers":
        return self

    def __call__(self, *args: Any) -> None:
        pass


class Op(Generic[Inputs]):
    """Call it with its inputs, a named tuple from `reference/`, to get a tuple of results.

    An eager call is one autograd node, and a compiled one is `torch.ops.resrgat_fast.<name>`.
    Second derivatives and batched gradients rerun the reference on the saved inputs.

    Args:
        forward: `(launchers, inputs)`. It allocates the results, has the launchers fill them, and
            returns them, followed by what backward needs beside the inputs.
        backward: `(launchers, inputs, kept, grads, into)`. It has the launchers fill `into`.
        keeps: how many of the tensors that `forward` returns are not results.
        strided: as for `Signature`.
        rounds: whether a backend that computes halves in float32 rounds its results to the dtype
            of the first input.
    """

    def __init__(
        self,
        name: str,
        inputs: type[Inputs],
        reference: Callable[[Inputs], Tensors],
        forward: Callable[[Launchers, Inputs], Tensors],
        backward: Callable[[Launchers, Inputs, Tensors, Tensors, Gradients], None],
        *,
        keeps: int = 0,
        strided: Sequence[str] = (),
        rounds: bool = True,
    ) -> None:
        self.signature = Signature(name, inputs, strided)
        self.reference, self.forward, self.backward = reference, forward, backward
        self.results, self.kept = slice(-keeps or None), slice(-keeps, None if keeps else 0)
        self.rounds = rounds
        # On a GPU the host is the bottleneck, and must not repeat decisions that it has made.
        conform, restore = self.signature.conform, self._restore
        self.replayed_forward = Replay(
            functools.partial(self._checked_forward, "triton"), lambda inputs: conform(inputs, True)
        )
        self.replayed_backward = Replay(
            functools.partial(self._checked_backward, "triton"),
            lambda saved, options, *_: conform(restore(saved, options)[0], True),
        )
        methods = {"forward": self._node_forward, "backward": self._node_backward}
        self._apply = direct_apply(
            type(f"resrgat_fast::{name}", (torch.autograd.Function,), methods)
        )
        self._register(name)

    def __call__(self, inputs: Inputs, backend: str | None = None) -> Tensors:
        signature, first = self.signature, inputs[0]
        backend = backend or backend_of(first)
        if backend == "reference":
            results = self._run_reference(inputs)
        else:
            inputs = signature.widened(inputs) if backend == "cpu" else inputs
            if is_recorded(True) or not signature.is_plain(inputs):
                results = _unpacked(self._forward_op(*inputs, backend))[self.results]
            else:
                results = self._apply(*inputs[: signature.num_floats], inputs, backend)
        if backend != "triton" and self.rounds and results[0].dtype is not first.dtype:
            return tuple(result.to(first.dtype) for result in results)
        return results

    def _node_forward(self, ctx: Any, *args: Any) -> Tensors:
        inputs, backend, tensors = args[-2], args[-1], self.signature.num_tensors
        found = self._run_forward(backend, inputs)
        ctx.save_for_backward(*inputs[:tensors], *found[self.kept])
        ctx.options = backend, inputs[tensors:]
        return found[self.results]

    def _node_backward(self, ctx: Any, *grads: Any) -> Tensors:
        saved, needs, (backend, options) = ctx.saved_tensors, ctx.needs_input_grad, ctx.options
        if torch.is_grad_enabled() or are_batched(grads):
            return self._reference_backward(self._restore(saved, options)[0], grads, needs)
        floats = self.signature.num_floats
        if is_symbolic(grads[0], True):
            inputs, kept = self._restore(saved, options)
            found = self._backward_op([*kept], [*grads], [*needs[:floats]], *inputs, backend)
            found = _unpacked(found)
        else:
            found = self._run_backward(backend, saved, options, grads, needs[:floats])
        return found + (None,) * (len(needs) - floats)

    def _restore(self, saved: Tensors, options: Tensors) -> tuple[Any, Tensors]:
        """The inputs, and what forward kept."""
        tensors = self.signature.num_tensors
        return self.signature.inputs._make(saved[:tensors] + options), saved[tensors:]

    def _run_forward(self, backend: str, inputs: Any) -> Tensors:
        if backend == "triton":
            return self.replayed_forward(inputs[0].shape[-1], inputs)
        return self._checked_forward(backend, inputs)

    def _run_backward(self, backend: str, saved: Tensors, *others: Any) -> Tensors:
        if backend == "triton":
            return self.replayed_backward(saved[0].shape[-1], saved, *others)
        return self._checked_backward(backend, saved, *others)

    def _checked_forward(self, backend: str, inputs: Any) -> Tensors:
        by = launchers(backend)
        return self.forward(by, self.signature.conform(inputs, by.reads_strided))

    def _checked_backward(
        self, backend: str, saved: Tensors, options: Tensors, grads: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        by, names = launchers(backend), self.signature.names
        inputs, kept = self._restore(saved, options)
        inputs = self.signature.conform(inputs, by.reads_strided)  # a parameter may have new data
        empty = map(torch.empty_like, compress(inputs, needs))
        into: Gradients = dict(zip(compress(names, needs), empty, strict=True))
        self.backward(by, inputs, _contiguous(kept), _contiguous(grads), into)
        return tuple(map(into.get, names))

    def _run_reference(self, inputs: Inputs) -> Tensors:
        with without_autocast(inputs[0].device):
            return self.reference(self.signature.widened(inputs))

    def _reference_backward(self, inputs: Any, grads: Tensors, needs: Sequence[bool]) -> Tensors:
        wanted = list(compress(range(self.signature.num_floats), needs))

        def results(*tensors: Tensor) -> list[Tensor]:
            changed = {inputs._fields[at]: t for at, t in zip(wanted, tensors, strict=True)}
            return [t for t in self._run_reference(inputs._replace(**changed)) if t is not None]

        found = _pull_back(results, [inputs[at] for at in wanted], grads)
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(needs))))

    def _register(self, name: str) -> None:
        """The same forward and backward as two ops, which `torch.compile` keeps whole."""
        signature, parse = self.signature, self.signature.parse

        def forward(*args: Any) -> list[Tensor]:
            return _packed(self._run_forward(args[-1], parse(args)), args[0])

        def backward(kept: Any, grads: Any, needs: list[bool], *args: Any) -> list[Tensor]:
            inputs, tensors = parse(args), signature.num_tensors
            saved, options = (*inputs[:tensors], *kept), inputs[tensors:]
            return _packed(
                self._run_backward(args[-1], saved, options, (*grads,), (*needs,)), args[0]
            )

        def fake_forward(*args: Any) -> list[Tensor]:
            return _packed(self.forward(_NoLaunchers(), parse(args)), args[0])  # type: ignore[arg-type]

        def fake_backward(kept: Any, grads: Any, needs: list[bool], *args: Any) -> list[Tensor]:
            found = [t.new_empty(t.shape) if n else None for t, n in zip(args, needs, strict=False)]
            return _packed(found, args[0])

        def save(ctx: Any, inputs: Tensors, output: list[Tensor]) -> None:
            found = _unpacked(output)
            ctx.save_for_backward(*inputs[: signature.num_tensors], *found[self.kept])
            ctx.options = inputs[-1], parse(inputs)[signature.num_tensors :]
            ctx.mark_non_differentiable(*output[self.kept])

        def differentiate(ctx: Any, grads: list[Tensor]) -> Tensors:
            return self._node_backward(ctx, *_unpacked(grads[self.results]))

        arguments = f"{signature.schema}, str backend) -> Tensor[]"
        self._forward_op = _define(f"{name}({arguments}", forward, fake_forward)
        schema = f"{name}_backward(Tensor?[] kept, Tensor?[] grads, bool[] needs, {arguments}"
        self._backward_op = _define(schema, backward, fake_backward)
        torch.library.register_autograd(
            self._forward_op, differentiate, setup_context=save, lib=_library
        )
        if (products := PRODUCTS.get(signature.inputs)) is not None:
            # Backward does each product once for each of its two factors.
            _count(self._forward_op, lambda *args, **_: 2 * products(parse(args)))
            _count(self._backward_op, lambda *args, **_: 4 * products(parse(args[3:])))


def _count(op: Any, flops: Callable[..., int]) -> None:
    register_flop_formula(op.overloadpacket, get_raw=True)(flops)


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"resrgat_fast::{name}", fake, lib=_library)
    return getattr(torch.ops.resrgat_fast, name).default


def _contiguous(tensors: Tensors) -> Tensors:
    return tuple([t if t is None or t.is_contiguous() else t.contiguous() for t in tensors])


def _packed(tensors: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    """A registered op cannot return None, so a tensor of shape `[0, 0, 0, 0]` stands for it."""
    return [like.new_empty(0, 0, 0, 0) if tensor is None else tensor for tensor in tensors]


def _unpacked(tensors: Sequence[Tensor]) -> Tensors:
    return tuple([None if tensor.ndim == 4 else tensor for tensor in tensors])


def _pull_back(
    function: Callable[..., list[Tensor]], tensors: list[Tensor], grads: Tensors
) -> Sequence[Tensor]:
    """The gradients of `tensors`, which are differentiable in turn if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, so that a tensor computed from another is not differentiated through.
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        pairs = zip(function(*tensors), (grad for grad in grads if grad is not None), strict=True)
        live = [(out, cast(grad, out.dtype)) for out, grad in pairs if out.requires_grad]
        results, upstream = zip(*live, strict=True)
        return torch.autograd.grad(
            results, tensors, upstream, create_graph=create_graph, materialize_grads=True
        )

"""The symmetrically gated recurrent unit as one autograd node.

Softmax ignores a shift, so `g_u` is taken off the other two logits: four gate products, not five.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends import Launchers
from ..core.layout import Gradients
from ..core.precision import cast
from ..reference import sgru as reference
from ..reference.project import Parts, Project
from ..reference.sgru import GatedMix, GatedNorm, Sgru
from .op import Op, Tensors
from .project import divide


def _shifted(gates: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight or a bias for `r_i`, `r_h`, `g_i - g_u` and `g_h - g_u`."""
    parts = gates.reshape(5, -1)
    out = parts[:4].to(torch.promote_types(gates.dtype, dtype), copy=True)
    out[2:].sub_(parts[4])
    return cast(out, dtype).view(-1, *gates.shape[1:])


def _of_four_gates(into: Gradients) -> Gradients:
    """The parts of the gates' gradients that `_unshift` starts from."""
    found = {name: into.get(name) for name in ("gate_weight", "gate_bias")}
    return {name: t if t is None else t[: t.shape[0] // 5 * 4] for name, t in found.items()}


def _unshift(into: Gradients) -> None:
    """Completes the gradients of all five gates, from those of the four."""
    for d_gates in (into.get("gate_weight"), into.get("gate_bias")):
        if d_gates is not None:
            _, _, d_input_gate, d_state_gate, d_shift = d_gates.view(5, -1).unbind()
            torch.add(d_input_gate, d_state_gate, out=d_shift).neg_()


def forward(by: Launchers, inputs: Sgru) -> Tensors:
    (lines, width), dtype = inputs.input.shape, inputs.dtype
    joined = inputs.input.new_empty(lines, 2 * width, dtype=dtype)
    by.sgru.norm_forward(inputs.gate_norm(), joined)
    gates = joined.new_empty(lines, 4 * width)
    parts = (reset, mix), _ = divide(by, gates, 2)
    weight, bias = _shifted(inputs.gate_weight, dtype), _shifted(inputs.gate_bias, dtype)
    by.project.forward(Project(joined, weight, bias), parts)
    gated = torch.empty_like(joined)
    by.sgru.norm_forward(inputs.update_norm(reset), gated)
    update = joined.new_empty(lines, width)
    projection = Project(gated, inputs.update_weight, inputs.update_bias, 1)
    by.project.forward(projection, Parts((update,), update))
    out = inputs.input.new_empty(lines, width)
    by.sgru.mix_forward(GatedMix(inputs.input, inputs.state, mix, update), out)
    return out, joined, gates, gated, update


def backward(by: Launchers, inputs: Sgru, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    """Three steps read `input` and `state`. Each adds to the gradients of the one before."""
    joined, gates, gated, update = kept
    (reset, mix), _ = divide(by, gates, 2)
    d_parts = (d_reset, d_mix), _ = divide(by, torch.empty_like(gates), 2)
    d_update, d_normed = torch.empty_like(update), torch.empty_like(gated)
    first, second = (
        {name: torch.empty_like(getattr(inputs, name)) for name in into.keys() & {"input", "state"}}
        for _ in range(2)
    )

    mixing = GatedMix(inputs.input, inputs.state, mix, update)
    by.sgru.mix_backward(mixing, grads[0], {**first, "gates": d_mix, "update": d_update})

    linear = {"x": d_normed, "weight": into.get("update_weight"), "bias": into.get("update_bias")}
    projection = Project(gated, inputs.update_weight, None, 1)
    by.project.backward(projection, Parts((d_update,), d_update), linear, False)
    norm = {"weight": into.get("update_norm_weight"), "bias": into.get("update_norm_bias")}
    from_norm = {**second, **norm, "gates": d_reset}
    by.sgru.norm_backward(inputs.update_norm(reset), d_normed, first, from_norm)

    four = _of_four_gates(into)
    from_project = {"x": d_normed, "weight": four["gate_weight"], "bias": four["gate_bias"]}
    projection = Project(joined, _shifted(inputs.gate_weight, inputs.dtype), None)
    by.project.backward(projection, d_parts, from_project, False)
    _unshift(into)
    norm = {"weight": into.get("gate_norm_weight"), "bias": into.get("gate_norm_bias")}
    by.sgru.norm_backward(inputs.gate_norm(), d_normed, second, {**into, **norm})


sgru = Op("sgru", Sgru, reference.sgru, forward, backward, keeps=4)

# In C++ it is one kernel each way, which keeps the two norms' results in the cache.


def _with_four_gates(inputs: Sgru) -> Sgru:
    weight, bias = (_shifted(t, inputs.dtype) for t in (inputs.gate_weight, inputs.gate_bias))
    return inputs._replace(gate_weight=weight, gate_bias=bias)


def cpu_forward(by: Any, inputs: Sgru) -> Tensors:
    lines, width = inputs.input.shape
    out, gates, update = (inputs.input.new_empty(lines, count * width) for count in (1, 4, 1))
    by.sgru.forward(_with_four_gates(inputs), gates, update, out)
    return out, gates, update


def cpu_backward(by: Any, inputs: Sgru, kept: Tensors, grads: Tensors, into: Gradients) -> None:
    by.sgru.backward(_with_four_gates(inputs), *kept, grads[0], into | _of_four_gates(into))
    _unshift(into)


cpu_sgru = Op("cpu_sgru", Sgru, reference.sgru, cpu_forward, cpu_backward, keeps=2)

# Its two pointwise steps alone, for a unit whose modules must be called.


def norm_forward(by: Launchers, inputs: GatedNorm) -> Tensors:
    out = inputs.input.new_empty(inputs.input.shape[0], inputs.weight.shape[0])
    by.sgru.norm_forward(inputs, out)
    return (out,)


def norm_backward(
    by: Launchers, inputs: GatedNorm, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    zeros = torch.zeros_like(inputs.input)
    by.sgru.norm_backward(inputs, grads[0], {"input": zeros, "state": zeros}, into)


def mix_forward(by: Launchers, inputs: GatedMix) -> Tensors:
    out = inputs.input.new_empty(inputs.input.shape)
    by.sgru.mix_forward(inputs, out)
    return (out,)


def mix_backward(
    by: Launchers, inputs: GatedMix, _: Tensors, grads: Tensors, into: Gradients
) -> None:
    by.sgru.mix_backward(inputs, grads[0], into)


gated_norm = Op("gated_norm", GatedNorm, reference.gated_norm, norm_forward, norm_backward)
gated_mix = Op("gated_mix", GatedMix, reference.gated_mix, mix_forward, mix_backward)

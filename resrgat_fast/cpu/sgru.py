import torch
from torch import Tensor

from ..core.layout import Gradients
from ..reference.sgru import GatedMix, GatedNorm, Sgru
from .launch import launch

_FIELDS = Sgru._fields[:-1]


def _shifted(gates: Tensor) -> Tensor:
    """A weight or a bias for `r_i`, `r_h`, `g_i - g_u` and `g_h - g_u`."""
    parts = gates.view(5, -1)
    out = parts[:4].clone()
    out[2:].sub_(parts[4])
    return out.view(-1, *gates.shape[1:])


def _with_four_gates(inputs: Sgru) -> Sgru:
    return inputs._replace(
        gate_weight=_shifted(inputs.gate_weight), gate_bias=_shifted(inputs.gate_bias)
    )


def forward(inputs: Sgru, kept: tuple[Tensor, ...], out: Tensor) -> None:
    launch(
        "sgru_forward",
        _with_four_gates(inputs),
        {},
        _FIELDS,
        gates=kept[0],
        update=kept[1],
        out=out,
    )


def backward(inputs: Sgru, kept: tuple[Tensor, ...], grad: Tensor, into: Gradients) -> None:
    five = {name: t for name in ("gate_weight", "gate_bias") if (t := into.get(name)) is not None}
    four = into | {name: tensor[: 4 * grad.shape[1]] for name, tensor in five.items()}
    launch(
        "sgru_backward",
        _with_four_gates(inputs),
        four,
        _FIELDS,
        gates=kept[0],
        update=kept[1],
        grad=grad,
    )
    for d_gates in five.values():
        _, _, d_input_gate, d_state_gate, d_shift = d_gates.view(5, -1).unbind()
        torch.add(d_input_gate, d_state_gate, out=d_shift).neg_()


def norm_forward(inputs: GatedNorm, out: Tensor) -> None:
    launch("gated_norm_forward", inputs, out=out)


def norm_backward(inputs: GatedNorm, grad: Tensor, into: Gradients) -> None:
    launch("gated_norm_backward", inputs, into, grad=grad)


def mix_forward(inputs: GatedMix, out: Tensor) -> None:
    launch("gated_mix_forward", inputs, out=out)


def mix_backward(inputs: GatedMix, grad: Tensor, into: Gradients) -> None:
    launch("gated_mix_backward", inputs, into, grad=grad)

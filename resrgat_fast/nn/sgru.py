"""The symmetrically gated recurrent unit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import backend_for
from ..checks import check_features, check_positive, check_probability
from ..ops.dropout import draw_seed
from ..ops.project import project
from ..ops.sgru import gated_mix, gated_norm
from ..precision import cast, state_dtype, without_autocast, working_dtype
from ..signatures import GATE_STREAM, UPDATE_STREAM, GatedMix, GatedNorm, Project


class GateWeights(NamedTuple):
    weight: Tensor  # for r_i, r_h, g_i - g_u and g_h - g_u
    bias: Tensor


class SGRU(nn.Module):
    """A GRU that gates its input as it gates its state (Lukovnikov and Fischer, 2021).

        r_i, r_h, g_i, g_h, g_u = chunk(W_G layer_norm([i; h]) + b_G, 5)
        u   = tanh(W_U layer_norm([i * sigmoid(r_i); h * sigmoid(r_h)]) + b_U)
        out = w_i * i + w_h * h + w_u * u,  with (w_i, w_h, w_u) = softmax(g_i, g_h, g_u)

    `dropout` follows each norm.
    """

    def __init__(self, channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        check_positive(channels=channels)
        self.channels = channels
        self.dropout = check_probability("dropout", dropout)
        self.gate_norm = nn.LayerNorm(2 * channels)
        self.lin_gates = nn.Linear(2 * channels, 5 * channels)
        self.update_norm = nn.LayerNorm(2 * channels)
        self.lin_update = nn.Linear(2 * channels, channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in (self.gate_norm, self.lin_gates, self.update_norm, self.lin_update):
            module.reset_parameters()
        with torch.no_grad():
            self.lin_gates.bias[2 * self.channels : 3 * self.channels] += 2  # favour the input

    def gate_weights(self, dtype: torch.dtype) -> GateWeights:
        """Softmax ignores a shift, so `g_u` is taken off the other two: four products, not five."""
        parts, width = [], self.channels
        for parameter in (self.lin_gates.weight, self.lin_gates.bias):
            wide = cast(parameter, torch.promote_types(parameter.dtype, dtype))
            reset, mix, shift = wide.split([2 * width, 2 * width, width])
            mix = (mix.unflatten(0, (2, width)) - shift).flatten(0, 1)
            parts.append(cast(torch.cat([reset, mix]), dtype))
        return GateWeights(*parts)

    def forward(self, input: Tensor, state: Tensor, weights: GateWeights | None = None) -> Tensor:
        """Both are `[..., channels]`. A caller that repeats the unit may pass `gate_weights`."""
        check_features("input", input, None)
        check_features("input", input, (*input.shape[:-1], self.channels))
        check_features("state", state, tuple(input.shape))
        if weights is None:
            check_features("input", input, None, self.lin_gates.weight)
            check_features("state", state, None, input)
        dtype = working_dtype(input) if weights is None else weights.weight.dtype
        result_dtype = torch.promote_types(input.dtype, state.dtype)
        wide = state_dtype(result_dtype, dtype)
        i, h = cast(input, wide), cast(state, wide)
        if input.dim() != 2:
            i, h = i.reshape(-1, self.channels), h.reshape(-1, self.channels)
        dropout = self.dropout if self.training else 0.0
        seed = draw_seed(input.device) if dropout else None

        def normed(gates: Tensor | None, norm: nn.LayerNorm, stream: int) -> Tensor:
            inputs = GatedNorm(i, h, gates, norm.weight, norm.bias, seed, dropout, stream)
            return cast(gated_norm(inputs)[0], dtype)

        with without_autocast(input.device):
            weights = self.gate_weights(dtype) if weights is None else weights
            joined = normed(None, self.gate_norm, GATE_STREAM)
            reset, mix = project(Project(joined, *weights), backend_for(input.device))
            update = F.linear(
                normed(reset, self.update_norm, UPDATE_STREAM),
                cast(self.lin_update.weight, dtype),
                cast(self.lin_update.bias, dtype),
            )
            (out,) = gated_mix(GatedMix(i, h, mix, update))
        out = cast(out, result_dtype)
        return out if input.dim() == 2 else out.reshape(input.shape)

    def extra_repr(self) -> str:
        return f"{self.channels}, dropout={self.dropout}"

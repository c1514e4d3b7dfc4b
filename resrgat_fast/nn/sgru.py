"""The symmetrically gated recurrent unit."""

import torch
from torch import Tensor, nn

from ..backends import backend_of
from ..core.arguments import check_features, check_positive, check_probability
from ..core.precision import cast, state_dtype, working_dtype
from ..core.private import child
from ..ops.dropout import draw_seed, drop
from ..ops.sgru import cpu_sgru, gated_mix, gated_norm, sgru
from ..reference.dropout import GATE_STREAM, UPDATE_STREAM
from ..reference.sgru import GatedMix, GatedNorm, Sgru, split_gates
from .modules import Weights, apply_linear, read_linear, read_norm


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

    def forward(self, input: Tensor, state: Tensor) -> Tensor:
        """Both are `[..., channels]`."""
        width = self.channels
        check_features("input", input, None)
        if input.shape[-1:] != (width,):
            check_features("input", input, (*input.shape[:-1], width))
        check_features("state", state, None, input)
        if state.shape != input.shape:
            check_features("state", state, tuple(input.shape))
        weights = (
            read_norm(child(self, "gate_norm"), 2 * width),
            read_linear(child(self, "lin_gates"), 5 * width, 2 * width, True),
            read_norm(child(self, "update_norm"), 2 * width),
            read_linear(child(self, "lin_update"), width, 2 * width, True),
        )
        if weights[1] is not None:
            check_features("input", input, None, weights[1][0])

        backend, given = backend_of(input), state_dtype(input.dtype, state.dtype)
        dtype = working_dtype(input, backend)
        i, h = cast(input, state_dtype(given, dtype)), cast(state, state_dtype(given, dtype))
        if input.ndim != 2:
            i, h = i.reshape(-1, width), h.reshape(-1, width)
        dropout = check_probability("dropout", self.dropout) if self.training else 0.0
        seed = draw_seed(input.device) if dropout else None
        if weights[0] and weights[1] and weights[2] and weights[3]:
            tensors = i, h, *weights[0], *weights[1], *weights[2], *weights[3]
            op = cpu_sgru if backend == "cpu" else sgru
            (out,) = op(Sgru(*tensors, seed, dropout, dtype), backend)  # type: ignore[arg-type]
        else:
            out = self._call_modules(i, h, weights, seed, dropout, (given, dtype))
        out = cast(out, given)
        return out if input.ndim == 2 else out.reshape(input.shape)

    def _call_modules(
        self,
        i: Tensor,
        h: Tensor,
        weights: tuple[Weights | None, ...],
        seed: Tensor | None,
        dropout: float,
        dtypes: tuple[torch.dtype, torch.dtype],
    ) -> Tensor:
        """The same steps, where a module whose weights cannot be read is called."""

        def normed(
            norm: nn.Module, read: Weights | None, reset: Tensor | None, stream: int
        ) -> Tensor:
            if read is not None:
                return gated_norm(GatedNorm(i, h, reset, *read, seed, dropout, stream))[0]  # type: ignore[arg-type]
            joined = torch.cat([i, h], 1)
            joined = joined if reset is None else joined * reset.sigmoid()
            return drop(norm(cast(joined, dtypes[0])), seed, dropout, stream)

        joined = normed(self.gate_norm, weights[0], None, GATE_STREAM)
        gates = apply_linear(self.lin_gates, weights[1], joined, *dtypes)
        check_features("the output of lin_gates", gates, (i.size(0), 5 * self.channels))
        reset, mix = split_gates(gates)
        joined = normed(self.update_norm, weights[2], reset, UPDATE_STREAM)
        update = apply_linear(self.lin_update, weights[3], joined, *dtypes)
        return gated_mix(GatedMix(i, h, mix, update))[0]

    def extra_repr(self) -> str:
        return f"{self.channels}, dropout={self.dropout}"

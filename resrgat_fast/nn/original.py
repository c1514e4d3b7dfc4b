"""Reads checkpoints of the ResRGAT authors' implementation."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

_OUR_NAMES = {
    "relvectors": "relation_vectors",
    "ln": "norm",
    "linA": "lin_a",
    "linB": "lin_b",
    "attention.query_lin": "lin_query",
    "attention.key_lin": "lin_key",
    "attention.value_lin": "lin_value",
    "ln_att": "skip_norm",
    "sgru.ln": "sgru.gate_norm",
    "sgru.gateW": "sgru.lin_gates",
    "sgru.ln2": "sgru.update_norm",
    "sgru.gateU": "sgru.lin_update",
}
_MAY_BE_UNUSED = ("ln2", "ln_att", "relvectors")
_KEY = re.compile(r"(layers\.\d+\.)?(.*?)(\.weight|\.bias)?")
_ORDERS = ("input_first", "state_first")


def _swap_arguments(name: str, tensor: Tensor) -> Tensor:
    """The parameter with which `SGRU(a, b)` gives what `SGRU(b, a)` gave."""
    if ".lin_gates." in name:
        reset_i, reset_h, gate_i, gate_h, gate_u = tensor.chunk(5)
        tensor = torch.cat([reset_h, reset_i, gate_h, gate_i, gate_u])
    reads_both = name.endswith(("weight", "norm.bias"))
    return tensor.roll(tensor.shape[-1] // 2, -1) if reads_both else tensor


def load_original(module: nn.Module, state: Mapping[str, Tensor], sgru_order: str | None) -> None:
    """Loads all of `state` into a layer or a stack, or raises and leaves it as it was."""
    ours = module.state_dict()
    if any(key.endswith("self_vector") for key in ours):
        raise ValueError(
            "the authors' graphs already hold their self edges, and self_edges=True would add a "
            "second, untrained one: build the layer with self_edges=False"
        )
    of_sgru = [name for name in ours if "sgru" in name.split(".")]
    if sgru_order not in _ORDERS and (of_sgru or sgru_order is not None):
        raise ValueError(
            "sgru_order must be 'input_first', if the checkpoint's code calls SGRU(aggregate, x), "
            "or 'state_first', if it calls SGRU(x, aggregate) as the authors' ZINC code does; "
            f"the parameters do not show which, got {sgru_order!r}"
        )
    renamed, problems = {}, []
    for key, tensor in state.items():
        prefix, part, suffix = _KEY.fullmatch(key).groups("")  # type: ignore[union-attr]
        name = prefix + _OUR_NAMES.get(part, "?") + suffix
        if name in ours:
            renamed[name] = tensor
            if tensor.shape != ours[name].shape:
                problems.append(f"{key} is {list(tensor.shape)}, not {list(ours[name].shape)}")
        elif part not in _MAY_BE_UNUSED:
            problems.append(f"{key} is unexpected")
    problems += [f"nothing is given for {name}" for name in ours if name not in renamed]
    if problems:
        raise ValueError("state does not fit this module's options: " + "; ".join(problems))
    if sgru_order == "state_first":
        renamed |= {name: _swap_arguments(name, renamed[name]) for name in of_sgru}
    module.load_state_dict(renamed)

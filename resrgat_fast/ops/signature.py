"""Holds an op's inputs to what its named tuple states, before any kernel reads them."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import FLOATS, check_features
from ..core.layout import Ids, View
from ..core.precision import accumulator

_FLOATS = {Tensor: "Tensor", Tensor | None: "Tensor?"}
_IDS = {Ids: "Tensor", Ids | None: "Tensor?"}
_OPTIONS = {
    View: "SymInt[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
    torch.dtype: "ScalarType",
}
_HALVES = (torch.float16, torch.bfloat16)

PLAIN = (Tensor, torch.nn.Parameter)  # any other class may have no memory of its own
_PLAIN_OR_NONE = frozenset([*PLAIN, type(None)])


class Signature:
    """What follows from the annotations of an op's inputs.

    Args:
        strided: the matrices whose lines may lie apart on Triton. All else must be contiguous.
    """

    def __init__(self, op: str, inputs: Any, strided: Sequence[str]) -> None:
        hints = typing.get_type_hints(inputs, include_extras=True)
        types = {name: (_FLOATS | _IDS | _OPTIONS)[hint] for name, hint in hints.items()}
        self.op, self.inputs, self.strided = op, inputs, strided
        self.schema = ", ".join(f"{kind} {name}" for name, kind in types.items())
        self.names = [name for name, hint in hints.items() if hint in _FLOATS]
        self.optional = [types[name] == "Tensor?" for name in self.names]
        self.num_floats = len(self.names)
        self.num_tensors = sum(hint not in _OPTIONS for hint in hints.values())
        self.views = [at for at, hint in enumerate(hints.values()) if hint is View]

    def parse(self, args: Sequence[Any]) -> Any:
        """The inputs, from a registered op's arguments, where a `View` has become a list."""
        fields = list(args[: len(self.inputs._fields)])
        for at in self.views:
            fields[at] = View(*fields[at])
        return self.inputs(*fields)

    def is_plain(self, inputs: Any) -> bool:
        return _PLAIN_OR_NONE.issuperset(map(type, inputs[: self.num_tensors]))

    def conform(self, inputs: Any, strided: bool) -> Any:
        """The inputs as kernels read them, or an error that names one that does not fit."""
        first, fields = inputs[0], list(inputs)
        dtype, device = first.dtype, first.device
        for at, shape in enumerate(inputs.shapes()):
            tensor = fields[at]
            if tensor is None and self.optional[at]:
                continue
            if tensor is None or tensor.shape != shape or tensor.device != device:
                check_features(f"{self.names[at]} of {self.op}", tensor, shape, first)
            if tensor.dtype is not dtype and accumulator(tensor.dtype) is not accumulator(dtype):
                check_features(f"{self.names[at]} of {self.op}", tensor, shape, first)
            if tensor.dtype not in FLOATS:
                check_features(f"{self.names[at]} of {self.op}", tensor, shape)
        for at, tensor in enumerate(fields[: self.num_tensors]):
            if tensor is None or tensor.is_contiguous():
                continue
            if not (strided and inputs._fields[at] in self.strided and tensor.stride()[1] == 1):
                fields[at] = tensor.contiguous()
        return inputs._make(fields)

    def widened(self, inputs: Any) -> Any:
        """Halves as float32: only the Triton kernels read them."""
        dtype, floats = accumulator(inputs[0].dtype), inputs[: self.num_floats]
        if all(tensor is None or tensor.dtype is dtype for tensor in floats):
            return inputs
        tensors = [t.to(dtype) if t is not None and t.dtype in _HALVES else t for t in floats]
        return self.inputs(*tensors, *inputs[self.num_floats :])

"""Whatever becomes of a layer's parameters, a call gives the reference's result or an exception.

`sanitize.sh` runs this too, and the interpreter checks Triton's bounds.
"""

import collections
import itertools

import pytest
import torch
from cases import CASES, LAYERS, TOLERANCE, Trial, assert_close, each, on
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import resrgat_fast as rf

NAMES = [*LAYERS, "ResRGATConv-all", "ResRGATConv-edge_attr", "ResRGATConv-dropout"]
NAMES += ["ResRGAT-repeats", "ADMPEConv-types", "TransformerConv-bare", "edge_mlp"]
NAMES += ["khop_propagate", "khop_propagate_types"]
SINGLE = [name for name in LAYERS if name != "ResRGAT"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
REFUSALS = (ValueError, TypeError, IndexError, AttributeError, RuntimeError)


def resized(dim, size):
    def edit(tensor):
        lines = torch.arange(size(tensor.size(dim))) % max(tensor.size(dim), 1)
        return tensor.index_select(dim, lines.to(tensor.device))

    return edit


SIZES = {"0": lambda n: 0, "1": lambda n: 1, "-1": lambda n: n - 1, "+1": lambda n: n + 1}
SIZES["x2"] = lambda n: 2 * n
EDITS = {
    "None": lambda tensor: None,
    "scalar": lambda tensor: tensor.sum(),
    "flat": torch.flatten,
    "leading": lambda tensor: tensor[None],
    "trailing": lambda tensor: tensor[..., None],
    "transposed": lambda tensor: tensor.transpose(0, -1),
    "expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
    **{f"{dim}:{key}": resized(dim, SIZES[key]) for dim in (0, -1) for key in SIZES},
    **{str(dtype): lambda tensor, dtype=dtype: tensor.to(dtype) for dtype in DTYPES},
}


def edited(name, device, edits):
    torch.manual_seed(0)
    trial = Trial(name, device)
    for path, edit in edits.items():
        owner, _, key = path.rpartition(".")
        tensor = EDITS[edit](trial.case.get_parameter(path).detach())
        parameter = None if tensor is None else nn.Parameter(tensor, tensor.is_floating_point())
        setattr(trial.case.get_submodule(owner), key, parameter)
    return trial


def outcome(trial):
    """The output and every gradient, or the exception."""
    leaves = dict(enumerate(trial.features)) | dict(trial.case.named_parameters())
    leaves = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
    torch.manual_seed(1)
    try:
        out = trial.case(*trial.raw(), *trial.features)
        grads = torch.autograd.grad(out.sin().sum(), [*leaves.values()], materialize_grads=True)
    except REFUSALS as error:
        assert "out of bounds in" not in str(error)  # the interpreter's check of a kernel
        return error
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def check(name, backend, edits, seen):
    trial = edited(name, backend.device, edits)
    found = outcome(trial)
    seen[isinstance(found, dict)] += 1
    if isinstance(found, dict):
        with rf.use_backend("reference"):
            expected = outcome(trial)
            if name.startswith("Transformer") and not isinstance(expected, dict):
                trial.case.type(torch.float64)  # the kernels' path joins, and so promotes, weights
                expected = outcome(trial)
        assert isinstance(expected, dict), f"{edits}: only the reference raises {expected!r}"
        tolerance = max(TOLERANCE[tensor.dtype] for tensor in found.values())
        for key in expected:
            assert_close(found[key], expected[key], tolerance, (edits, key))


def parameters_of(name):
    return [path for path, _ in CASES[name](6, 2).named_parameters()]


@pytest.mark.parametrize(
    "backend, name",
    [*(("cpu", name) for name in NAMES), *(("triton", name) for name in SINGLE)],
    indirect=["backend"],
)
@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Initializing zero-element")
def test_edits_give_the_references_result_or_an_exception(backend, name):
    seen, paths = collections.Counter(), parameters_of(name)

    @settings(
        max_examples=3 if backend.interpreted else 25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.dictionaries(st.sampled_from(paths), st.sampled_from(list(EDITS)), max_size=3))
    def run(edits):
        check(name, backend, edits, seen)

    run()
    assert seen[True] and (seen[False] or backend.interpreted)


@on("cpu")
@each([*SINGLE, "ADMPEConv-types"])
def test_each_parameter_missing_or_short(backend, name):
    """What would read past the end of a buffer is not left to chance."""
    seen = collections.Counter()
    for path, edit in itertools.product(parameters_of(name), ["None", "0:-1", "-1:-1"]):
        check(name, backend, {path: edit}, seen)
    check(name, backend, {}, seen)
    assert seen[True] and seen[False]

"""Outputs and gradients of the ResRGAT authors' implementation, in float64."""

import copy
import json
from pathlib import Path

import dense
import numpy as np
import pytest
import torch
from cases import each

import resrgat_fast as rf

GOLDEN = Path(__file__).parent / "golden"
NAMES = "default edge_features no_edge_in_key odd_sizes sgru skip_attention stack value_transform"


def load(name, **changes):
    with np.load(GOLDEN / f"{name}.npz") as file:
        config = json.loads(str(file["config"])) | {"self_edges": False} | changes
        data = {key: torch.from_numpy(file[key]) for key in file if key != "config"}
    if name == "edge_features":
        del config["num_relations"]
    return (rf.ResRGAT if name == "stack" else rf.ResRGATConv)(**config).double(), data


def part(data, prefix):
    return {key.removeprefix(prefix): data[key] for key in data if key.startswith(prefix)}


@each(NAMES.split())
def test_matches_the_authors(backend, name):
    layer, data = load(name)
    order = {"sgru_order": "input_first"} if "sgru" in "".join(data) else {}
    layer.load_original_state_dict(part(data, "param."), **order)
    layer.to(backend.device)
    keys = ("x", "edge_index", "edge_type", "edge_attr")
    inputs = {key: data[key].to(backend.device) for key in keys if key in data}
    features = {key: inputs[key].requires_grad_() for key in ("x", "edge_attr") if key in data}
    out = layer(**inputs)
    out.backward(data["grad_out"].to(backend.device))

    grads = part(data, "grad.")
    expected = {key: grads.pop(key) for key in features} | {"out": data["out"]}
    renamed = copy.deepcopy(layer)
    renamed.load_original_state_dict(grads, **order)
    expected |= renamed.state_dict()
    found = {key: leaf.grad for key, leaf in (features | dict(layer.named_parameters())).items()}
    torch.testing.assert_close(
        found | {"out": out}, expected, rtol=0, atol=1e-9, check_device=False
    )


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"self_edges": True}, "self_edges=False"),
        ({"value_transform": True}, "nothing is given for lin_value"),
        ({"layer_norm": False}, "ln.weight is unexpected"),
        ({"num_relations": 9}, r"relvectors is \[4, 8\], not \[9, 8\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(changes, message):
    layer, data = load("default", **changes)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer.load_original_state_dict(part(data, "param."))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name, order", [("sgru", None), ("sgru", "zinc"), ("default", "zinc")])
def test_an_sgru_needs_its_order(name, order):
    layer, data = load(name)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="sgru_order must be 'input_first'.* or 'state_first'"):
        layer.load_original_state_dict(part(data, "param."), sgru_order=order)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stacked", [False, True])
def test_state_first_reads_an_sgru_whose_arguments_are_swapped(backend, stacked):
    theirs, data = load("sgru")
    state = {key: torch.randn_like(value) / 2 for key, value in part(data, "param.").items()}
    theirs.load_original_state_dict(state, sgru_order="input_first")
    unit, theirs.sgru = theirs.sgru, None
    inputs = [data[key] for key in ("x", "edge_index", "edge_type")]
    expected = dense.sgru(unit, data["x"], dense.resrgat(theirs, *inputs)[0])

    ours = load("sgru")[0]
    if stacked:
        layer, ours = ours, rf.ResRGAT(ours.channels, 1)
        ours.layers[0], state = layer, {f"layers.0.{key}": state[key] for key in state}
    given = copy.deepcopy(state)
    ours.load_original_state_dict(state, sgru_order="state_first")
    out = ours.to(backend.device)(*(tensor.to(backend.device) for tensor in inputs))
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=1e-9)
    torch.testing.assert_close(state, given, rtol=0, atol=0)

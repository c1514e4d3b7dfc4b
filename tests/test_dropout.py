"""Dropout's masks. `test_values` shows that each backend applies them where the equations do."""

import pytest
import torch
from cases import DROPOUT, Conv, Trial, assert_close, each, having, on

import resrgat_fast as rf
from resrgat_fast.ops.dropout import draw_seed, drop


def mask(device, shape, seed, rate=0.5, stream=0):
    return drop(torch.ones(shape, device=device), seed.to(device), rate, stream)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_rate_and_the_gain(backend, rate):
    lines = 64 if backend.interpreted else 2048
    found = mask(backend.device, (lines, 128), draw_seed("cpu"), rate)
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    dropped, deviation = (found == 0).double(), (rate * (1 - rate)) ** 0.5
    for dim, count in ((None, lines * 128), (0, lines), (1, 128)):
        assert (dropped.mean(dim) - rate).abs().max() < 5.5 * deviation / count**0.5


def test_masks_are_uncorrelated():
    seed, shape = draw_seed("cpu"), (1024, 256)
    base = mask("cpu", shape, seed) - 1
    others = [base.roll(step, dim) for step in (1, 2, 16) for dim in (0, 1)]
    others += [mask("cpu", shape, seed + step) - 1 for step in (1, 2**32)]
    others += [mask("cpu", shape, seed, stream=stream) - 1 for stream in range(1, 5)]
    for other in others:
        assert (base * other).mean().abs() < 5 / base.numel() ** 0.5


@on("cpu", "triton")
@pytest.mark.parametrize("value", [0, 12345, 2**32 - 1, 2**62 - 1])
def test_one_mask_on_every_backend_and_in_backward(backend, value):
    seed = torch.tensor([value])
    with rf.use_backend("reference"):
        expected = mask("cpu", (19, 37), seed, 0.3, 4)
    ones = torch.ones(19, 37, device=backend.device, requires_grad=True)
    found = drop(ones, seed.to(backend.device), 0.3, 4)
    found.sum().backward()
    assert torch.equal(found.cpu() == 0, expected == 0)
    assert torch.equal(ones.grad, found)


@each(DROPOUT)
def test_the_seed_fixes_the_result(backend, name):
    trial = Trial(name, backend.device, dtype=torch.float32)
    first, again = trial.run(seed=1), trial.run(seed=1)
    if backend.name != "reference" or backend.device.type == "cpu":
        assert_close(again, first, 0)
    assert not torch.allclose(trial.case(*trial.raw(), *trial.features), first["out"])


@on("cpu")
@each(name for name in DROPOUT if name[0].isupper())
def test_eval_mode_drops_nothing(backend, name):
    trial = Trial(name)
    trial.case.eval()
    trial.verify(seed=2)  # the oracle has another seed


@pytest.mark.parametrize("option", ["dropout", "input_dropout", "attention_dropout"])
def test_a_rate_of_one(backend, option):
    Trial(having(Conv, **{option: 1.0}), backend.device).verify()

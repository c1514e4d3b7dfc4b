"""The SGRU's kernels where a unit spans blocks, tiles and shares."""

import pytest
import torch
from cases import TOLERANCE, Sgru, Trial, assert_close, having, on, random_edges
from hop_cases import threads


def trial_of(backend, lines, width, dtype=torch.float64):
    return Trial(having(Sgru, dropout=0.3), backend.device, random_edges(lines, 0), dtype, width, 1)


@on("cpu")
@pytest.mark.parametrize("count, lines, width", [(1, 200, 1), (3, 700, 37), (2, 0, 4)])
def test_blocks_and_threads(backend, count, lines, width):
    with threads(count):
        trial_of(backend, lines, width).verify()


@on("triton")
@pytest.mark.parametrize("lines, width", [(70, 1), (37, 70), (0, 4)])
def test_programs_that_take_several_tiles(backend, monkeypatch, lines, width):
    from resrgat_fast.kernels import sgru_steps

    monkeypatch.setattr(sgru_steps, "_MOST_SHARES", 2)
    assert sgru_steps.num_shares(lines) <= 2
    trial_of(backend, lines, width).verify()


@on("cpu", "triton")
def test_each_gradient_alone(backend):
    trial = trial_of(backend, 5, 3)
    leaves, expected = [*trial.features, *trial.case.parameters()], trial.oracle()
    for wanted in leaves:
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        found = trial.run()
        assert len(found) == 2
        assert_close(found, {key: expected[key] for key in found}, TOLERANCE[torch.float64])

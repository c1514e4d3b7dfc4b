"""A replayed function gives what running it again would."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from resrgat_fast.core.replay import Replay, looked_up, repeated

SETTING = {"gain": 1.0}


def function(x, bias, lines, doubled):
    out = x.new_empty(x.shape[0] + lines, x.shape[1]).zero_()
    out[lines:].copy_(x).mul_(looked_up(SETTING.get, "gain"))
    if bias is not None and lines > 3:
        torch.add(out, bias, out=out)
    left, _ = out.split_with_sizes((1, x.shape[1] - 1), 1)
    left.add_(repeated(torch.ones, 1, dtype=x.dtype), alpha=2 if doubled else 1)
    return out, None


CALLS = st.tuples(
    st.integers(0, 5),
    st.integers(1, 3),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
    st.integers(0, 6),
    st.booleans(),
    st.sampled_from([1.0, 3.0]),
)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(CALLS, min_size=8, max_size=60))
def test_any_sequence_of_calls(calls):
    replay = Replay(function)
    for size, width, dtype, biased, lines, doubled, SETTING["gain"] in calls:
        x = torch.randn(size, width, dtype=dtype)
        args = x, torch.randn(width, dtype=dtype) if biased else None, lines, doubled
        torch.testing.assert_close(replay(None, *args), function(*args), rtol=0, atol=0)


def test_other_sizes_skip_the_function():
    runs = []
    replay = Replay(lambda *args: runs.append(1) or function(*args))
    for size in range(1, 9):
        assert len(replay(None, torch.ones(size, 2), None, size, True)[0]) == 2 * size
    assert len(runs) == 1
    assert "new_empty" in replay.sources()[0] and "# tests/test_replay.py:" in replay.sources()[0]


def test_scratch_is_freed_where_the_function_frees_it():
    seen = []

    def scratching(x):
        scratch = x.new_empty(x.shape)
        repeated(lambda tensor: seen.append(weakref.ref(tensor)), scratch)
        del scratch
        repeated(lambda: seen.append(seen[-1]() is None))
        return (x.neg(),)

    replay = Replay(scratching)
    for _ in range(2):
        replay(None, torch.ones(2))
    assert seen[1::2] == [True, True]


def test_what_a_program_could_not_repeat_is_refused():
    with pytest.raises(AssertionError, match="make tensors from the arguments"):
        Replay(lambda x: (x.add(torch.ones(1)),))(None, torch.ones(1))
    with pytest.raises(TypeError, match="integer"):
        Replay(lambda x: (range(x.shape[0]),))(None, torch.ones(1, 1))

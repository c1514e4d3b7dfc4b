"""`python -m resrgat_fast check`."""

import runpy
import sys

import pytest
from cases import PUBLIC, on

import resrgat_fast as rf
from resrgat_fast.cpu import segment_softmax


@pytest.fixture
def check(monkeypatch, capsys):
    def run(*backends):
        monkeypatch.setattr(sys, "argv", ["resrgat_fast", "check"])
        monkeypatch.setattr(rf, "available_backends", lambda: backends)
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("resrgat_fast", run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        assert lines[0].startswith(f"resrgat_fast {rf.__version__}, Python")
        rows = [line.split() for line in lines[5:] if line.startswith(backends)]
        return stop.value.code, {row[1]: " ".join(row[2:]) for row in rows}

    return run


@on("reference", "cpu", pytest.param("triton", marks=pytest.mark.compiled))
def test_every_op_and_layer_passes(backend, check):
    code, rows = check(backend.name)
    assert rows.keys() == PUBLIC.keys()
    assert [name for name, row in rows.items() if not row.endswith("ok ok")] == []
    assert code == 0


@pytest.mark.parametrize("factor", [1.01, float("nan"), None])
def test_a_broken_kernel_fails_its_rows(check, monkeypatch, factor):
    backward = segment_softmax.backward

    def broken(inputs, grad, into):
        backward(inputs, grad, into)
        into["src"].mul_(factor)

    monkeypatch.setattr(segment_softmax, "backward", broken)
    code, rows = check("cpu")
    failed = [name for name, row in rows.items() if "FAILED" in row]
    assert (code, failed) == (1, ["segment_softmax", "scatter_softmax"])

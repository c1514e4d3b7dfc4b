"""The benchmark runs every suite on small graphs, and times nothing that is wrong."""

import json
import re
from pathlib import Path

import pytest
import torch

import resrgat_fast as rf
from bench.__main__ import main
from bench.measure import OURS, Case, Contender, measure
from bench.suites import SUITES
from resrgat_fast.core.meters import MIN_RUNS
from resrgat_fast.plain import PlainResRGAT

CPU = torch.device("cpu")
SMALL = ["--scale", "0.002", "--width", "16", "--heads", "2", "--seconds", "0", "--no-compile"]


def test_every_suite_runs_and_agrees(tmp_path):
    status = main([*SUITES, *SMALL, "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [t for result in results for t in result["timings"] if t["failure"]] == []
    assert status == 0
    assert {result["suite"] for result in results} == set(SUITES)
    for result in results:
        ours = result["timings"][0]
        assert (ours["family"], ours["runs"]) == (OURS, MIN_RUNS)
        if result["suite"] not in ("scaling", "per-edge", "admpe-search"):  # ours alone
            assert ours["difference"] is not None
            assert result["speedups"]
    assert (tmp_path / "speedups.png").read_bytes().startswith(b"\x89PNG")


def test_no_file_needs_the_checkouts_name():
    """Installed, the folder is `resrgat_fast.bench` alone."""
    files = list(Path(rf.__file__).parent.glob("bench/**/*.py"))
    absolute = re.compile(r"^\s*(from|import) bench\b", re.MULTILINE)
    assert files and [file.name for file in files if absolute.search(file.read_text())] == []


def test_cases_and_contenders_can_be_selected(tmp_path):
    main(["wide", "-w", "chains", "-c", "sgru", "--ours-only", *SMALL, "--out", str(tmp_path)])
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (result["case"], result["workload"]) == ("sgru", "chains")
    assert (result["sizes"]["width"], result["sizes"]["heads"]) == (16, 2)
    assert [(t["family"], t["difference"]) for t in result["timings"]] == [(OURS, None)]


@pytest.mark.parametrize(
    "wrong",
    [lambda x: 2 * x + 1, lambda x: x + x.detach(), lambda x: x * torch.nan],
    ids=["output", "gradient", "nan"],
)
def test_a_wrong_contender_is_not_timed(wrong):
    x = torch.randn(50, requires_grad=True)
    contenders = [
        Contender(OURS, "", lambda: wrong(x), [x]),
        Contender("plain", "", lambda: 2 * x, [x]),
    ]
    ours, plain = measure(Case("double", "", {}, contenders), CPU, seconds=0)
    assert "differs" in ours.failure
    assert (ours.runs, plain.runs) == (0, MIN_RUNS)


def test_memory_is_measured():
    x = torch.randn(250_000, requires_grad=True)  # 1 MB
    contender = Contender(OURS, "", lambda: (x * x).exp(), [x])
    (timing,) = measure(Case("bell", "", {}, [contender]), CPU, seconds=0)
    assert timing.saved_mb == 2  # x, once, and the output
    assert 3 <= timing.peak_mb <= 5


def test_refuses_to_time_the_fallback(monkeypatch, capsys):
    monkeypatch.setattr(rf, "available_backends", lambda: ["reference"])
    with pytest.raises(SystemExit):
        main(["layer", *SMALL])
    assert "extension is missing" in capsys.readouterr().err


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"edge_dim": 3},
        {"num_relations": 2, "edge_dim": 3, "update": "sgru", "skip_attention": True},
        {"num_relations": 2, "self_edges": False, "value_transform": True},
        {"num_relations": 2, "layer_norm": False, "edge_in_key": False},
    ],
    ids=str,
)
def test_the_plain_baseline_is_the_same_layer(options, bipartite):
    torch.manual_seed(0)
    conv = rf.ResRGATConv(8, 2, **options).double()
    source, target = torch.randn(7, 8).double(), torch.randn(5, 8).double()
    args = (
        (source, target) if bipartite else source,
        torch.randint(5, (2, 20)),
        torch.randint(2, (20,)) if "num_relations" in options else None,
        torch.randn(20, 3).double() if "edge_dim" in options else None,
    )
    torch.testing.assert_close(PlainResRGAT(conv)(*args), conv(*args))


@pytest.mark.simulated
def test_the_estimates_are_labelled(tmp_path):
    main(["gpu-static", "-c", "GATv2Conv", *SMALL, "--out", str(tmp_path)])
    tables = json.loads((tmp_path / "results.json").read_text())["estimates"]
    assert [title.split()[:2] for title in tables] == [
        ["Estimated", "host"],
        ["Estimated", "device"],
    ]
    for title, (row,) in tables.items():
        assert title in (tmp_path / "results.md").read_text()
        assert row["stock / ours"] == pytest.approx(row["stock"] / row["ours"])

"""A finished run never changes, and a run goes on only with its own data."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pandas as pd
import pytest
import torch
from example_runs import RECALL, SMALL, interrupt, offline_in_scratch_folder, run, write_table  # noqa: F401

# isort: split
import conditional_recall
import smiles
from common import run_folders, training

ROWS = [("C" * n + end, n / 4, -n) for n in range(1, 16) for end in "NO"]
TABLE = f"table.csv --target y {SMALL}"


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def losses(results):
    return [epoch["loss"] for epoch in results["history"]]


@pytest.mark.parametrize("schedule", ["cosine", "plateau", "cosine --muon"])
def test_a_resumed_run_repeats_an_unbroken_one(schedule):
    options = f"{RECALL} --epochs 3 --dropout 0.2 --schedule {schedule}"
    unbroken = run(conditional_recall, options)
    interrupt(conditional_recall, options)
    first_epoch = torch.load(f"{unbroken['folder']}-run2/checkpoint.pt")["history"]
    resumed = run(conditional_recall, f"{options} --resume")
    assert resumed["history"][:1] == first_epoch  # with its time, so it did not run again
    assert [e["loss"] for e in resumed["history"]] == [e["loss"] for e in unbroken["history"]]
    with pytest.raises(SystemExit, match=r"--lr was 0\.001"):
        run(conditional_recall, f"{options} --resume --lr 0.1")


def test_a_checkpoint_that_lists_fewer_options_resumes():
    run(conditional_recall, RECALL)
    path = next(Path("runs").glob("*/checkpoint.pt"))
    state = torch.load(path)
    del state["settings"]["muon"]
    torch.save(state, path)
    with pytest.raises(SystemExit, match="--muon was False"):
        run(conditional_recall, f"{RECALL} --resume --muon")
    assert (
        run(conditional_recall, f"{RECALL} --resume --epochs 2")["history"][:1] == state["history"]
    )


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ("CCCl", 1, 1)],
        ROWS[1:],
        ROWS[::-1],
        [("CN", 0.26, 1), *ROWS[1:]],
        [("CP", 0.25, 1), *ROWS[1:]],
    ],
    ids=["appended", "removed", "reordered", "other target", "other molecule"],
)
def test_a_changed_table_is_not_resumed(rows):
    write_table(ROWS, "smiles,y,z")
    interrupt(smiles, f"{TABLE} --epochs 2")
    before = files("runs/smiles-table-seed0")
    write_table([*rows, ("bad", 1, 1)], "smiles,y,z")
    with pytest.raises(SystemExit, match="the data changed"):
        run(smiles, f"{TABLE} --epochs 2 --resume")
    assert files("runs/smiles-table-seed0") == before


def test_a_table_that_was_only_saved_again_is_resumed():
    write_table(ROWS, "smiles,y,z")
    interrupt(smiles, f"{TABLE} --epochs 2")
    table = pd.read_csv("table.csv").assign(z="a note")
    table.to_csv("table.csv", sep=";", lineterminator="\r\n", encoding="utf-8-sig")
    results = run(smiles, f"{TABLE} --epochs 2 --resume")
    assert (results["epochs"], Path(results["folder"]).name) == (2, "smiles-table-seed0")


def test_no_command_changes_a_finished_run():
    write_table(ROWS, "smiles,y,z", "assay.v1.csv")
    write_table([*ROWS, ("bad", 1, 1)], "smiles,y,z", "assay.v2.csv")
    v1, v2 = (f"assay.{version}.csv --target y {SMALL}" for version in ("v1", "v2"))
    first = run(smiles, v1)
    finished = {first["folder"]: files(first["folder"])}
    assert run(smiles, f"{v1} --resume") == first
    smiles.main(f"{v2} --check".split())
    longer = run(smiles, f"{v1} --resume --epochs 2")
    assert longer["history"][:1] == first["history"]
    for results in (longer, run(smiles, v1), run(smiles, f"{v1} --target z"), run(smiles, v2)):
        finished[results["folder"]] = files(results["folder"])
    with pytest.raises(SystemExit):
        run(smiles, f"{v2} --results {first['folder']}/results.json")
    assert len(finished) == 5
    assert {str(folder): files(folder) for folder in Path("runs").iterdir()} == finished


def test_an_interrupted_rerun_has_its_own_folder_and_is_found_again():
    first = run(conditional_recall, RECALL)["folder"]
    before = files(first)
    interrupt(conditional_recall, f"{RECALL} --lr 0.1 --epochs 2")
    assert list(files(f"{first}-run2")) == ["checkpoint.pt"]
    run(conditional_recall, f"{RECALL} --lr 0.2")
    resumed = run(conditional_recall, f"{RECALL} --lr 0.1 --epochs 2 --resume")
    assert resumed["folder"] == f"{first}-run2"
    assert files(first) == before


@pytest.mark.parametrize(("owner", "step"), [(training._Run, "epoch"), (smiles, "counts")])
def test_a_rerun_that_stops_at_its_start_or_its_end_is_resumed(owner, step, monkeypatch):
    write_table(ROWS, "smiles,y,z")
    first = run(smiles, TABLE)["folder"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, step, lambda *_: 1 / 0)
        run(smiles, TABLE)
    assert run(smiles, f"{TABLE} --resume")["folder"] == f"{first}-run2"
    assert files(f"{first}-run2").keys() == files(first).keys()


def test_runs_that_start_together_get_different_folders(monkeypatch):
    args, folders = Namespace(output=Path("runs"), seed=0), [Path("b"), Path("a"), Path("a")]
    monkeypatch.setattr(run_folders, "next_folder", lambda name, args: folders.pop())
    claimed = [run_folders.claim_folder("run", args, {"who": who}) for who in (1, 2)]
    assert [torch.load(folder / "checkpoint.pt")["who"] for folder in claimed] == [1, 2]


def test_a_damaged_or_newer_checkpoint_is_refused():
    path = Path(run(conditional_recall, RECALL)["folder"], "checkpoint.pt")
    torch.save(torch.load(path) | {"format": 3}, path)
    with pytest.raises(SystemExit, match="format 3 needs a newer version"):
        run(conditional_recall, f"{RECALL} --resume")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(SystemExit, match="checkpoint.pt is damaged"):
        run(conditional_recall, f"{RECALL} --resume")


# Format 1. Commit 8b199b0 wrote the fixtures: one epoch each, then seeds 1 and 2 were interrupted.

OLD = "--width 4 --heads 1 --layers 1 --schedule constant --resume"
OLD_RECALL = f"{OLD} --length 3 --per-class 2"
OLD_TABLES = ["--target y", "--target sign --seed 1", "--target label --seed 2"]


@pytest.fixture
def old_runs():
    shutil.copytree(Path(__file__).parent / "fixtures/runs_format_1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("example", "options", "unbroken"),
    [
        (conditional_recall, OLD_RECALL, [4.241145, 4.213859]),
        (smiles, f"table.csv {OLD} {OLD_TABLES[0]}", [2.293436, 2.292509]),
        (smiles, f"table.csv {OLD} {OLD_TABLES[1]}", [1.053329, 1.053162]),
        (smiles, f"table.csv {OLD} {OLD_TABLES[2]}", [0.658332, 0.657137]),
    ],
    ids=["recall", "regression", "-1 and 1", "classification"],
)
def test_format_1_goes_on_as_it_would_have(old_runs, example, options, unbroken):
    finished = {path.parent: files(path.parent) for path in Path("runs").glob("*/model.pt")}
    second = run(example, f"{options} --epochs 2")
    assert losses(second) == pytest.approx(unbroken, rel=1e-5)
    assert run(example, f"{options} --epochs 3")["history"][:2] == second["history"]
    assert {folder: files(folder) for folder in finished} == finished


def test_a_finished_run_of_format_1_opens(old_runs):
    stored = json.loads(Path("runs/smiles-table-seed0/results.json").read_text())
    results = run(smiles, f"table.csv {OLD} --target y")
    assert results == stored | {"folder": str(Path("runs/smiles-table-seed0"))}


def test_format_1_is_not_tested_on_twins_of_its_training_molecules(old_runs):
    before = pd.read_csv("runs/smiles-table-seed0/test_predictions.csv")
    folder = run(smiles, f"table.csv {OLD} --target y --epochs 2")["folder"]
    tested = pd.read_csv(f"{folder}/test_predictions.csv")
    assert len(tested) < len(before)
    assert tested.row.tolist() == before.row[before.smiles.str.endswith("N")].tolist()


@pytest.mark.parametrize("options", OLD_TABLES)
@pytest.mark.parametrize(
    "new_row", ["CN,1.25,1,1\nCCCl,1,1,1", "CN,9,-1,0"], ids=["added", "edited"]
)
def test_format_1_is_not_resumed_on_other_rows(old_runs, options, new_row):
    table = Path("table.csv")
    table.write_text(table.read_text().replace("CN,1.25,1,1", new_row, 1))
    with pytest.raises(SystemExit, match="the data changed"):
        run(smiles, f"table.csv {OLD} {options} --epochs 2")


def test_format_1_with_the_model_of_an_earlier_run_beside_it(old_runs):
    folder = Path("runs/recall-N3-resrgat-L1-seed0")
    (folder / "results.json").write_text(json.dumps({"history": [], "test": 1.0}))
    before = files(folder)
    results = run(conditional_recall, OLD_RECALL)
    assert (results["folder"], results["epochs"]) == (f"{folder}-run2", 1)
    assert files(folder) == before

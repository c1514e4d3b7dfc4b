"""`smiles.py --predict`: a finished run, on a new table."""

import csv
import shutil
from pathlib import Path

import pytest
from example_runs import offline_in_scratch_folder, run, write_table  # noqa: F401

pytest.importorskip("rdkit")

import smiles  # noqa: E402

OLD = "runs/smiles-table-seed0"
TINY = "--width 4 --heads 1 --layers 1 --schedule constant --epochs 2"  # seed 2 began in format 1


@pytest.fixture(autouse=True)
def old_runs(offline_in_scratch_folder):  # noqa: F811
    shutil.copytree(Path(__file__).parent / "fixtures/runs_format_1", ".", dirs_exist_ok=True)


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "options", [None, "--target y --sgru --dropout 0.5", "--target label --seed 2 --resume"]
)
def test_gives_the_runs_own_test_predictions(options):
    folder = OLD if options is None else run(smiles, f"table.csv {TINY} {options}")["folder"]
    before = {path: path.read_bytes() for path in Path(folder).iterdir()}
    smiles.main(["table.csv", "--predict", folder, "--batch-size", "7"])
    found = {row["row"]: row["prediction"] for row in read("table-predictions.csv")}
    tested = read(f"{folder}/test_predictions.csv")
    assert tested
    for row in tested:
        assert float(found[row["row"]]) == pytest.approx(float(row["prediction"]), abs=1e-5)
    assert {path: path.read_bytes() for path in Path(folder).iterdir()} == before


def test_keeps_every_row_and_column_in_order():
    rows = [("007", "OCC", "-2.50"), ("=1+1", "C(", "é"), ("b", "", ""), ("c", "[Na+]", "NA")]
    write_table([*rows, rows[0]], "id,SMILES,Prediction", "new.csv")
    results = smiles.main(["new.csv", f"--predict={OLD}", "--batch-size", "1"])
    assert (results["molecules"], results["unreadable"]) == (3, 2)
    found = read("new-predictions.csv")
    assert list(found[0]) == ["row", "id", "SMILES", "Prediction", "prediction_2", "problem"]
    rows[1] = ("'=1+1", *rows[1][1:])
    expected = [(str(number), *row) for number, row in enumerate([*rows, rows[0]], 2)]
    assert [tuple(row.values())[:4] for row in found] == expected
    assert [row["problem"] for row in found] == ["", "not valid SMILES", "no SMILES", "", ""]
    assert [bool(row["prediction_2"]) for row in found] == [True, False, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--predict runs", "not a run's folder"),
        ("--predict runs/smiles-table-seed1", "has not finished"),
        ("--predict runs/recall-N3-resrgat-L1-seed0", "not a run of smiles.py"),
        (f"--predict {OLD} --predictions table.csv", "exists already"),
        (f"--predict {OLD} --predictions none/out.csv", "no folder"),
        (f"--predict {OLD} --smiles-column structure", "needs one column"),
        (f"--predict {OLD} --smiles-column y", "no readable row"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(SystemExit, match=message):
        smiles.main(["table.csv", *options.split()])
    assert not Path("table-predictions.csv").exists()


@pytest.mark.parametrize("name", ["model.pt", "results.json"])
def test_a_damaged_run_is_named(name):
    path = Path(OLD, name)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        smiles.main(["table.csv", "--predict", OLD])

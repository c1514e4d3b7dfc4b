"""smiles.py on tables as users write them."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pandas as pd
import pytest
from example_runs import EXAMPLES, SMALL, offline_in_scratch_folder, run, write_table  # noqa: F401
from rdkit import Chem
from sklearn.metrics import mean_absolute_error, roc_auc_score

# isort: split
import smiles
from common.molecule_identity import identity
from common.targets import read_targets

LISTED = "runs/smiles-table-seed0/unreadable.csv"


def check_table(content, options=""):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return smiles.main(["table.csv", "--target", "y", "--check", *options.split()])


@pytest.mark.parametrize(("scale", "metric"), [(1, "roc_auc"), (1000, "mae")])
def test_smiles_training(scale, metric):
    chains = ["C" * length + end for length in range(50) for end in "NO"]
    targets = [scale * chain.endswith("O") for chain in chains]
    pd.DataFrame({"smiles": chains, "y": targets}).to_csv("table.csv.gz")
    results = run(smiles, f"table.csv.gz --target y {SMALL}")
    assert (results["metric"], results["molecules"]) == (metric, 100)
    tested = pd.read_csv("runs/smiles-table-seed0/test_predictions.csv")
    assert tested.target.tolist() == [targets[row - 2] for row in tested.row]
    score = {"roc_auc": roc_auc_score, "mae": mean_absolute_error}[metric]
    assert score(tested.target, tested.prediction) == pytest.approx(results["test"], rel=1e-5)


def test_unreadable_rows_are_listed_by_number():
    rows = ["CCO,1.5", "", "C1CC,1", "CC,n/a", ",2", "CC O,1", "C(C)(C)(C)(C)C,1", "CC", "N,inf"]
    rows += ["**CCO**,1", "*CC*,1"]  # Markdown's bold, and a polymer
    assert check_table("\n".join(["smiles,y", *rows])) == {"molecules": 2, "unreadable": 8}
    listed = pd.read_csv(LISTED)
    assert listed.row.tolist() == [4, 5, 6, 7, 8, 9, 10, 11]
    causes = [
        "not valid",
        "not a number",
        "no SMILES",
        "space",
        "valence",
        "no target",
        "inf",
        "**",
    ]
    assert all(cause in reason for cause, reason in zip(causes, listed.reason, strict=True))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeffSMILES , Y\r\n\r\n CCO , \u22121.5\r\n,\r\nN,2\r\n", ""),
        ("smiles\ty\nCCO\t-1.5\nN\t2e0", ""),
        ("\n\nsmiles,y\nCCO,-1.5\nN,2", ""),
        ("smiles\ty\nCCO\t-1.5\nN\t2", r"--separator \t"),
        ("smiles y\nCCO -1.5\nN 2", ""),
        ("name, first;smiles;y\na, b;CCO;-1.5\nc;N;2", ""),
        ('"smiles", "y"\n"CCO", "-1.5"\n"N", "2"', ""),
        ('smiles,y\nC[C@H](N)CO |&1:1|,-1.5\n"C[C@H](N)[C@H](C)O  |&1:1,3|",2', ""),
        ("smiles;y\nCCO;-1,5\nN;2", "--decimal ,"),
        ("My table\n\nsmiles,y\nCCO,-1.5\nN,2", "--skip-rows 2"),
        ("smiles,y\nCCO,-1.5\nN,2".encode("utf-16"), "--encoding utf-16"),
    ],
)
def test_table_dialects(content, options, capsys):
    assert check_table(content, options) == {"molecules": 2, "unreadable": 0}
    assert "from -1.5 to 2, mean 0.25" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("smiles;y\nN;2\nCCO;1,5", r"Row 3: .*--decimal ,"),
        ("smiles,y\nN,2\nCCO,1,5", "line 3"),
        ("smiles,y\nCCO,1,5\nN,2,5", "line 2"),
        ("\nsmiles,y\nCCO,1,5\nN,2,5", "line 3"),
        ("smiles,value\nN,2", "--target needs one column named 'y'"),
        ("smiles,y,y\nN,2,3", "one column named 'y'"),
        ("My table\nsmiles,y\nN,2", "--skip-rows"),
        ("smiles,y,µ\nN,2,3".encode("cp1252"), "--encoding"),
        ("smiles,y\n", "no readable row"),
        ("smiles\nCCO\nN", r"--target needs one column named 'y', but row 1 has \['smiles'\]"),
        ("SMILES\nCCO\nN", r"--target needs .* has \['SMILES'\]"),
        ("", "table.csv is empty"),
    ],
)
def test_ambiguous_tables_stop_with_the_fix(content, message):
    with pytest.raises(SystemExit, match=message):
        check_table(content)


def test_an_ascii_locale():
    rows = [("C" * n + "O", n) for n in range(20)]
    write_table([*rows, ("CCÖ", 1), ("CC", "größer")], "smiles,µM", "größe $_$.csv")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    options = ["größe $_$.csv", *f"--target µM --epochs 1 {SMALL}".split()]
    command = [sys.executable, EXAMPLES / "smiles.py", *options]
    printed = subprocess.check_output(command, env=os.environ | ascii_locale)
    assert b"row 22: the SMILES has a space or a character outside ASCII: CC" in printed
    assert pd.read_csv(next(Path("runs").glob("*/unreadable.csv"))).smiles[0] == "CCÖ"


def test_formulas_stay_text():
    cells = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "＝1+1", "x;=1+1", "x\t=1+1", "x\n=1+1"]
    check_table("\n".join(["smiles,y", "N,2", "O,=1+1", *(f'"{cell}",1' for cell in cells)]))
    expected = [f"'{cell}" for cell in cells[:5]] + [cell.replace("=", "'=") for cell in cells[5:]]
    assert pd.read_csv(LISTED).smiles.tolist() == ["O", *expected]


# One molecule, one split


@pytest.mark.parametrize(
    "spellings",
    [
        "FCCCl ClCCF [F:1]CCCl [18F]CCCl F[CH2][13CH2]Cl [H]C([H])(F)CCl [2H]C(F)CCl [H:1]C(F)CCl",
        "CC=CC C/C=C/C C/C=C\\C",
        "CC=N [H]/N=C/C",
        "CC(N)C(=O)O C[C@H](N)C(=O)O N[C@H](C)C(=O)O CC([NH3+])C(=O)[O-] CC(N)C(=O)[O-]",
        "c1cc[nH]c1 C1=CNC=C1 [2H]n1cccc1",
        "Oc1ccccn1 O=c1cccc[nH]1",
        "CS(C)=O C[S+](C)[O-]",
        "[Na+].[Cl-] [Cl-].[Na+]",
        "*CC [1*]CC [*:2]CC",
        "C1CCC2CCCCC2C1 C1CCC(C1)C1CCCC1",  # different, but not to message passing
    ],
)
def test_spellings_of_one_molecule(spellings):
    assert len({identity(Chem.MolFromSmiles(text)) for text in spellings.split()}) == 1


def test_different_molecules_stay_apart():
    texts = "C N O CCO COC CC=O CCN C=CCC CC=CC CCCC CC(C)C C1CCC1 Cc1ccccc1C Cc1cccc(C)c1 [H][H]"
    assert len({identity(Chem.MolFromSmiles(text)) for text in texts.split()}) == 15


def test_twins_are_tested_together():
    starts = ["F", "[F:1]", "[18F]", "FC([2H])([H])"]
    write_table((s + "C" * (n - ("H" in s)) + "Cl", n) for n in range(1, 31) for s in starts)
    tested = pd.read_csv(
        Path(run(smiles, f"table.csv --target y {SMALL}")["folder"], "test_predictions.csv")
    )
    assert tested.target.value_counts().tolist() == [4, 4, 4]


def test_a_split_column_cannot_put_a_molecule_in_two_splits():
    rows = [("[F:1]CCCl", 1, "test"), ("FCCCl", 1, "train"), ("ClCCF", 2, "train")]
    rows += [("N", 1, "valid"), ("[15NH3]", 1, "test"), ("O", 1, "test")]
    write_table(rows, "smiles,y,part")
    folder = run(smiles, f"table.csv --target y --split-column part {SMALL}")["folder"]
    assert pd.read_csv(Path(folder, "test_predictions.csv")).row.tolist() == [7]
    assert pd.read_csv(LISTED).reason.tolist() == [
        "in test, but the same molecule is in train (row 3)",
        "in test, but the same molecule is in valid (row 5)",
    ]


# Targets


def test_the_unit_of_the_targets_does_not_matter(capsys):
    errors = []
    for unit in (1, 1e-9, 1e-24, 1e12):
        write_table(("C" * n + "O", n * unit) for n in range(30))
        error = run(smiles, f"table.csv --target y {SMALL} --epochs 3 --batch-size 8")["test"]
        printed = capsys.readouterr().out.split("test mae ")[1].split()[0]
        assert float(printed) / error == pytest.approx(1, rel=1e-3)
        errors.append(error / unit)
    assert errors == pytest.approx([errors[0]] * 4, rel=1e-3)


@pytest.mark.parametrize(
    ("offset", "unit", "message"), [(1e9, 1, "float32"), (0, 1e40, "float32"), (5, 0, "is 5, but")]
)
def test_targets_that_cannot_be_learned(offset, unit, message):
    write_table(("C" * n + "O", offset + n * unit) for n in range(20))
    with pytest.raises(SystemExit, match=message):
        run(smiles, "table.csv --target y")


def targets(*cells, positive=None, decimal=".", skip=False):
    args = Namespace(positive=positive, decimal=decimal, skip_odd_targets=skip)
    return read_targets(dict(enumerate(cells)), args)


@pytest.mark.parametrize(
    "labels",
    ["True False", "TRUE 0", "1 -1", "+1.0 \u22121.0", "Yes no", "Y N", "Active Inactive", "+ -"],
)
def test_labels(labels):
    assert targets(*labels.split(), "n/a", "inconclusive") == ({0: 1, 1: 0}, True)


def test_labels_of_ones_own():
    assert targets("toxic", "Safe", "", positive="Toxic") == ({0: 1, 1: 0}, True)
    assert targets("1", "2.0", positive="2") == ({0: 0, 1: 1}, True)
    assert targets("-1", "0", "1", "True") == ({0: -1, 1: 0, 2: 1}, False)
    with pytest.raises(SystemExit, match="exactly two labels"):
        targets("a", "b", "c", positive="a")


def test_true_and_false_are_classified():
    write_table(("C" * n + end, end == "O") for n in range(50) for end in "NO")
    assert run(smiles, f"table.csv --target y {SMALL}")["metric"] == "roc_auc"


@pytest.mark.parametrize(
    "text",
    [
        "(2.5)",
        "( 2.5 )",
        "2.5-",
        "- 2.5",
        "\u20132.5",
        "\u200e-2.5",
        "－２.５",
        "'-2.5",
        "25E\u22121-",
    ],
)
def test_negative_numbers(text):
    assert targets(text, "3e-1") == ({0: -2.5, 1: 0.3}, False)
    assert targets(text.replace(".", ","), decimal=",").values == {0: -2.5}


@pytest.mark.parametrize(
    "text", ["2.5 CR", "<2.5>", "[2.5]", "▲2.5", "-(2.5)", "1 234", "10²", "5 nM"]
)
def test_other_spellings_of_numbers_stop_the_run(text):
    with pytest.raises(SystemExit, match="Row 1: .* is not a plain number"):
        targets("3", text)
    assert targets("3", text, skip=True).values == {0: 3}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["(2.5)", "-1"], "may not be negative"),
        (["toxic", "safe"], "--positive"),
        (["yes", "nein"], "--positive"),
    ],
)
def test_unclear_targets_stop_the_run(cells, message):
    with pytest.raises(SystemExit, match=message):
        targets(*cells)


def test_bounds_and_errors_are_left_out():
    assert targets("3", "<5", ">= 1e4", "#DIV/0!", "-").values == {0: 3}

"""Reads a user's CSV file as text, and writes ours so that text stays text."""

import csv
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

SEPARATORS = ",;\t|: "
LAYOUT_HINT = "If the header is not the first row, pass --skip-rows; see also --separator."
# Also after a ; or a tab, where a spreadsheet in another locale starts a new cell.
FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@－＝＋＠])")
NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")  # its sign starts no formula


def add_csv_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("file").add_argument
    add("file", type=Path, help="CSV with a header row; may be compressed (.gz, .zip, ...)")
    add("--separator", help="between fields; without it, taken from the header")
    add("--skip-rows", type=int, default=0, help="rows above the header")
    add("--encoding", default="utf-8-sig", help="of the file")


def _read(args: Namespace, separator: str, **options: Any) -> pd.DataFrame:
    return pd.read_csv(
        args.file,
        sep=separator,
        encoding=args.encoding,
        skiprows=args.skip_rows,
        header=None,
        dtype=str,
        keep_default_na=False,
        skipinitialspace=True,
        **options,
    )


def _header(args: Namespace, separator: str) -> list[str]:
    return _read(args, separator, nrows=1).iloc[0].str.strip().str.casefold().tolist()


def _separator(args: Namespace, known_column: str) -> str:
    """The one that sets `known_column` apart in the header; failing that, the commonest."""

    def merit(separator: str) -> tuple[bool, int]:
        header = _header(args, separator)
        return known_column.casefold() in header, len(header) if separator != " " else 0

    return max(SEPARATORS, key=merit)


def read_cells(args: Namespace, known_column: str) -> pd.DataFrame:
    """Every cell as stripped text, the header included, indexed by row number."""
    try:
        separator = args.separator or _separator(args, known_column)
        separator = separator.replace("\\t", "\t")
        columns = range(len(_header(args, separator)))  # the first line may be blank
        cells = _read(args, separator, names=columns, skip_blank_lines=False)
    except pd.errors.EmptyDataError:
        raise SystemExit(f"{args.file} is empty") from None
    except UnicodeError as error:
        raise SystemExit(f"{args.file}: {error}. Name its encoding with --encoding.") from None
    except (OSError, EOFError, LookupError) as error:
        raise SystemExit(f"Cannot read {args.file}: {error}") from None
    except (ValueError, csv.Error) as error:
        cause = str(error).rpartition("C error: ")[2].strip()
        raise SystemExit(f"{args.file} is not a regular table: {cause}. {LAYOUT_HINT}") from None
    cells.index += args.skip_rows + 1
    cells = cells.fillna("").map(str.strip)
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise SystemExit(f"{args.file} is empty")
    return cells


def column(cells: pd.DataFrame, name: str, option: str) -> pd.Series:
    header = cells.iloc[0]
    matches = header.index[header == name]
    if len(matches) == 0:
        matches = header.index[header.str.casefold() == name.casefold()]
    if len(matches) != 1:
        raise SystemExit(
            f"{option} needs one column named {name!r}, but row {header.name} has "
            f"{header.tolist()}. {LAYOUT_HINT}"
        )
    return cells[matches[0]].iloc[1:]


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str) or NUMBER.fullmatch(cell):
        return cell
    return FORMULA_START.sub(r"\1'", cell)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Puts a ' before text that a spreadsheet would take for a formula."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_as_text, row) for row in [header, *rows])

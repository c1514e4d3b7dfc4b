"""Reads a column of targets: numbers, or the labels of two classes."""

import math
import re
from argparse import ArgumentParser, Namespace
from typing import NamedTuple

from common.options import typed_text

LABELS = dict.fromkeys(["true", "t", "yes", "y", "active", "positive", "pos", "+"], 1.0)
LABELS |= dict.fromkeys(["false", "f", "no", "n", "inactive", "negative", "neg", "-"], 0.0)
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "nd", "n.d.", "?", "-"}
# Dashes that stand for a minus sign, full-width punctuation, and marks of no width.
PLAIN = str.maketrans("‐‑‒–—―−﹣－＋．，（）", "-" * 9 + "+.,()", "\u200b\u200e\u200f\u2060\ufeff")
DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
# A spreadsheet may put ' or = before a number.
POSITIVE = re.compile(rf"['=]?\+?\s*({DIGITS})")
NEGATIVE = re.compile(rf"['=]?-\s*({DIGITS})|({DIGITS})\s*-|\(\s*({DIGITS})\s*\)")
# A bound, a formula or a spreadsheet's error has digits but no value.
NO_VALUE = re.compile(r"[<>≤≥]=?[^<>]*|[=@#].*", re.DOTALL)


class Targets(NamedTuple):
    values: dict[int, float]  # by row number; a row that is absent cannot be read
    binary: bool


def add_target_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("targets").add_argument
    add("--target", type=typed_text, required=True, help="column of numbers, or of two labels")
    add("--positive", type=typed_text, help="classify, with this one of two labels as class 1")
    add("--decimal", choices=[".", ","], default=".", help="decimal mark of the targets")
    add("--skip-odd-targets", action="store_true", help="leave out targets like '5 nM'")


def _plain(text: str) -> str:
    return text.translate(PLAIN).strip().casefold()


def _number(text: str, decimal: str) -> float | None:
    if decimal == "," and "." in text:
        return None
    for pattern, sign in [(POSITIVE, 1), (NEGATIVE, -1)]:
        if match := pattern.fullmatch(text.replace(decimal, ".")):
            value = sign * float(next(filter(None, match.groups())))
            return value if math.isfinite(value) else None
    return None


def _refuse_odd_targets(odd: dict[int, str], args: Namespace) -> None:
    """Leaving out what is spelled another way would keep, say, only the positive numbers."""
    other_mark = "," if args.decimal == "." else "."
    for row, text in odd.items():
        if not re.search(r"\d", text):
            continue
        if other_mark in text and not text.startswith(("=", "@")):
            raise SystemExit(
                f"Row {row}: the target {text!r} has a {other_mark!r}. If that is its decimal "
                f"mark, pass --decimal {other_mark}; if it groups digits, remove it."
            )
        if not (NO_VALUE.fullmatch(text) or args.skip_odd_targets):
            raise SystemExit(
                f"Row {row}: the target {text!r} is not a plain number. Write it like -2.5 or "
                "1e-9, or pass --skip-odd-targets to leave such rows out. If it is the label of "
                "a class, pass --positive LABEL."
            )


def _refuse_unclear_brackets(numbers: dict[int, str]) -> None:
    bracketed = [row for row, text in numbers.items() if text.startswith("(")]
    signed = [row for row, text in numbers.items() if re.search("(?<!e)-", text)]
    if bracketed and signed:
        raise SystemExit(
            f"Row {bracketed[0]}: the target {numbers[bracketed[0]]!r} may not be negative, as row "
            f"{signed[0]} uses a minus sign. Write it with or without a sign, and no brackets."
        )


def _named_classes(labels: dict[int, str | float], args: Namespace) -> Targets:
    number = _number(_plain(args.positive), args.decimal)
    positive = _plain(args.positive) if number is None else number
    found = list(dict.fromkeys(labels.values()))
    if len(found) != 2 or positive not in found:
        raise SystemExit(
            f"--positive {args.positive} must be one of exactly two labels, but the column has "
            f"{len(found)}: {found[:10]}"
        )
    return Targets({row: float(label == positive) for row, label in labels.items()}, True)


def read_targets(cells: dict[int, str], args: Namespace) -> Targets:
    texts = {row: _plain(text) for row, text in cells.items()}
    missing = MISSING - {"-"} if "+" in texts.values() else MISSING
    texts = {row: text for row, text in texts.items() if text not in missing}
    parsed = {row: _number(text, args.decimal) for row, text in texts.items()}
    numbers = {row: value for row, value in parsed.items() if value is not None}
    if args.positive:
        return _named_classes({row: numbers.get(row, text) for row, text in texts.items()}, args)

    words = {row: text for row, text in texts.items() if row not in numbers}
    _refuse_odd_targets(words, args)
    _refuse_unclear_brackets({row: texts[row] for row in numbers})
    if not any(set(numbers.values()) <= {low, 1} for low in (0, -1)):
        return Targets(numbers, False)

    classes = {row: float(value == 1) for row, value in numbers.items()}
    classes |= {row: LABELS[text] for row, text in words.items() if text in LABELS}
    unknown = [text for text in dict.fromkeys(words.values()) if text not in LABELS]
    if unknown and len(set(classes.values())) < 2:
        raise SystemExit(
            f"The targets {unknown[:10]} are neither numbers nor known labels. For two classes, "
            "name one with --positive LABEL."
        )
    return Targets(classes, True)

"""Writes CSV in which a spreadsheet finds no formula to run."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

# Some spreadsheets first strip the spaces, or read the signs in their full-width forms. A sign
# with no name or digit after it, such as the token " -", computes nothing.
_FORMULA = re.compile(r"=|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]\W*\w")
_NUMBER = re.compile(r"\s*[+-]\d+(\.\d+)?")


def _cell(value: object) -> object:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return "" if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A formula gets a leading apostrophe. The byte-order mark tells Excel that it is UTF-8."""
    check_suffix(path, ".csv")
    with (
        whole_file(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_cell, row) for row in chain([header], rows))

"""Writes CSV in which text stays text when a spreadsheet opens it."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from ember.formats.output import whole_file

# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(r"\s*([=+\-@']|[$(.]?\d|(true|false)\s*$)|[\t\r\n]", re.IGNORECASE)


def _cell(value: object) -> object:
    if isinstance(value, str) and _NOT_TEXT.match(value):
        return f"'{value}"
    return "" if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Such text gets a leading apostrophe. The byte-order mark tells Excel that it is UTF-8."""
    with whole_file(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in chain([header], rows))

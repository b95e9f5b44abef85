"""Reads the rows of a table with commas, semicolons, tabs or bars, under its header."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ember.errors import EmberError, warn

#: A table's rows, each with the number of the line that it starts on.
Rows = Iterator[tuple[int, Mapping[str, object]]]

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
TITLE_LINES = 50  # The header is looked for in this many lines, since a title may stand above it.
_LONGEST_CELL = 2**31 - 1


def field_key(name: object) -> str:
    """Field names match whatever their case, and with a space or a hyphen for an underscore."""
    return "_".join(str(name).replace("-", " ").replace("_", " ").casefold().split())


class Header(NamedTuple):
    names: list[str]
    separator: str
    padded: bool  # Whether a space follows each separator.
    quoted: bool


def header_in(line: str, needed: Sequence[str]) -> Header | None:
    if len(line) > csv.field_size_limit():
        return None
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        [names] = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)
        if set(map(field_key, needed)) <= set(map(field_key, names)):
            names = [name.strip() for name in names]
            return Header(names, separator, f"{separator} " in line, '"' in line)
    return None


def read_table(lines: Iterator[str], path: Path, needed: Sequence[str]) -> Rows:
    for n_above, line in enumerate(islice(lines, TITLE_LINES), 1):  # noqa: B007
        if header := header_in(line, needed):
            break
    else:
        raise EmberError(f"{path} has no header row with the column(s) {', '.join(needed)}")
    keys = list(map(field_key, header.names))
    if twice := [name for name in needed if keys.count(field_key(name)) > 1]:
        raise EmberError(f"{path}, line {n_above}: two columns are named {twice[0]!r}")
    # An empty cell past the last column may be that column's own, pushed out by a stray separator
    # in a text. That cannot be so if the last column is one that must be filled.
    may_trail = keys[-1] in map(field_key, needed)
    doubts: dict[str, int] = {}
    for number, cells, written in _split(lines, header, path, n_above):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) > len(keys) and (not may_trail or "".join(cells[len(keys) :]).strip()):
            raise EmberError(
                f"{path}, line {number}: {len(cells)} cells under {len(keys)} columns; "
                f"put quotes around text that holds {header.separator!r}"
            )
        if _joins_whole_rows(written, header):
            if header.separator == "\t":
                raise EmberError(
                    f"{path}, line {number}: a quotation mark opens here and closes in line "
                    f"{number + len(written) - 1}, so these may be one row or {len(written)}. "
                    "Use JSON Lines, or save the table from a spreadsheet as CSV"
                )
            doubts.setdefault(_JOINED, number)
        if any(keys[len(cells) :]):
            doubts.setdefault(_SHORT, number)
        if _has_needless_quotes(written, header):
            doubts.setdefault(_QUOTED, number)
        if list(map(field_key, cells)) == keys and sum(map(bool, keys)) > 1:
            doubts.setdefault(_REPEATED, number)
        else:
            yield number, dict(zip(header.names, cells, strict=False))
    for doubt, number in doubts.items():
        warn(f"{path}, line {number}: {doubt}. JSON Lines leaves no such doubt")


_JOINED = "lines within quotation marks are read as one cell, though each could be a whole row"
_QUOTED = "quotation marks around a cell are dropped, though they may be part of its text"
_SHORT = (
    "a row has fewer cells than columns. Its last are taken as empty, though an earlier one may be "
    "missing, which would shift the rest: write every separator"
)
_REPEATED = "a row that repeats the header is skipped, though it may be a sample"


def _split(
    lines: Iterable[str], header: Header, path: Path, n_above: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its cells, and the lines that it was written in."""
    written: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    rows = csv.reader(
        noted(), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    while True:
        number, written = n_above + rows.line_num + 1, []
        limit = csv.field_size_limit(_LONGEST_CELL)  # It is the whole process's, so put it back.
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise EmberError(f"{path}, line {number}: check its quotes ({error})") from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield number, cells, written


def _joins_whole_rows(written: list[str], header: Header) -> bool:
    counts = [line.count(header.separator) + 1 for line in written if line.strip()]
    return len(counts) > 1 and len(header.names) > 1 and set(counts) == {len(header.names)}


def _has_needless_quotes(written: list[str], header: Header) -> bool:
    """Whether a tab table's cell is in quotes that may be part of its text.

    Many writers of such tables never quote. The others quote the header too, or only cells that
    need it.
    """
    if header.separator != "\t" or header.quoted or len(written) > 1:
        return False
    cells = written[0].rstrip("\n").split("\t")
    return any(c[:1] == c[-1:] == '"' and c[1:-1] and not {*c[1:-1]} & {*'",'} for c in cells)

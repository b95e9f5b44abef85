"""Reads the rows of a table with commas, semicolons, tabs or bars, under its header."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ember.errors import EmberError
from ember.readings import is_first_reading

#: A row without a "prompt" may have one of the other fields in its place.
PROMPT_FIELDS = ("prompt", "messages", "tokens")
TITLE_LINES = 50  # The header is looked for in this many lines, since a title may stand above it.

# The first separator is in no text, so that a table of one column may have commas in its cells.
_SEPARATORS = "\x1f,;\t|"
_LONGEST_CELL = 2**31 - 1


def field_key(name: object) -> str:
    """Field names match whatever their case, and with a space or a hyphen for an underscore."""
    return "_".join(str(name).replace("-", " ").replace("_", " ").casefold().split())


class Header(NamedTuple):
    names: list[str]
    separator: str
    padded: bool  # Whether a space follows each separator.
    quoted: bool


def _cells(line: str, separator: str) -> list[str]:
    start = line[: csv.field_size_limit()].rstrip("\n")
    [cells] = csv.reader([start], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def header_in(line: str, needed: Sequence[str]) -> Header | None:
    """The line as a header, if some separator cuts it into names that include those `needed`."""
    for separator in _SEPARATORS:
        names = _cells(line, separator)
        keys = set(map(field_key, names))
        if not keys.isdisjoint(PROMPT_FIELDS):
            keys.add("prompt")
        if keys.issuperset(map(field_key, needed)):
            return Header(names, separator, f"{separator} " in line, '"' in line)
    return None


def read_table(
    lines: Iterator[str], path: Path, needed: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with the number of the line that it starts on."""
    above: list[str] = []
    for line in islice(lines, TITLE_LINES):
        if header := header_in(line, needed):
            break
        above.append(line)
    else:
        raise EmberError(f"{path} {_without_a_header(above, needed)}")
    keys, is_checked = list(map(field_key, header.names)), not is_first_reading()
    if is_checked and (fault := _fault_of_header(header, above)):
        raise EmberError(f"{path}, line {len(above) + 1}: {fault}")
    # An empty cell past the last column may be that column's own, pushed out by a stray separator
    # in a text. That cannot be so if the last column is one that must be filled.
    may_trail = keys[-1] in map(field_key, needed)
    for number, cells, written in _split(lines, header, path, len(above) + 1):
        if not any(cell.strip() for cell in cells):
            continue
        if is_checked and (fault := _fault_of_row(header, cells, written, may_trail)):
            raise EmberError(f"{path}, line {number}: {fault}")
        # Joined files repeat their header. In a single column, that may as well be a sample.
        if sum(map(bool, keys)) == 1 or list(map(field_key, cells)) != keys:
            yield number, dict(zip(header.names, cells, strict=False))


def _without_a_header(top: list[str], needed: Sequence[str]) -> str:
    for line in top:
        if len(missing := [x for x in needed if not header_in(line, [x])]) < len(needed):
            return (
                f"lacks the column(s) {', '.join(missing or needed)} in its header, "
                f"{line.strip()!r:.100}: add or rename so that it has {', '.join(needed)}"
            )
    begins = "".join(top).strip().partition("\n")[0]
    plain = ", or give input_format (--input-format) as lines if each line is a prompt"
    return (
        f"has no header row with the column(s) {', '.join(needed)}, and begins {begins!r:.100}: "
        f"add one, or rename the columns{plain if len(needed) == 1 else ''}"
    )


def _fault_of_header(header: Header, above: list[str]) -> str | None:
    keys = [field_key(name) for name in header.names if name]
    if twice := [key for key in keys if keys.count(key) > 1]:
        return f"two columns are named {twice[0]!r}: rename one"
    widths = [sum(map(bool, _cells(line, header.separator))) for line in above]
    is_set_apart = len(keys) > 1 and widths[-1:] == [0]
    if max(widths, default=0) >= len(keys) and not is_set_apart:
        return (
            "this may be the header, but the lines above it may be rows as well as a title: "
            "begin the file with its header"
        )
    return None


def _fault_of_row(
    header: Header, cells: list[str], written: list[str], may_trail: bool
) -> str | None:
    if header.separator == "\t":
        if not header.quoted and _may_be_quoted_speech(written, header):
            return (
                "a quotation mark here may enclose a cell, or be a part of its text. Delete it, or "
                "use JSON Lines, or save the table from a spreadsheet as CSV"
            )
    elif any(re.match(' +"', cell) and cell in "".join(written) for cell in cells):
        return "a space stands before a quotation mark, which then encloses no cell: delete it"
    n_named = max(number for number, name in enumerate(header.names, 1) if name)
    counts = f"{len(cells)} cells under {n_named} columns"
    if len(cells) < n_named:
        return f"{counts}, and any of them may be the one left out: write every separator"
    if "".join(cells[n_named:]).strip() or (len(cells) > len(header.names) and not may_trail):
        return f"{counts}: name every column, and put quotes around text with {header.separator!r}"
    return None


def _may_be_quoted_speech(written: list[str], header: Header) -> bool:
    """Whether a tab table's row also makes sense if its quotation marks are text.

    Many writers of such tables never quote. The others quote the header too, or only cells that
    need it.
    """
    lines = [line.rstrip("\n").split("\t") for line in written if line.strip()]
    if len(written) > 1:
        return len(lines) > 1 and all(len(cells) == len(header.names) for cells in lines)
    return any(c[:1] == c[-1:] == '"' and c[1:-1] and not {*c[1:-1]} & {*'",'} for c in lines[0])


def _split(
    lines: Iterator[str], header: Header, path: Path, n_above: int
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
        limit = csv.field_size_limit(_LONGEST_CELL)  # The limit is global, so it is put back.
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise EmberError(
                f"{path}, line {number}: check its quotes. A cell that begins with a quotation "
                "mark must end with one, and those inside it are doubled"
            ) from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield number, cells, written

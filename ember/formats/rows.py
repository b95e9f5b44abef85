"""Reads rows of named fields from JSON Lines, CSV or plain lines, as people save them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from ember.errors import EmberError, one_of
from ember.formats.delimited import TITLE_LINES, field_key, header_in, read_table
from ember.formats.output import as_input
from ember.readings import is_first_reading

FORMATS = ("jsonl", "csv", "lines")

#: Where a row's text comes from. JSON and Python give each "value" exactly. So does a DataFrame's
#: "cell", though it may once have been a list. A "line" or a "typed" CSV cell may have slips.
GivenAs = Literal["value", "cell", "line", "typed"]

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_JSON_START = re.compile(r'[\[{]\s*("|\{|$)')
_NAMES = re.compile(r"[A-Za-z]\w+([,;|][A-Za-z]\w+)+")  # As in id,text,label.
# A space before an answer is a part of its token, and so is never stray.
_ANSWER_FIELDS = ("right", "wrong")


def is_empty(value: object) -> bool:
    """Whether a cell is "", or one of pandas' three missing values: NaN, NA and NaT."""
    if isinstance(value, Real):
        return not isinstance(value, Integral) and math.isnan(value)
    return not value if isinstance(value, str) else type(value).__name__ in ("NAType", "NaTType")


class Row(NamedTuple):
    """`line` counts from 1. `where` begins an error about this row."""

    line: int
    where: str
    fields: Mapping[str, object]
    #: The names of the fields, as they were written.
    names: tuple[str, ...] = ()
    source: GivenAs = "value"

    @classmethod
    def of(
        cls, line: int, where: str, fields: Mapping[str, object], source: GivenAs = "value"
    ) -> "Row":
        """A name that is given exactly wins over one that only matches."""
        by_key = {field_key(name): value for name, value in fields.items()}
        return cls(line, where, by_key | dict(fields), tuple(fields), source)

    def error(self, problem: object) -> EmberError:
        return EmberError(f"{self.where}: {problem}")

    def as_written(self, name: str, missing: object = None) -> object:
        """The field with any stray spaces. `a.b` reaches into the JSON object `a`."""
        value = self.fields.get(name, self.fields.get(field_key(name), missing))
        outer, dot, inner = name.partition(".")
        if value is missing and dot and isinstance(nested := self.get(outer), dict):
            return self.of(self.line, self.where, nested).as_written(inner, missing)
        return value

    def get(self, name: str) -> object:
        """The field without stray spaces, or None if it is missing or empty."""
        value = self.as_written(name)
        if self.source == "typed" and isinstance(value, str):
            keeps_space = value.startswith(" ") and field_key(name) in _ANSWER_FIELDS
            value = (" " + value.lstrip()).rstrip() if keeps_space else value.strip()
        return None if is_empty(value) else value

    def trimmed(self) -> "Row":
        """The row without stray spaces. In a corpus, those are no reason to refuse a row."""
        if self.source in ("value", "cell"):
            return self
        return self._replace(fields={key: self.get(key) for key in self.fields}, source="cell")

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise self.error(f"the field {name!r} is missing or empty")
        if isinstance(value, Iterable) and not isinstance(value, str):
            raise self.error(f"the field {name!r} must be text or a number, not {value!r:.60}")
        return json.dumps(value) if isinstance(value, bool) else str(value)


def read_rows(path: Path, needed: Sequence[str], form: str | None = None) -> Iterator[Row]:
    """Rows in order, less the empty ones. Plain lines are the one field that is `needed`.

    Without `form`, the name's suffix decides, and a file with any other suffix has plain lines.
    """
    if form is not None:
        one_of("the input format", form, FORMATS)
    if path.exists() and not path.is_file():
        raise EmberError(f"cannot read {path}: it must be a regular file")
    try:
        with as_input(path).open(encoding="utf-8-sig") as file:
            rows = _rows(_without_nul(file, path), path, needed, form)
            if (first := next(rows, None)) is None:
                raise EmberError(f"{path} has no rows")
            yield first
            yield from rows
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise EmberError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error


def rows_of_table(table: Any, name: str) -> Iterator[Mapping[str, object]]:
    names = list(table if isinstance(table, Mapping) else table.columns)
    if not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise EmberError(
            f"the columns of {name} must each have a name of its own, not {names!r:.200}"
        )
    columns = [table[each] for each in names]
    for column, cells in zip(names, columns, strict=True):
        if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Sized):
            raise EmberError(
                f"{name} must be a list of rows or a dict of columns, but {column!r} is "
                f"{cells!r:.60}: put a single row in a list"
            )
        if len(cells) != len(columns[0]):
            raise EmberError(
                f"the columns of {name} differ in length: {names[0]!r} has {len(columns[0])} "
                f"cells, and {column!r} has {len(cells)}"
            )
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _without_nul(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if "\0" in line:
            raise EmberError(
                f"{path}, line {number}, has NUL characters, as UTF-16 does: save it as UTF-8"
            )
        yield line


def _rows(
    lines: Iterator[str], path: Path, needed: Sequence[str], form: str | None
) -> Iterator[Row]:
    ahead = list(islice(lines, TITLE_LINES))
    top, lines = [line.strip() for line in ahead if line.strip()] or [""], chain(ahead, lines)
    form = form or _BY_SUFFIX.get(path.suffix.lower()) or _plain_form(top, path, needed)
    filled = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    rows: Iterable[tuple[int, object]]
    source: GivenAs = "value"
    unit = "line"
    if form == "csv":
        rows, source = read_table(lines, path, needed), "typed"
    elif form == "lines":
        if len(needed) > 1:
            raise EmberError(
                f"{path} is read as plain lines, which cannot hold the fields {', '.join(needed)}: "
                "give input_format (--input-format) as csv or jsonl"
            )
        rows, source = filled, "line"
    elif top[0].startswith("["):
        rows, unit = enumerate(_parsed("".join(lines), path, 1), 1), "item"
    else:
        rows = ((number, _parsed(line, path, number)) for number, line in filled)
    for number, row in rows:
        where = f"{path}, {unit} {number}"
        fields = {needed[0]: row} if isinstance(row, str) and len(needed) == 1 else row
        if not isinstance(fields, dict):
            raise EmberError(f"{where}: expected a JSON object, not {row!r:.60}")
        yield Row.of(number, where, fields, "value" if is_first_reading() else source)


def _plain_form(top: list[str], path: Path, needed: Sequence[str]) -> str:
    """The format of a file named as plain lines. One that may be a table or JSON is refused."""
    is_json = _JSON_START.match(top[0])
    if is_first_reading():
        return "jsonl" if is_json else "csv" if header_in(top[0], needed) else "lines"
    if len(needed) == 1 and (is_json or _may_be_a_table(top, needed)):
        looks, other = ("JSON", "jsonl") if is_json else ("a table", "csv")
        raise EmberError(
            f"{path} is named as plain lines, but may be {looks}: give input_format "
            f"(--input-format) as {other} to read it so, or as lines if each line is a prompt"
        )
    return "lines"


def _may_be_a_table(top: list[str], needed: Sequence[str]) -> bool:
    n_with_tabs = sum("\t" in line for line in top)
    if n_with_tabs >= min(len(top), max(2, len(top) / 2)) or _NAMES.fullmatch(top[0]):
        return True
    for index, line in enumerate(top):
        if header := header_in(line, needed):
            # "Be brief, prompt, and kind" is a sentence, and a lone "prompt" further down a word.
            is_prose = header.padded and header.separator in ",;" and " " in "".join(header.names)
            if not is_prose and (len(header.names) > 1 or not index):
                return True
    return False


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{twice!r} stands twice in one object")
    return fields


class _Number(float):
    """A JSON number whose text is what the file has: 1.10 stays "1.10", and 1e3 stays "1e3"."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def _integer(written: str) -> object:
    return _Number(written) if written == "-0" else int(written)


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_Number, parse_int=_integer, parse_constant=_Number
)


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except (ValueError, RecursionError) as error:
        at, problem = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise EmberError(
            f"{path}, line {at}: not JSON ({problem}); write one object a line, or one array"
        ) from error

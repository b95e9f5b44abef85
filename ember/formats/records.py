"""Reads rows of named fields from JSON Lines, CSV or plain lines, as people save them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ember.errors import EmberError, one_of
from ember.formats.delimited import TITLE_LINES, Rows, field_key, header_in, read_table

FORMATS = ("jsonl", "csv", "lines")
#: A row without the first may have one of the others in its place.
PROMPT_FIELDS = ("prompt", "messages", "tokens")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_VALUE_START = re.compile(r"[^\s,]")
_JSON_START = re.compile(r'[\[{]\s*("|\{|$)')
_LINES_SEEN = 20  # to notice that plain lines may be a table


def is_empty(value: object) -> bool:
    """Whether a cell is "", or one of pandas' three missing values: NaN, NA and NaT."""
    if isinstance(value, Real):
        return not isinstance(value, Integral) and math.isnan(value)
    return not value if isinstance(value, str) else type(value).__name__ in ("NAType", "NaTType")


class Record(NamedTuple):
    """`line` counts from 1. `where` begins an error about this row."""

    line: int
    where: str
    fields: Mapping[str, object]
    #: The names of the fields, as they were written.
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, line: int, where: str, fields: Mapping[str, object]) -> "Record":
        """A name that is given exactly wins over one that only matches."""
        by_key = {field_key(name): value for name, value in fields.items()}
        return cls(line, where, by_key | dict(fields), tuple(fields))

    def error(self, problem: object) -> EmberError:
        return EmberError(f"{self.where}: {problem}")

    def get(self, name: str) -> object:
        """None if the field is missing or empty. `a.b` reaches into the JSON object `a`."""
        value = self.fields.get(name, self.fields.get(field_key(name)))
        outer, dot, inner = name.partition(".")
        if value is None and dot and isinstance(nested := self.get(outer), dict):
            return self.of(self.line, self.where, nested).get(inner)
        return None if is_empty(value) else value

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise self.error(f"the field {name!r} is missing or empty")
        if isinstance(value, Iterable) and not isinstance(value, str):
            raise self.error(f"the field {name!r} must be text or a number, not {value!r:.60}")
        return json.dumps(value) if isinstance(value, bool) else str(value)


def read_records(path: Path, needed: Sequence[str], form: str | None = None) -> Iterator[Record]:
    """Rows in order, less the empty ones. Plain lines are the one field that is `needed`.

    Without `form`, the name's ending decides, and otherwise the first line that has text.
    """
    if form is not None:
        one_of("the input format", form, FORMATS)
    if path.exists() and not path.is_file():
        raise EmberError(f"cannot read {path}: it must be a regular file")
    try:
        with path.open(encoding="utf-8-sig") as file:
            form = form or _BY_SUFFIX.get(path.suffix.lower()) or _form_of(file, path, needed)
            reader = {"jsonl": _json, "csv": _table, "lines": _lines}[form]
            empty = True
            for line, fields in reader(file, path, needed):
                empty = False
                yield Record.of(line, f"{path}, line {line}", fields)
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise EmberError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    if empty:
        raise EmberError(f"{path} has no rows")


def is_table(given: object) -> bool:
    """A DataFrame, or a dict of columns. Looping over one gives the columns' names."""
    return isinstance(given, Mapping) or hasattr(given, "columns")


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


def _first_line(file: TextIO) -> str:
    first = next((line for line in file if line.strip()), "")
    file.seek(0)
    return first.strip()


def _form_of(file: TextIO, path: Path, needed: Sequence[str]) -> str:
    if (first := _first_line(file)).startswith(('{"', '[{"')):
        return "jsonl"
    if len(needed) > 1 or header_in(first, needed):
        return "csv"
    lines = islice(filter(str.strip, _without_nul(file, path)), _LINES_SEEN)
    has_tabs = ["\t" in line.strip() for line in lines]
    file.seek(0)
    if (is_json := _JSON_START.match(first)) or (has_tabs and all(has_tabs)):
        looks, other = ("JSON", "jsonl") if is_json else ("a table", "csv")
        raise EmberError(
            f"{path} looks like {looks}: give input_format (--input-format) as {other} to read it "
            "so, or as lines if each line is a prompt"
        )
    return "lines"


def _table(file: TextIO, path: Path, needed: Sequence[str]) -> Rows:
    lines = _without_nul(file, path)
    top = list(islice(lines, TITLE_LINES))
    choices = ([field if name == "prompt" else name for name in needed] for field in PROMPT_FIELDS)
    present = (names for names in choices if any(header_in(line, names) for line in top))
    return read_table(chain(top, lines), path, next(present, needed))


def _lines(file: TextIO, path: Path, needed: Sequence[str]) -> Rows:
    if len(needed) != 1:
        raise EmberError(f"{path}: plain lines have one field, but the job needs {list(needed)}")
    for number, line in enumerate(_without_nul(file, path), 1):
        if line.strip():
            yield number, {needed[0]: line.rstrip()}  # Nobody sees spaces at the end.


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


def _array_items(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """The items of a JSON array, each with the number of the line that it starts on."""
    line, previous_start, end = 1, 0, text.index("[") + 1
    for item in _parsed(text, path, 1):
        start = next(_VALUE_START.finditer(text, end)).start()
        line += text.count("\n", previous_start, start)
        _, end = _DECODER.raw_decode(text, start)
        previous_start = start
        yield line, item


def _json(file: TextIO, path: Path, needed: Sequence[str]) -> Rows:
    is_array = _first_line(file).startswith("[")
    lines = ((n, _parsed(line, path, n)) for n, line in enumerate(file, 1) if line.strip())
    for number, row in _array_items(file.read(), path) if is_array else lines:
        if isinstance(row, str) and len(needed) == 1:
            row = {needed[0]: row}
        if not isinstance(row, dict):
            raise EmberError(f"{path}, line {number}: expected a JSON object, not {row!r:.60}")
        yield number, row


def require_plain_list(given: object, name: str) -> None:
    """Refuse a table or bytes. Looping over those works, but gives not what the user meant."""
    kind = type(given).__name__
    if is_table(given):
        raise EmberError(
            f"{name} cannot be a {kind}, whose items are its columns' names: give one column, "
            'such as table["prompt"]'
        )
    if isinstance(given, bytes | bytearray):
        raise EmberError(f"{name} cannot be {kind}: decode it to text")

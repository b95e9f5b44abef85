"""Reads rows of named fields from JSON Lines, CSV or plain lines, as people save them."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ember.errors import EmberError, one_of

FORMATS = ("jsonl", "csv", "lines")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_VALUE_START = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder()
_TITLE_LINES = 50  # that may stand above a header


def _key(name: object) -> str:
    """Field names match whatever their case, and with a space or a hyphen for an underscore."""
    return "_".join(str(name).replace("-", " ").replace("_", " ").casefold().split())


class Record(NamedTuple):
    """`line` counts from 1. `where` begins an error about this row."""

    line: int
    where: str
    fields: Mapping[str, object]

    @classmethod
    def of(cls, line: int, where: str, fields: Mapping[str, object]) -> "Record":
        """A name that is given exactly wins over one that only matches."""
        return cls(
            line, where, {_key(name): value for name, value in fields.items()} | dict(fields)
        )

    def error(self, problem: object) -> EmberError:
        return EmberError(f"{self.where}: {problem}")

    def get(self, name: str) -> object:
        """None if the field is missing or empty. `a.b` reaches into the JSON object `a`."""
        value = self.fields.get(name, self.fields.get(_key(name)))
        outer, dot, inner = name.partition(".")
        if value is None and dot and isinstance(nested := self.get(outer), dict):
            return self.of(self.line, self.where, nested).get(inner)
        return None if value == "" else value

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise self.error(f"the field {name!r} is missing or empty")
        if isinstance(value, dict | list):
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
            form = form or _BY_SUFFIX.get(path.suffix.lower()) or _form_of(file, needed)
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


Rows = Iterator[tuple[int, Mapping[str, object]]]


def _first_line(file: TextIO) -> str:
    first = next((line for line in file if line.strip()), "")
    file.seek(0)
    return first.strip()


def _form_of(file: TextIO, needed: Sequence[str]) -> str:
    if (first := _first_line(file)).startswith(('{"', '[{"')):
        return "jsonl"
    return "csv" if len(needed) > 1 or _header(first, needed) else "lines"


def _lines(file: TextIO, path: Path, needed: Sequence[str]) -> Rows:
    if len(needed) != 1:
        raise EmberError(f"{path}: plain lines have one field, but the job needs {list(needed)}")
    for number, line in enumerate(file, 1):
        if line.strip():
            yield number, {needed[0]: line.rstrip()}  # Nobody sees spaces at the end.


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        at, problem = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise EmberError(
            f"{path}, line {at}: not JSON ({problem}); write one object a line, or one array"
        ) from error


def _array_items(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Each with the line that it starts on."""
    line, start, end = 1, 0, 0
    for item in _parsed(text, path, 1):
        previous, start = (
            start,
            next(_VALUE_START.finditer(text, end or text.index("[") + 1)).start(),
        )
        line, end = line + text.count("\n", previous, start), _DECODER.raw_decode(text, start)[1]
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


class _Header(NamedTuple):
    names: list[str]
    separator: str
    padded: bool  # Whether a space follows each separator.


def _header(line: str, needed: Sequence[str]) -> _Header | None:
    if len(line) > csv.field_size_limit():
        return None
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        [names] = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)
        if set(map(_key, needed)) <= set(map(_key, names)):
            return _Header([name.strip() for name in names], separator, f"{separator} " in line)
    return None


def _table(file: TextIO, path: Path, needed: Sequence[str]) -> Rows:
    for n_above, line in enumerate(islice(file, _TITLE_LINES), 1):  # noqa: B007
        if header := _header(line, needed):
            break
    else:
        raise EmberError(f"{path} has no header row with the column(s) {', '.join(needed)}")
    keys = [_key(name) for name in header.names]
    if twice := [name for name in needed if keys.count(_key(name)) > 1]:
        raise EmberError(f"{path}, line {n_above}: two columns are named {twice[0]!r}")
    rows = csv.reader(file, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        number = n_above + rows.line_num + 1
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise EmberError(f"{path}, line {number}: check its quotes ({error})") from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(keys) :]):
            raise EmberError(
                f"{path}, line {number}: {len(cells)} cells under {len(keys)} columns; "
                f"put quotes around text that holds {header.separator!r}"
            )
        if any(cell.strip() for cell in cells) and list(map(_key, cells)) != keys:
            yield number, dict(zip(header.names, cells, strict=False))

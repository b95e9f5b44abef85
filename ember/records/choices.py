"""Puts the metric, the settings and the edits of a result into words, for its page."""

from collections.abc import Iterable
from itertools import islice
from pathlib import PurePath
from typing import Any

from ember.display.labels import printable
from ember.formats.json_files import Json
from ember.records.origin import CODE, Origin, Steps

_MOST_LINES, _LONGEST_LINE = 100, 300
_LONGEST_SETTING = 5000
_SHORTEST_RANGE = 4


def _is_given(value: object) -> bool:
    if isinstance(value, list):
        return any(each is not None for each in value)
    return value is not None and value != {}


def _listed(values: list[Any]) -> str:
    first, last = values[0], values[-1]
    if len(values) > 1 and isinstance(first, list) and all(each == first for each in values):
        return f"{_worded(first)}, {len(values):,} times"
    is_long = len(values) >= _SHORTEST_RANGE and all(type(each) is int for each in values)
    if is_long and values == list(range(first, first + len(values))):
        return f"[{first} to {last}]"
    return f"[{', '.join(map(_worded, values))}]"


def _worded(value: object) -> str:
    """An array is given by its shape."""
    if isinstance(value, dict):
        if "shape" in value and any(key.endswith("base64") for key in value):
            return f"an array of shape {value['shape']}"
        return _step(value) if "kind" in value else f"({_fields(value)})"
    if isinstance(value, list) and value:
        return _listed(value)
    return repr(str(value)) if isinstance(value, str) else str(value)


def _fields(described: Json) -> str:
    """A file is given by its name alone, since its folders may name its owner."""
    given = {key: value for key, value in described.items() if _is_given(value)}
    if isinstance(given.get("path"), str):
        given["path"] = PurePath(given["path"]).name
    return ", ".join(f"{key}={_worded(value)}" for key, value in given.items())


def _step(step: Json) -> str:
    kind = "your code" if step["kind"] == CODE else step["kind"]
    return f"{kind}({_fields({key: value for key, value in step.items() if key != 'kind'})})"


def _cut(text: str, longest: int) -> str:
    return printable(text if len(text) <= longest else f"{text[:longest]}…")


def _lines(lines: Iterable[str], count: int) -> str:
    shown = [_cut(line, _LONGEST_LINE) for line in islice(lines, _MOST_LINES)]
    if count > len(shown):
        shown.append(f"and {count - len(shown):,} more")
    return "\n".join(shown)


def _variant(number: int, steps: Steps) -> str:
    return f"{number}: {', '.join(map(_step, steps)) or 'no edit'}"


def choices_of(origin: Origin) -> dict[str, str]:
    """Settings that are None or empty are left out."""
    arguments, choices = origin.arguments, {}
    if origin.place is not None:
        choices["Item"] = f"{origin.place}, of a batch that had these settings"
    for name, metric in arguments.metrics.items():
        choices[name] = metric["name"]
    for name, value in arguments.settings.items():
        if _is_given(value):
            choices[name] = _cut(
                value if isinstance(value, str) else _worded(value), _LONGEST_SETTING
            )
    if steps := arguments.experiment:
        choices["edits"] = _lines(map(_step, steps), len(steps))
    if variants := arguments.variants:
        choices["variants"] = _lines(map(_variant, range(len(variants)), variants), len(variants))
    return {name.replace("_", " ").capitalize(): text for name, text in choices.items()}

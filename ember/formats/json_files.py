"""Reads and writes JSON files."""

import json
import math
from pathlib import Path
from typing import Any

from ember.errors import EmberError
from ember.formats.output import whole_file

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        parsed = json.loads(path.read_bytes())
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise EmberError(f"{path} is not JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise EmberError(f"{path} does not hold a JSON object")
    return parsed


def _strict(value: object) -> object:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: object, sort_keys: bool = False) -> str:
    """ASCII JSON. It has no NaN or infinity, so those become null."""
    return json.dumps(_strict(value), indent=2, sort_keys=sort_keys) + "\n"


def json_line(value: object) -> str:
    """The same on one line, without its end."""
    return json.dumps(_strict(value))


def write_json(path: Path, value: object, sort_keys: bool = False) -> None:
    with whole_file(path) as draft:
        draft.write_text(json_text(value, sort_keys))

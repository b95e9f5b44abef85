"""Reads and writes JSON files."""

import base64
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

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


def start_of(path: Path) -> bytes:
    """A file's first bytes after any spaces. Nothing for a pipe, which can be read only once."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return b""
    with path.open("rb") as file:
        return file.read(256).lstrip()


def _strict(value: object) -> object:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: object, sort_keys: bool = False) -> str:
    """The value as ASCII JSON. JSON has no NaN or infinity, so those become null."""
    return json.dumps(_strict(value), indent=2, sort_keys=sort_keys) + "\n"


def json_line(value: object) -> str:
    """The value as JSON on one line, without a line end. NaN and infinity become null."""
    return json.dumps(_strict(value))


def write_json(path: Path, value: object, sort_keys: bool = False) -> None:
    with whole_file(check_suffix(path, ".json")) as draft:
        draft.write_text(json_text(value, sort_keys))


def write_json_in_parts(
    path: Path, head: Json, key: str, brackets: str, parts: Iterable[Json | list[Any]]
) -> None:
    """Write `head` and a last entry that is too large to hold, whose `brackets` are [] or {}."""
    with whole_file(check_suffix(path, ".json")) as draft, draft.open("w") as file:
        file.write(f"{json.dumps(head)[:-1]},\n{json.dumps(key)}: {brackets[0]}\n")
        for number, part in enumerate(parts):
            file.write(",\n" * bool(number) + json.dumps(part)[1:-1])
        file.write(f"\n{brackets[1]}}}\n")


def entry_for(key: str, parts: Sequence[Any]) -> Json:
    """A record's entry for a model's adapters or its SAEs. It is left out if there are none."""
    return {key: [part.describe() for part in parts]} if parts else {}


def array_to_json(array: NDArray[np.float32]) -> Json:
    """The array as JSON, with every bit kept."""
    data = base64.b64encode(array.astype("<f4").tobytes()).decode()
    return {"shape": list(array.shape), "f32_base64": data}


def array_from_json(stored: Json) -> NDArray[np.float32]:
    try:
        data = base64.b64decode(stored["f32_base64"], validate=True)
        return np.frombuffer(data, np.float32).reshape(stored["shape"])
    except (KeyError, TypeError, ValueError) as error:
        raise EmberError(f"an array cannot be read: {error!r}") from error

"""Arrays and numbers in strict JSON, with every bit kept."""

import base64
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

_MOST_LISTED = 20_000  # A larger array is written as base64, which is a half to a quarter as long.
_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def plain(value: Any) -> Any:
    """A copy that strict JSON can hold: an array becomes an object, and NaN or infinity a word."""
    if isinstance(value, np.ndarray):
        return _plain_array(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _plain_array(array: NDArray[Any]) -> Json:
    about = {"dtype": array.dtype.name, "shape": list(array.shape)}
    nans = array[np.isnan(array)] if array.size <= _MOST_LISTED else None
    # The word "NaN" has no sign or payload, so any other NaN needs the bytes.
    if (
        nans is not None
        and nans.tobytes() == np.full(len(nans), np.nan).astype(nans.dtype).tobytes()
    ):
        return about | {"data": plain(array.tolist())}
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return about | {"base64": base64.b64encode(little_endian.tobytes()).decode()}


def read_array(stored: Json) -> NDArray[Any]:
    """The inverse of `plain` for an array, whose keys and `dtype` a schema has checked."""
    dtype, shape = np.dtype(stored["dtype"]), tuple(map(int, stored["shape"]))
    try:
        if "base64" in stored:
            data = base64.b64decode(stored["base64"], validate=True)
            return np.frombuffer(data, dtype.newbyteorder("<")).reshape(shape).astype(dtype)
        numbers = list(_numbers(stored["data"], shape, dtype.kind == "f", "data"))
        with np.errstate(over="raise"):
            return np.array(numbers, dtype).reshape(shape)
    except (ArithmeticError, ValueError) as error:
        raise EmberError(
            f"it holds no {dtype} array of the shape {list(shape)}: {error}"
        ) from error


def _numbers(data: object, shape: tuple[int, ...], are_floats: bool, where: str) -> Iterator[Any]:
    if shape:
        if not isinstance(data, list) or len(data) != shape[0]:
            raise ValueError(f"{where} is not a list of {shape[0]}")
        for index, item in enumerate(data):
            yield from _numbers(item, shape[1:], are_floats, f"{where}[{index}]")
    elif type(data) is int or (are_floats and type(data) is float):
        yield data
    elif are_floats and isinstance(data, str) and data in _WORDS:
        yield _WORDS[data]
    else:
        raise ValueError(f"{where} is {data!r:.40}")


def _pieces(value: Any, indent: str) -> Iterator[str]:
    """Indented as usual, except that a list of numbers or texts stays on one line."""
    is_object = isinstance(value, dict)
    is_nested = isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
    if not value or not (is_object or is_nested):
        yield json.dumps(value, allow_nan=False)
        return
    keys = [f"{json.dumps(key)}: " for key in value] if is_object else [""] * len(value)
    separator = "{\n" if is_object else "[\n"
    for key, item in zip(keys, value.values() if is_object else value, strict=True):
        yield f"{separator}{indent}  {key}"
        yield from _pieces(item, indent + "  ")
        separator = ",\n"
    yield f"\n{indent}" + ("}" if is_object else "]")


def write_exact_json(path: Path, document: Json) -> None:
    """`document` is already `plain`."""
    check_suffix(path, ".json")
    with whole_file(path, kind="result") as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(_pieces(document, ""))
        file.write("\n")

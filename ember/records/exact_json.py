"""Arrays and numbers in strict JSON, with every bit kept."""

import base64
import json
import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

_MOST_LISTED = 20_000  # A larger array is written as base64, which is a half to a quarter as long.
_ENCODED_AT_ONCE = 3 << 16  # Values. Their bytes are a multiple of 3, which needs no padding.
_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class Base64:
    """Stands for an array's bytes in a document, and gives their text a part at a time."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def pieces(self) -> Iterator[str]:
        little_endian = self._array.dtype.newbyteorder("<")
        values = self._array.reshape(-1) if self._array.flags.c_contiguous else self._array.flat
        for first in range(0, self._array.size, _ENCODED_AT_ONCE):
            part = values[first : first + _ENCODED_AT_ONCE]
            yield base64.b64encode(part.astype(little_endian, copy=False).tobytes()).decode()

    def quoted(self) -> Iterator[str]:
        return chain('"', self.pieces(), '"')


def plain(value: Any, streamed: bool = False) -> Any:
    """A copy that strict JSON can hold: an array becomes an object, and NaN or infinity a word.

    With `streamed`, a large array is not copied, and a `Base64` stands for it.
    """
    if isinstance(value, np.ndarray):
        return _plain_array(value, streamed)
    if isinstance(value, dict):
        return {str(key): plain(item, streamed) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item, streamed) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _plain_array(array: NDArray[Any], streamed: bool) -> Json:
    about = {"dtype": array.dtype.name, "shape": list(array.shape)}
    nans = array[np.isnan(array)] if array.size <= _MOST_LISTED else None
    # The word "NaN" has no sign or payload, so any other NaN needs the bytes.
    if (
        nans is not None
        and nans.tobytes() == np.full(len(nans), np.nan).astype(nans.dtype).tobytes()
    ):
        return about | {"data": plain(array.tolist())}
    return about | {"base64": Base64(array) if streamed else "".join(Base64(array).pieces())}


def compact_pieces(document: Json) -> Iterator[str]:
    """The text of a `plain` document, with sorted keys and no spaces."""
    met: list[Base64] = []
    # The encoder writes null for an object that it has handed to `default`.
    encoder = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=met.append)
    for piece in encoder.iterencode(document):
        yield from met.pop().quoted() if met else [piece]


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


def indented(value: Any, indent: str, pieces: Callable[[Any, str], Iterator[str]]) -> Iterator[str]:
    """The text of a dict or a list, with a line for each item. `pieces` gives an item's text."""
    is_object = isinstance(value, dict)
    separator = "{" if is_object else "["
    for key, item in value.items() if is_object else enumerate(value):
        yield f"{separator}\n{indent}  " + (f"{json.dumps(str(key))}: " if is_object else "")
        yield from pieces(item, indent + "  ")
        separator = ","
    yield f"\n{indent}" + ("}" if is_object else "]")


def _pieces(value: Any, indent: str) -> Iterator[str]:
    """The text of `value`, indented as usual. But a list of numbers or texts stays on one line."""
    is_nested = isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
    if isinstance(value, Base64):
        yield from value.quoted()
    elif is_nested or (isinstance(value, dict) and value):
        yield from indented(value, indent, _pieces)
    else:
        yield json.dumps(value, allow_nan=False)


def write_exact_json(path: Path, document: Json) -> None:
    """`document` is already `plain`."""
    check_suffix(path, ".json")
    with whole_file(path, kind="result") as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(_pieces(document, ""))
        file.write("\n")

"""Typed access to a GGUF file's keys, with errors that name the key."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ember.errors import EmberError

T = TypeVar("T")

# Text and arrays are left undecoded until someone asks: a vocabulary has a million strings.
KeyValue = int | float | bool | str | Callable[[], object]
#: What `Metadata.edited` takes.
Changes = dict[str, KeyValue | None]


class Metadata(Mapping[str, object]):
    """A getter without a default requires its key."""

    def __init__(self, values: Mapping[str, KeyValue], source: str, prefix: str = "") -> None:
        self._values = values
        self._source = source
        self._prefix = prefix
        self._read: set[str] = set()

    def under(self, prefix: str) -> Metadata:
        """The keys that start with `prefix.`, by the rest of their names."""
        return Metadata(self._values, self._source, f"{self._prefix}{prefix}.")

    def edited(self, changes: Mapping[str, KeyValue | None]) -> Metadata:
        """A copy with other values. None removes a key."""
        values = {**self._values, **{self._prefix + key: new for key, new in changes.items()}}
        kept = {key: value for key, value in values.items() if value is not None}
        return Metadata(kept, self._source, self._prefix)

    def renamed(self, prefix: str) -> Metadata:
        """All of the file's keys, in which these ones start with `prefix.` instead."""
        own = {f"{prefix}.{key}": self._values[self._prefix + key] for key in self}
        others = {k: value for k, value in self._values.items() if not k.startswith(self._prefix)}
        return Metadata(others | own, self._source)

    def unread(self) -> list[str]:
        """The keys whose values no one has asked this object for."""
        return [key for key in self if key not in self._read]

    def __getitem__(self, key: str) -> object:
        value = self._values[self._prefix + key]
        self._read.add(key)
        return value() if callable(value) else value

    def __contains__(self, key: object) -> bool:
        return f"{self._prefix}{key}" in self._values

    def __iter__(self) -> Iterator[str]:
        return (k.removeprefix(self._prefix) for k in self._values if k.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def error(self, key: str, problem: str) -> EmberError:
        return EmberError(f"{self._source}: {self._prefix}{key} {problem}")

    def _lookup(self, key: str, default: object) -> object:
        value = self.get(key, default)
        if value is None:
            raise self.error(key, "is missing")
        return value

    def _wrong(self, key: str, value: object, expected: str) -> EmberError:
        return self.error(key, f"is {reprlib.repr(value)}, but should be {expected}")

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 1, layer: int | None = None
    ) -> int:
        """With `layer`, the key may also hold one value for each layer."""
        value = self._lookup(key, default)
        if layer is not None and isinstance(value, list) and layer < len(value):
            value = value[layer]
        if type(value) is not int or not minimum <= value < 2**31:
            raise self._wrong(key, value, f"a whole number from {minimum} to 2^31 - 1")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive number, or with `zero` one that is not negative."""
        value = self._lookup(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or (zero and not value)):
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def text(self, key: str, default: str | None = None, *, longest: int = 1 << 12) -> str:
        value = self._lookup(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, value, "a string")
        if len(value) > longest:
            raise self.error(key, f"has {len(value)} characters, and the limit is {longest}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._lookup(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return value

    def array(self, key: str, of: type[T], length: int | None = None) -> list[T]:
        value = self._lookup(key, None)
        if not isinstance(value, list) or (value and not isinstance(value[0], of)):
            raise self._wrong(key, value, f"an array of {of.__name__}")
        if length is not None and len(value) != length:
            raise self.error(key, f"has {len(value)} entries, but should have {length}")
        return value

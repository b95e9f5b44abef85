"""The one exception for anything that a user can cause, warnings, and checks of arguments."""

import math
import operator
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, TypeGuard

from ember.row_tokens import RowToken


class EmberError(Exception):
    """A bad file, argument or request. The message is one line and names the cause."""


class NotFinite(EmberError):
    """A metric or a gradient has overflowed, or is NaN."""


class TooLong(EmberError):
    """A prompt does not fit the context. A caller that can read windows adds that advice."""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist, self.maxstring, self.maxother = 8, 60, 120

    def repr_instance(self, x: object, level: int) -> str:
        if getattr(x, "ndim", 0):
            return f"<array {tuple(x.shape)}>"  # type: ignore[attr-defined]
        return super().repr_instance(x, level)


def brief(value: object) -> str:
    """A short `repr`: long lists and texts are cut, and an array shows only its shape."""
    return _Brief().repr(value)


def warn(message: str) -> None:
    """Say something of a result that is right. The warning points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ember":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Begin any error with the prompt or the row that it is about."""
    try:
        yield
    except EmberError as error:
        raise EmberError(f"{what}: {error}") from error


def is_many(value: object) -> TypeGuard[Iterable[Any]]:
    """Whether a value is a collection. A text is not, and nor is an array without axes."""
    single = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not single


def whole_number(name: str, value: object, minimum: int) -> int:
    """Return an argument as an int, or say what is wrong with it."""
    try:  # Every array claims to be an index, so only trying tells.
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise EmberError(f"{name} must be a whole number, not {value!r:.200}") from None
    if number < minimum:
        raise EmberError(f"{name} must be at least {minimum}, not {number}")
    return number


def whole_numbers(name: str, values: object, from_end: bool = False) -> list[int]:
    """One index or several, as a list. They may be negative only if they can count `from_end`."""
    if isinstance(values, tuple) and len(values) == 1 and getattr(values[0], "ndim", 0) == 1:
        [values] = values  # np.where gives its indices in a tuple of one array.
    each = values if is_many(values) else [values]
    lowest = -(2**31) if from_end else 0
    numbers = [whole_number(f"each of {name}", value, lowest) for value in each]
    if not numbers or len(set(numbers)) < len(numbers):
        raise EmberError(f"{name} must list at least one number, and none twice, not {numbers}")
    return numbers


def indices_in(name: str, values: object, size: int) -> list[int]:
    """Indices of an axis, counted from 0. Negative ones count from its end."""
    numbers = whole_numbers(f"{name}s", values, from_end=True)
    for number in numbers:
        if not -size <= number < size:
            raise EmberError(f"there is no {name} {number}, only 0 to {size - 1}")
    return whole_numbers(f"{name}s", [number % size for number in numbers])


def is_finite(value: object) -> TypeGuard[Real]:
    """Whether a value is a number that a float can hold, and not NaN or an infinity."""
    try:
        return isinstance(value, Real) and math.isfinite(value)
    except OverflowError:
        return False


def finite_number(name: str, value: object) -> float:
    """Return an argument as a float, or say what is wrong with it."""
    if isinstance(value, bool) or not is_finite(value):
        raise EmberError(f"{name} must be a finite number, not {value!r:.200}")
    return float(value)


def flag(name: str, value: object) -> bool:
    """Return a truth value, a number or None as a bool. Text is refused: "false" is true."""
    is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    if isinstance(value, str) or not (is_number or value is None):
        raise EmberError(f"{name} must be True or False, not {value!r:.200}")
    return bool(value)


def optional_flag(name: str, value: object) -> bool | None:
    return None if value is None else flag(name, value)


def require_instance(name: str, value: object, kind: type, described: str) -> None:
    if not isinstance(value, kind):
        raise EmberError(f"{name} must be {described}, not {value!r:.200}")


def one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Check an argument that names one of a few options."""
    if not isinstance(value, str) or value not in choices:
        raise EmberError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_ids(ids: object, vocab_size: int) -> list[int]:
    """Return a list, tuple or array of token ids as a new list of ints."""
    if (
        isinstance(ids, str | bytes)
        or not isinstance(ids, Iterable)
        or getattr(ids, "ndim", 1) != 1
    ):
        raise EmberError(f"expected a flat list of token ids, not this {type(ids).__name__}")
    tokens = [t if type(t) in (int, RowToken) else whole_number("a token id", t, 0) for t in ids]
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise EmberError(f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}")
    return tokens


def as_path(value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise EmberError(f"expected a path, not {value!r:.200}")
    return Path(text)

"""The one exception that ember raises for anything a user can cause, and common checks."""

import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import SupportsIndex


class EmberError(Exception):
    """A bad file, argument or request. The message is one line and names the cause."""


def whole_number(name: str, value: object, minimum: int) -> int:
    """Return an argument as an int, or say what is wrong with it."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise EmberError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise EmberError(f"{name} must be at least {minimum}, not {number}")
    return number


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
    tokens = [t if type(t) is int else whole_number("a token id", t, 0) for t in ids]
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise EmberError(f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}")
    return tokens


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise EmberError(f"expected a path, not {value!r}")
    return Path(value)

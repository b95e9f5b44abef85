"""Which reading of ember's inputs is in force: today's, or that of a stored file under replay.

The arithmetic version says what the kernels make of given numbers. The reading version says what a
call's arguments and a model's keys are taken to mean. Files record it as `runtime.reading_version`,
and those without it were made under version 1, by ember 0.5.0 or earlier. A replay must give such a
file the meaning that it was made with, even where that meaning is now corrected or refused.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ember.errors import EmberError

READING_VERSION = 2

_in_force = ContextVar("reading_version", default=READING_VERSION)


def reading_version() -> int:
    return _in_force.get()


def is_first_reading() -> bool:
    """True only while a file from ember 0.5.0 or earlier is computed again."""
    return _in_force.get() == 1


@contextmanager
def as_recorded(runtime: Mapping[str, Any]) -> Iterator[None]:
    """Read models and arguments as the ember did that wrote this `runtime` section."""
    if (version := runtime.get("reading_version", 1)) > READING_VERSION:
        raise EmberError(
            f"runtime.reading_version is {version}, but this ember reads up to {READING_VERSION}: "
            "upgrade ember"
        )
    token = _in_force.set(version)
    try:
        yield
    finally:
        _in_force.reset(token)

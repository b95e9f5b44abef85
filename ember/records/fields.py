"""The marks by which a result's fields and a job's arguments are declared, inside `Annotated`."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from ember.errors import EmberError

Mark = TypeVar("Mark")


class Axes:
    """Names the axes of an array or a list. Axes of one name have one length throughout a result.

    An empty name stands for any length. With `column`, the field is a column of that name in the
    result's table.
    """

    def __init__(self, *names: str, column: str | None = None) -> None:
        self.names, self.column = names, column


class Labels(Axes):
    """Marks a list that says what each index of an axis stands for, such as the layers' numbers."""


class AtLeast:
    """Marks a whole number with its least value. Without the mark, that is 0."""

    def __init__(self, least: int, is_bounded: bool = True) -> None:
        self.least, self.is_bounded = least, is_bounded


class Unstored:
    """Marks a field that no file holds."""


class Stored:
    """Marks an argument, or a result, that a file holds in another form.

    Args:
        kind: Its type in the file. The job hands such a value to `run.used`.
        given: Makes the argument or the result of that value again.
        optional: Whether the file has it only if the job used it.
    """

    def __init__(
        self, kind: Any, given: Callable[[Any], Any] | None = None, optional: bool = False
    ) -> None:
        self.kind, self.given, self.optional = kind, given, optional


Count = Annotated[int, AtLeast(1)]
RandomSeed = Annotated[int, AtLeast(0, is_bounded=False)]


def bare(hint: Any) -> Any:
    return hint.__origin__ if get_origin(hint) is Annotated else hint


def arms(hint: Any) -> tuple[Any, ...]:
    """The types that a union allows, or else the one type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def mark(hint: Any, kind: type[Mark]) -> Mark | None:
    """The mark of this kind on a type, or on `T` in `T | None`."""
    types = [arm for arm in arms(hint) if arm is not NoneType]
    marks = getattr(types[0], "__metadata__", ()) if len(types) == 1 else ()
    return next((each for each in marks if isinstance(each, kind)), None)


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def stored_fields(kind: Any) -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Each field of a dataclass that a file holds: its key there, the field, and its type.

    The key of a private field has no underscore.
    """
    for field in dataclasses.fields(kind):
        if not mark(hint := _hints(kind)[field.name], Unstored):
            yield field.name.lstrip("_"), field, hint


def stored(value: Any) -> Any:
    """A value with dicts for its dataclasses, and pairs for its ranges. Arrays are not copied."""
    if isinstance(value, range):
        return [value.start, value.stop]
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, range) or dataclasses.is_dataclass(first):
        return list(map(stored, value))
    if not dataclasses.is_dataclass(value):
        return value
    return {key: stored(getattr(value, f.name)) for key, f, _ in stored_fields(type(value))}


class DamagedResult(EmberError):
    """`field` is a path in the file, such as `prompts.clean[0].ids`."""

    def __init__(self, field: str, problem: object) -> None:
        super().__init__(field, problem)

    def __str__(self) -> str:
        return "is damaged at {}: {}".format(*self.args)


def require_below(field: str, indices: Iterable[int] | None, size: int) -> None:
    if (largest := max(indices or (), default=0)) >= size:
        raise DamagedResult(field, f"it has {largest}, but only 0 to {size - 1} exist")


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Any error within is the fault of this field of a file."""
    try:
        yield
    except EmberError as error:
        raise DamagedResult(field, error) from error

"""A list that keeps all but its latest items in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

from ember.errors import EmberError

Item = TypeVar("Item")

_HELD = 256


class Spool(Generic[Item]):
    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._file: IO[bytes] | None = None
        self._held = list(items)
        self._ends = [0]  # Of the pieces in the file.

    def __reduce__(self) -> tuple[object, ...]:
        return Spool, ([*self],)

    def append(self, item: Item) -> None:
        self._held.append(item)
        if len(self._held) < _HELD:
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(self._ends[-1])
            pickle.dump(self._held, self._file)
            self._file.flush()
        except OSError as error:
            raise EmberError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}"
            ) from error
        self._ends.append(self._file.tell())
        self._held = []

    def __iter__(self) -> Iterator[Item]:
        for start in self._ends[:-1]:
            assert self._file is not None
            self._file.seek(start)
            yield from pickle.load(self._file)
        yield from self._held

"""Lists that keep most of their items in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

from ember.errors import EmberError

Item = TypeVar("Item")

_HELD = 256


class Shelf(Generic[Item]):
    """A list whose items are each kept in memory or in the file, as the caller says."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._end = 0
        #: For each item, a list that holds it, or else where it starts in the file.
        self._places: list[list[Item] | int] = []

    def __len__(self) -> int:
        return len(self._places)

    def append(self, item: Item, in_memory: bool = False) -> None:
        if in_memory:
            return self._places.append([item])
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(self._end)
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise EmberError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}"
            ) from error
        self._places.append(self._end)
        self._end = self._file.tell()

    def __getitem__(self, index: int) -> Item:
        if isinstance(place := self._places[index], list):
            return place[0]
        assert self._file is not None
        self._file.seek(place)
        item: Item = pickle.load(self._file)
        return item


class Spool(Generic[Item]):
    """A list that keeps only its latest items in memory."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._earlier, self._held = Shelf[list[Item]](), list(items)

    def __reduce__(self) -> tuple[object, ...]:
        return Spool, ([*self],)

    def append(self, item: Item) -> None:
        self._held.append(item)
        if len(self._held) >= _HELD:
            self._earlier.append(self._held)
            self._held = []

    def __iter__(self) -> Iterator[Item]:
        for index in range(len(self._earlier)):
            yield from self._earlier[index]
        yield from self._held

"""A cache of derived plans or compiled programs, which is bounded by their total size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class Recent(Generic[Item]):
    """Keeps the most recently used results, up to a total `size_of` of `room`.

    A circuit search uses thousands of tiny plans in turn, and a sweep uses a few large ones, so a
    limit on their number would suit neither. Threads may share the cache. It has no lock, which a
    fork could inherit while it is held, so two threads may both make a missing result.
    """

    def __init__(self, room: int, size_of: Callable[[Item], int]) -> None:
        self._room, self._size_of = room, size_of
        self._items = OrderedDict[Hashable, Item]()
        self._sizes: dict[Hashable, int] = {}
        self._added = 0  # Until this exceeds the room, the sizes need not be summed.

    def get(self, make: Callable[..., Item], *arguments: Any, key: Hashable) -> Item:
        """The result that is kept under `key`, or else `make(*arguments)`."""
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            pass
        item = make(*arguments)
        self._sizes[key], self._items[key] = self._size_of(item), item
        with suppress(KeyError):
            self._added += self._sizes[key]
            while self._added > self._room and sum(self._sizes.copy().values()) > self._room:
                self._sizes.pop(self._items.popitem(last=False)[0], None)
        return item

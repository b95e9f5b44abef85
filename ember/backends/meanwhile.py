"""Python work that the calling thread does during a pass, while the other threads compute."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Generic, Self, TypeVar

from ember.errors import EmberError

Item = TypeVar("Item")


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.chores: list[Iterator[object]] = []


waiting = _Waiting()
_DONE = object()


@contextmanager
def meanwhile(chores: Iterator[object]) -> Iterator[None]:
    """Within this block, this thread's passes advance `chores` before they join their own work.

    Each step should take a few milliseconds at most. It may never be taken, so it must only prepare
    what would otherwise be made on demand, such as a compiled plan. It must run no pass.
    """
    (listed := waiting.chores).append(chores)
    try:
        yield
    finally:
        if chores in listed:
            listed.remove(chores)


def do_a_chore() -> bool:
    """Take one step of the innermost block that has any. Returns whether more may be waiting."""
    if (listed := waiting.chores) and next(listed[-1], _DONE) is _DONE:
        listed.pop()
    return bool(listed)


class Ahead(Generic[Item]):
    """An iterator whose next items can be made as chores. Making one must run no pass.

    An item that is refused raises its error only when its turn comes.
    """

    def __init__(self, items: Iterator[Item]) -> None:
        self._items, self._ready = items, deque[Item | EmberError]()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        item = self._ready.popleft() if self._ready else next(self._items)
        if isinstance(item, EmberError):
            raise item
        return item

    def chores(self, most: int) -> Iterator[None]:
        """Make items until `most` are waiting."""
        try:
            for item in islice(self._items, max(0, most - len(self._ready))):
                self._ready.append(item)
                yield
        except EmberError as error:
            self._ready.append(error)

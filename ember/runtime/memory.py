"""The memory that native code writes: working buffers and the pages of the KV cache."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.runtime.steps import address

CACHE_LINE = 64


class Workspace:
    """Buffers that only grow, and a table of their addresses, each on a cache line."""

    def __init__(self) -> None:
        self.buffers: list[NDArray[np.uint8]] = []
        self.table = np.zeros(0, np.uintp)
        #: Arrays over the buffers, which callers may keep here until the sizes change.
        self.views: dict[object, Any] = {}
        self._sizes: list[int] = []

    def reserve(self, sizes: list[int]) -> None:
        if sizes == self._sizes:
            return
        self._sizes = []  # Until the table is whole again, whatever interrupts this.
        self.views = {}
        self.buffers += [np.empty(0, np.uint8)] * (len(sizes) - len(self.buffers))
        for i, size in enumerate(sizes):
            if size > self.buffers[i].size:
                try:
                    raw = np.empty(size + CACHE_LINE, np.uint8)
                except MemoryError:
                    raise EmberError(f"not enough memory for {size >> 20} MB of values") from None
                self.buffers[i] = raw[-address(raw) % CACHE_LINE :][:size]
        self.table = np.array([address(buffer) for buffer in self.buffers], np.uintp)
        self._sizes = sizes


class SequenceCache:
    """One sequence's keys and values, in the pages that _attention.pyx describes.

    Growing adds a page and moves nothing, so memory follows the positions in use.
    """

    def __init__(self, page_positions: int, page_floats: int) -> None:
        self._page_positions = page_positions
        self._page_bytes = 4 * max(page_floats, 1)
        self._pages: list[NDArray[np.uint8]] = []
        self._table = np.zeros(0, np.uintp)

    def reserve(self, length: int) -> int:
        """Make room for `length` positions. Returns the address of the table of pages."""
        n_pages = -(-length // self._page_positions)
        if n_pages > len(self._table):
            self._pages += [self._new_page() for _ in range(n_pages - len(self._pages))]
            self._table = np.array([address(page) for page in self._pages], np.uintp)
        return address(self._table)

    def _new_page(self) -> NDArray[np.uint8]:
        # A mapping of its own is aligned, reads as zero, and takes memory only where written.
        try:
            return np.frombuffer(mmap.mmap(-1, self._page_bytes, mmap.MAP_PRIVATE), np.uint8)
        except OSError as error:
            raise EmberError(f"cannot grow the KV cache: {error.strerror}") from error

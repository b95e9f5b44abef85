"""The memory that native code writes: working buffers and the pages of the KV cache."""

import copy
import mmap
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember._copies import address, copy_ranges
from ember.backends.capacity import claim_memory
from ember.backends.protocol import SPARE_BYTES, CacheValues
from ember.errors import EmberError
from ember.levels import Team
from ember.plan.values import Cache

CACHE_LINE = 64
GROUP = 16  # as in simd/types.h


def pieces(total: int, size: int) -> int:
    """How many pieces of `size` cover `total`."""
    return -(-total // size)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """An uninitialised array that starts on a cache line."""
    try:
        raw = np.empty(size + CACHE_LINE, np.uint8)
    except MemoryError:
        raise EmberError(f"not enough memory for {size >> 20} MB of values") from None
    return raw[-address(raw) % CACHE_LINE :][:size]


def side_by_side(sizes: list[int]) -> list[NDArray[np.uint8]]:
    """Arrays of these sizes in one allocation, each starting on a cache line."""
    *starts, total = accumulate(
        (pieces(size, CACHE_LINE) * CACHE_LINE for size in sizes), initial=0
    )
    memory = aligned_bytes(total)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]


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
        self._sizes = []  # If this call is interrupted, the next one then starts afresh.
        self.views = {}
        is_new = not self.buffers
        self.buffers += [np.empty(0, np.uint8)] * (len(sizes) - len(self.buffers))
        pairs = zip(sizes, self.buffers, strict=False)
        claim_memory(sum(max(0, size - buffer.size) for size, buffer in pairs), "a pass's values")
        if is_new:  # One array for all buffers may get huge pages, and so far fewer page faults.
            self.buffers = side_by_side(sizes)
        for i, size in enumerate(sizes):
            if size > self.buffers[i].size:
                self.buffers[i] = aligned_bytes(size)
        self.table = np.array([address(buffer) for buffer in self.buffers], np.uintp)
        self._sizes = sizes


Page = NDArray[np.uint8]
AnyPage = TypeVar("AnyPage")


class PageSource(Protocol[AnyPage]):
    """Makes the pages of a cache, on the host or a device. An unreferenced page is given back."""

    positions: int
    caches: list[Cache]

    def new(self) -> AnyPage: ...

    def copy(self, page: AnyPage, n_positions: int) -> AnyPage: ...

    def table(self, pages: list[AnyPage]) -> NDArray[Any]:
        """How kernels find these pages."""

    def read(self, pages: list[AnyPage], cache: Cache) -> CacheValues:
        """All the positions of these pages."""

    def write(self, pages: list[AnyPage], cache: Cache, values: CacheValues) -> None: ...


class Mappings:
    """Blocks of one size. Some of those that nothing refers to any more are kept for reuse."""

    def __init__(self, n_bytes: int, what: str) -> None:
        self.n_bytes, self._what = n_bytes, what
        self._spare = deque[mmap.mmap](maxlen=max(1, SPARE_BYTES // n_bytes))

    def new(self, fills: bool = False) -> Page:
        """A block. It may hold old values, since no kernel reads what was not written first.

        Say if the caller `fills` most of it. Huge pages then spare thousands of page faults.
        """
        mapping = self._mapping()
        if fills:
            with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        page = np.frombuffer(mapping, np.uint8)
        weakref.finalize(page, self._spare.append, mapping).atexit = False
        return page

    def _mapping(self) -> mmap.mmap:
        with suppress(IndexError):
            return self._spare.pop()
        claim_memory(self.n_bytes, f"the next pages of {self._what}")
        try:
            # A mapping of its own is aligned, and takes memory only where written.
            return mmap.mmap(-1, self.n_bytes, mmap.MAP_PRIVATE)
        except OSError as error:
            raise EmberError(f"cannot grow {self._what}: {error.strerror}") from error


class PageLayout(Mappings):
    """The pages that _attention.pyx describes. `offsets` count bytes."""

    def __init__(
        self,
        positions: int,
        n_bytes: int,
        offsets: dict[Cache, int],
        dtype: np.dtype[Any],
        team: Team,
    ) -> None:
        super().__init__(n_bytes, "the KV cache")
        self.positions, self.offsets, self.dtype = positions, offsets, dtype
        self.caches, self._team = list(offsets), team

    @cached_property
    def _blocks(self) -> NDArray[np.int64]:
        """The `copy_ranges` of the first GROUP positions of each head's keys, and of its values."""
        found, size = [], self.dtype.itemsize
        for cache, start in self.offsets.items():
            for width in [cache.head_dim, pieces(cache.head_dim, GROUP) * GROUP] * cache.n_kv_heads:
                found.append((start, start, GROUP * width * size))
                start += self.positions * width * size
        return np.array(found, np.int64).reshape(-1, 3)

    def layer(self, page: Page, cache: Cache) -> tuple[CacheValues, CacheValues]:
        """Views of a layer's keys and values, each [block, lane, KV head, head_dim]."""
        n, d = self.positions, cache.head_dim
        padded = pieces(d, GROUP) * GROUP
        shape = cache.n_kv_heads, n * (d + padded)
        heads = np.ndarray(shape, self.dtype, page, self.offsets[cache])
        keys = heads[:, : n * d].reshape(cache.n_kv_heads, -1, d, GROUP)
        values = heads[:, n * d :].reshape(cache.n_kv_heads, -1, GROUP, padded)
        return keys.transpose(1, 3, 0, 2), values[..., :d].transpose(1, 2, 0, 3)

    def copy(self, page: Page, n_positions: int) -> Page:
        """A new page with the first positions of this one."""
        new = self.new(fills=2 * n_positions > self.positions)
        ranges = self._blocks * np.array([1, 1, pieces(n_positions, GROUP)])
        copy_ranges([(new, page)], ranges, self._team)
        return new

    def table(self, pages: list[Page]) -> NDArray[np.uintp]:
        return np.array([address(page) for page in pages], np.uintp)

    def read(self, pages: list[Page], cache: Cache) -> CacheValues:
        paged = np.stack([self.layer(page, cache) for page in pages], axis=1)
        return paged.reshape(2, -1, cache.n_kv_heads, cache.head_dim)

    def write(self, pages: list[Page], cache: Cache, values: CacheValues) -> None:
        n, length = self.positions, values.shape[1]
        padded = np.pad(values, [(0, 0), (0, -length % n), (0, 0), (0, 0)])
        for page, start in zip(pages, range(0, length, n), strict=True):
            for view, part in zip(self.layer(page, cache), padded, strict=True):
                view[...] = part[start : start + n].reshape(view.shape)


class SequenceCache(Generic[AnyPage]):
    """The pages that hold one sequence's keys and values.

    Growing adds a page and moves nothing, so memory follows the positions in use. Forks share
    pages, and each copies one before writing to it.
    """

    def __init__(self, layout: PageSource[AnyPage]) -> None:
        self._layout = layout
        self._pages: list[AnyPage] = []
        self._n_shared = 0  # The leading pages that a fork may hold too.
        self._table: NDArray[Any] | None = None

    def _n_pages(self, length: int) -> int:
        return pieces(length, self._layout.positions)

    def reserve(self, start: int, end: int) -> NDArray[Any]:
        """Make positions start to end - 1 writable. Returns the table of pages, which it keeps."""
        first, n_kept = divmod(start, self._layout.positions)
        if first < self._n_shared:
            own = self._layout.copy(self._pages[first], n_kept)
            self._table, self._pages, self._n_shared = None, [*self._pages[:first], own], first
        while len(self._pages) < self._n_pages(end):
            self._table = None
            self._pages.append(self._layout.new())
        if self._table is None:
            self._table = self._layout.table(self._pages)
        return self._table

    def truncate(self, length: int) -> None:
        self._table = None
        del self._pages[self._n_pages(length) :]
        self._n_shared = min(self._n_shared, len(self._pages))

    def fork(self) -> Self:
        self._n_shared = len(self._pages)
        twin = copy.copy(self)
        twin._pages = list(self._pages)
        return twin

    def pages(self, length: int) -> list[AnyPage]:
        """The pages that hold the first `length` positions."""
        return self._pages[: self._n_pages(length)]


class PagedCaches(Generic[AnyPage]):
    """The sequences of one session, by number, in one kind of memory."""

    def __init__(self, source: PageSource[AnyPage]) -> None:
        self._source = source
        self._sequences = defaultdict[int, SequenceCache[AnyPage]](partial(SequenceCache, source))

    def reserve(self, sequence: int, start: int, end: int) -> NDArray[Any]:
        return self._sequences[sequence].reserve(start, end)

    def truncate(self, sequence: int, length: int) -> None:
        if length:
            self._sequences[sequence].truncate(length)
        else:
            self._sequences.pop(sequence, None)

    def clear(self) -> None:
        self._sequences.clear()

    def fork(self, source: int, target: int) -> None:
        self._sequences[target] = self._sequences[source].fork()

    def read(self, sequence: int, length: int) -> dict[Cache, CacheValues]:
        pages = self._sequences[sequence].pages(length)
        return {cache: self._source.read(pages, cache)[:, :length] for cache in self._source.caches}

    def write(self, sequence: int, length: int, caches: dict[Cache, CacheValues]) -> None:
        """Replace a sequence. Of `caches`, only those that lie in this memory are used."""
        self.truncate(sequence, 0)
        self.reserve(sequence, 0, length)
        for cache in self._source.caches:
            self._source.write(self._sequences[sequence].pages(length), cache, caches[cache])

"""The KV cache of a device's layers, in the pages that kernels/prelude.cl describes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.backends.cpu.memory import pieces
from ember.backends.opencl.device import PAGE, Device, Memory, Transfer
from ember.backends.opencl.launches import Launch, at_once
from ember.backends.protocol import CacheValues
from ember.plan.values import Cache

_WHAT = "the keys and values"
_COPY_ITEMS = 256
_FIRST_PAGES = 4


def page_bytes(cache: Cache, dtype: np.dtype[Any]) -> int:
    return 2 * PAGE * cache.n_kv_heads * 4 * pieces(cache.head_dim, 4) * dtype.itemsize


class DevicePage:
    """The page with this number in every layer's buffer."""

    def __init__(self, number: int, free: list[int]) -> None:
        self.number, self._free = number, free

    def __del__(self) -> None:
        self._free.append(self.number)


class PagePool:
    """One session's pages. OpenCL has no tables of pointers, so each layer has one buffer.

    Copies wait for `settle`, which makes those of all a pass's sequences at once.
    """

    positions = PAGE

    def __init__(self, device: Device, caches: list[Cache], dtype: np.dtype[Any]) -> None:
        self._device, self.caches, self._dtype = device, caches, dtype
        self._sizes = {cache: page_bytes(cache, dtype) for cache in caches}
        self.memory: dict[Cache, Memory] = {}
        self._free: list[int] = []
        self._capacity = 0
        self._to_copy: dict[DevicePage, DevicePage] = {}
        self._pairs: Memory | None = None

    def new(self) -> DevicePage:
        if not self._free:
            self._grow(self._capacity + self._next_step())
        return DevicePage(self._free.pop(), self._free)

    def copy(self, page: DevicePage, n_positions: int) -> DevicePage:
        new = self.new()
        if n_positions:
            self._to_copy[new] = self._to_copy.get(page, page)
        return new

    def table(self, pages: list[DevicePage]) -> NDArray[np.int32]:
        return np.array([page.number for page in pages], np.int32)

    def forget_copies(self) -> None:
        self._to_copy = {}

    def n_bytes(self) -> int:
        return sum(memory.size for memory in self.memory.values())

    def _next_step(self) -> int:
        """How many pages to add: as many as there are, but within half of the free memory.

        Passes need room too. The size is tried first, since a growth that failed halfway would
        leave its memory in only some layers.
        """
        sizes = self._sizes.values()
        more, largest = max(_FIRST_PAGES, self._capacity), max(sizes, default=0)
        while more > 1 and not (
            (self._capacity + more) * largest <= self._device.largest_buffer
            and self._device.has_room(2 * more * sum(sizes) + self._capacity * largest)
        ):
            more //= 2
        return more

    def _grow(self, n_pages: int) -> None:
        """Grow the buffers a layer at a time, so that the cache never exists twice."""
        device, sizes = self._device, self._sizes
        old_layer = self._capacity * max(sizes.values(), default=0)  # lives on while it is copied
        device.require_memory(n_pages * sum(sizes.values()) + old_layer - self.n_bytes(), _WHAT)
        for cache, size in sizes.items():
            old = self.memory.get(cache)
            new = device.at_least(n_pages * size, old, _WHAT)
            if old and new is not old:
                device.copy(new, old)
            self.memory[cache] = new
        self._capacity, added = n_pages, range(self._capacity, n_pages)
        self._free += reversed(added)

    def settle(self) -> None:
        if not self._to_copy:
            return
        device = self._device
        pairs = np.array([(new.number, old.number) for new, old in self._to_copy.items()], np.int32)
        self._pairs = device.at_least(pairs.nbytes, self._pairs, _WHAT)
        device.write([Transfer(pairs, self._pairs)])
        kernel = device.kernel("copy_pages", _COPY_ITEMS, ["pages"], ITEMS=_COPY_ITEMS)
        launches = []
        for cache, memory in self.memory.items():
            n_units = self._sizes[cache] // 16
            groups = pieces(n_units, kernel.items), len(pairs), 1
            launches.append(Launch(kernel, groups, [memory.handle, self._pairs.handle], [n_units]))
        device.run(at_once(launches))
        self._to_copy = {}

    def _on_host(
        self, pages: list[DevicePage], cache: Cache
    ) -> tuple[list[Transfer], CacheValues, CacheValues]:
        """Room for these pages, with views of keys and values as [page, position, head, i, 4]."""
        self.settle()
        size, quarters = self._sizes[cache], pieces(cache.head_dim, 4)
        whole = np.zeros((len(pages), cache.n_kv_heads, 2, PAGE * quarters, 4), self._dtype)
        transfers = [
            Transfer(part, self.memory[cache], page.number * size)
            for part, page in zip(whole, pages, strict=True)
        ]
        keys = whole[:, :, 0].reshape(len(pages), -1, quarters, PAGE, 4)
        values = whole[:, :, 1].reshape(len(pages), -1, PAGE, quarters, 4)
        return transfers, keys.transpose(0, 3, 1, 2, 4), values.transpose(0, 2, 1, 3, 4)

    def read(self, pages: list[DevicePage], cache: Cache) -> CacheValues:
        transfers, *views = self._on_host(pages, cache)
        self._device.read(transfers)
        both = np.stack(views).reshape(2, len(pages) * PAGE, cache.n_kv_heads, -1)
        return both[..., : cache.head_dim]

    def write(self, pages: list[DevicePage], cache: Cache, values: CacheValues) -> None:
        transfers, *views = self._on_host(pages, cache)
        padding = [(0, 0), (0, -values.shape[1] % PAGE), (0, 0), (0, -cache.head_dim % 4)]
        for view, part in zip(views, np.pad(values, padding), strict=True):
            view[...] = part.reshape(view.shape)
        self._device.write(transfers)

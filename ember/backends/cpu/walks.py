"""Recurrent states in native memory, and each sequence's way through a pass."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ember._copies import address
from ember.backends.cpu.memory import Mappings, Page, pieces
from ember.backends.protocol import CacheValues
from ember.backends.snapshots import Snapshots
from ember.plan.values import Recurrence


class SnapshotLayout:
    """One block holds every state. Each is [matrix][strip][row][column]: see _recurrent.pyx."""

    def __init__(self, states: Sequence[Recurrence], strip: int) -> None:
        self._strip = strip
        self._shapes = {
            each: (each.n_matrices, pieces(each.n_columns, strip), each.n_rows, strip)
            for each in states
        }
        sizes = (4 * int(np.prod(shape)) for shape in self._shapes.values())
        *starts, self.n_bytes = accumulate(sizes, initial=0)
        self.offsets = dict(zip(states, starts, strict=True))
        self.new = Mappings(max(self.n_bytes, 1), "the recurrent states").new

    def _view(self, block: Page, state: Recurrence) -> CacheValues:
        """One state of a block, as [matrix, row, strip, column]."""
        stored = np.ndarray(self._shapes[state], np.float32, block, self.offsets[state])
        return stored.transpose(0, 2, 1, 3)

    def read(self, block: Page) -> list[CacheValues]:
        found = []
        for state in self.offsets:
            view = self._view(block, state)
            padded = view.reshape(*view.shape[:2], view.shape[2] * self._strip)
            found.append(padded[..., : state.n_columns].copy())
        return found

    def block_of(self, arrays: Sequence[CacheValues]) -> Page:
        """The inverse of `read`."""
        block = self.new()
        for state, values in zip(self.offsets, arrays, strict=True):
            view, padding = self._view(block, state), -state.n_columns % self._strip
            view[...] = np.pad(values, [(0, 0), (0, 0), (0, padding)]).reshape(view.shape)
        return block


class Walks:
    """For each sequence of a pass, a native `Walk`: its rows, and the states before and after.

    This object keeps alive the memory that the walks point to.
    """

    def __init__(
        self,
        layout: SnapshotLayout,
        snapshots: Snapshots[Page],
        written: Mapping[int, tuple[int, int]],
        continued: frozenset[int],
        order: NDArray[np.intp],
    ) -> None:
        """`written` is in the caller's order. `order` has the caller's row of each buffer row."""
        self._snapshots, self._written = snapshots, written
        self._rows = np.argsort(order).astype(np.int32)
        self._read: list[Page | None] = []
        self._made: dict[int, Page] = {}
        walks, first = [], 0
        for sequence, (start, end) in written.items():
            self._read.append(snapshots.start(sequence, start))
            if sequence in continued:
                self._made[sequence] = layout.new()
            blocks = self._read[-1], self._made.get(sequence)
            walks.append([address(self._rows[first:]), end - start, *map(address, blocks)])
            first += end - start
        self.table = np.array(walks, np.uintp)

    def commit(self) -> None:
        for sequence, block in self._made.items():
            self._snapshots.add(sequence, *self._written[sequence], block)

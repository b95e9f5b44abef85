"""What one pass's launches depend on: its rows, and where its values and pages lie."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.backends.cpu.memory import pieces
from ember.backends.lowering import Buffer, buffer_sizes
from ember.backends.opencl.device import PAGE, Memory
from ember.backends.schedule import Extent
from ember.plan.values import Cache

TOKEN_BLOCK_BYTES = 80  # kernels/prelude.cl's TokenBlock
RUN_ROWS = 64  # The most rows in a `Run`.
# Attention takes a chunk of rows at a time, to bound the memory of its scores. A chunk has at most
# this many runs, and if it has several, at most this many bytes of scores.
_CHUNK_RUNS, _CHUNK_BYTES = 8, 256 << 20
_ALIGNMENT = 256


class RowRun(NamedTuple):
    """Consecutive rows of one sequence, which kernels/attention.cl takes together."""

    first_row: int
    n_rows: int
    first_position: int
    pages: int  # where its sequence's page numbers start in the table


class PassShape:
    """The sizes and places of one pass. Its methods give the `Late` numbers of launches.

    Rows are in the kernels' order, with the chosen ones first.
    """

    def __init__(
        self,
        sequences: list[int],
        positions: list[int],
        n_chosen: int,
        pages: Mapping[int, NDArray[np.int32]],
        n_heads: int,
    ) -> None:
        """`n_heads` is the most heads of any fused attention, whose scores have no buffer."""
        self.n_rows, self.n_keys = len(positions), max(positions) + 1
        self._counts = {Extent.ALL: self.n_rows, Extent.CHOSEN: n_chosen}
        self._score_bytes = 4 * n_heads * self.n_keys  # of a row
        n_runs = _CHUNK_BYTES // max(1, RUN_ROWS * self._score_bytes)
        self._chunk = RUN_ROWS * max(1, min(_CHUNK_RUNS, n_runs))
        self.n_chunks = pieces(self.n_rows, self._chunk)
        numbers: list[int] = []
        starts: dict[int, int] = {}
        for sequence, own in pages.items():
            starts[sequence] = len(numbers)
            numbers += own.tolist()
        rows = list(zip(sequences, positions, strict=True))
        slots = [numbers[starts[s] + at // PAGE] * PAGE + at % PAGE for s, at in rows]
        # A run ends with the chosen rows too, since some tasks stop there.
        self._firsts = [
            row
            for row, (sequence, at) in enumerate(rows)
            if row % RUN_ROWS == 0 or row == n_chosen or rows[row - 1] != (sequence, at - 1)
        ]
        runs = [
            RowRun(row, end - row, positions[row], 2 * self.n_rows + starts[sequences[row]])
            for row, end in zip(self._firsts, [*self._firsts[1:], self.n_rows], strict=True)
        ]
        self.longest_run = max(run.n_rows for run in runs)
        head = [*slots, *positions, *numbers]
        head += [0] * (-len(head) % 4)
        self._runs_at = len(head)
        #: Each row's slot in the cache, each row's position, each sequence's pages, and the runs.
        self.table = np.array([*head, *(number for run in runs for number in run)], np.int32)
        #: The most experts that an experiment has given one row.
        self.n_slots = 0
        self.offsets: list[int] = []
        self.memory: dict[str | Cache, Memory] = {}

    def lay_out(self, buffers: list[Buffer]) -> int:
        """Places the buffers, and as one more a chunk's scores. Returns the bytes of all.

        Buffers with slots lie at the end, so that they can grow without moving the others.
        """
        counts = self.n_rows, self._counts[Extent.CHOSEN], self.n_keys, self.n_slots
        sizes = buffer_sizes(buffers, TOKEN_BLOCK_BYTES, *counts)
        sizes.append(min(self.n_rows, self._chunk) * self._score_bytes)
        growing = {i for i, buffer in enumerate(buffers) if buffer.slots}
        self.offsets, total = [0] * len(sizes), 0
        for i in sorted(range(len(sizes)), key=growing.__contains__):
            self.offsets[i] = total
            total += sizes[i] + -sizes[i] % _ALIGNMENT
        return total

    def handle(self, name: str | Cache) -> int:
        return self.memory[name].handle

    def offset(self, buffer: int) -> int:
        return self.offsets[buffer]

    def pattern_offset(self, buffer: int, n_heads: int, chunk: int) -> int:
        return self.offsets[buffer] + 4 * chunk * self._chunk * n_heads * self.n_keys

    def count(self, extent: Extent, per_group: int = 1) -> int:
        return pieces(self._counts[extent], per_group)

    def rows(self, extent: Extent, slots: int) -> int:
        """The rows of a value: one for each token, or with `slots` for each token and expert."""
        return self._counts[extent] * (max(slots, self.n_slots) if slots else 1)

    def batches(self, extent: Extent, slots: int, n_experts: int, per_group: int) -> int:
        """Enough work groups for any routing: see kernels/matrices.cl."""
        n_pairs = self.rows(extent, slots)
        return n_pairs and n_experts + n_pairs // per_group

    def keys(self, per_group: int = 1) -> int:
        return pieces(self.n_keys, per_group)

    def first_row(self, chunk: int) -> int:
        return chunk * self._chunk

    def chunk_rows(self, extent: Extent, chunk: int) -> int:
        return max(0, min(self._chunk, self._counts[extent] - chunk * self._chunk))

    def runs_at(self, chunk: int) -> int:
        return self._runs_at + 4 * bisect_left(self._firsts, chunk * self._chunk)

    def chunk_runs(self, extent: Extent, chunk: int) -> int:
        first = chunk * self._chunk
        end = first + self.chunk_rows(extent, chunk)
        return bisect_left(self._firsts, end) - bisect_left(self._firsts, first)

    def query_groups(self, sharing: int, per_group: int, times: int) -> int:
        """The work groups for the longest run's queries, with `sharing` heads to a KV head."""
        return pieces(self.longest_run * sharing, per_group) * times

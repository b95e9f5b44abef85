"""A plan compiled for the CPU, and one pass of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember._copies import address, copy_ranges
from ember.backends.cpu.encoding import encode_task
from ember.backends.cpu.kernels import Kernels
from ember.backends.cpu.memory import (
    CACHE_LINE,
    Page,
    PagedCaches,
    Workspace,
    aligned_bytes,
    pieces,
)
from ember.backends.cpu.numa import ANYWHERE, Placement
from ember.backends.cpu.packing import Packed
from ember.backends.cpu.walks import SnapshotLayout, Walks
from ember.backends.lowering import buffer_sizes, lower
from ember.backends.meanwhile import do_a_chore, waiting
from ember.backends.moves import Move
from ember.backends.protocol import Precision
from ember.backends.schedule import Extent, Look, Request, Task
from ember.backends.snapshots import Snapshots
from ember.copies import join_in, joined
from ember.levels import Team
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Cache, Floats, Recurrence, Rows

KEYS_AT_A_TIME = 512  # Scratch memory grows by this many, so that it seldom changes.


class CpuSettings:
    """How a model runs on the CPU. Its backends and their programs all share this one `team`."""

    def __init__(
        self,
        kernels: Kernels,
        threads: int,
        placement: Placement = ANYWHERE,
        precision: Precision = "high",
        packed: bool = False,
    ) -> None:
        self.kernels, self.threads, self.placement = kernels, threads, placement
        self.precision, self.fast, self.packed = precision, precision == "fast", packed
        self.masks = placement.masks(threads)
        self.team: Team = kernels.team(threads, self.masks)


def runs_on_cpu(op: Op) -> bool:
    return not op.on_device and not isinstance(op, Move)


class Program:
    """A lowered plan and its native form, in which a device's waves are empty."""

    def __init__(
        self,
        settings: CpuSettings,
        offsets: Mapping[Cache | Recurrence, int],
        packed: Packed,
        plan: Plan,
        request: Request,
    ) -> None:
        self.settings, self.lowered = settings, lower(plan, request)
        kernels, schedule = settings.kernels, self.lowered.schedule
        buffer_of = self.lowered.buffer_of

        def encoded(task: Task) -> dict[str, float]:
            return encode_task(task, buffer_of, offsets, kernels.addresses, packed, settings.fast)

        steps: list[list[dict[str, float]]] = []
        #: For each wave, its first native one, and then their number. A kernel may take two.
        self.starts = [0]
        for wave in schedule.waves:
            own = [encoded(task) for task in wave if runs_on_cpu(task.op)]
            if leads := [x | kernels.leads[x["run"]] for x in own if x["run"] in kernels.leads]:
                assert len(leads) == 1, "a pass has common memory for one kernel at a time"
                steps.append(leads)
            steps.append(own)
            self.starts.append(len(steps))
        self.native, self.n_ops = kernels.program(steps), len(plan.ops)
        longest_row = max((step["row_bytes"] for wave in steps for step in wave), default=0)
        self.matmul_scratch = kernels.matmul_scratch(int(longest_row))
        self.has_state = bool(plan.caches)
        self.is_recurrent = any(op.carries or op.walks for op in plan.ops)
        #: The experts' weights, which decide how many rows the values with slots have.
        sorts = (op for wave in schedule.waves for op, _ in wave if op.out.dtype == "table")
        self.routings = {x for op in sorts for x in op.inputs}
        self._has_keys = any(buffer.by_key for buffer in self.lowered.buffers)
        self._last_sizes: tuple[object, list[int]] = None, []

    def buffer_sizes(self, n_rows: int, n_chosen: int, n_keys: int, n_slots: int) -> list[int]:
        key = n_rows, n_chosen, n_keys * self._has_keys, n_slots
        if (last := self._last_sizes)[0] != key:  # Decode steps ask for the same.
            block_bytes = self.settings.kernels.token_block_bytes
            self._last_sizes = last = key, buffer_sizes(self.lowered.buffers, block_bytes, *key)
        return last[1]


class _RunArguments(NamedTuple):
    """What `Program.run` of _kernels.pyx takes after the range of waves. Arrays go by address."""

    n_rows: int = 0
    n_logit_rows: int = 0
    n_keys: int = 0
    threads: int = 0
    tokens: int = 0
    positions: int = 0
    pages: int = 0
    buffers: int = 0
    walks: int = 0
    n_walks: int = 0
    scratch: int = 0
    scratch_bytes: int = 0
    common: int = 0
    masks: int = 0
    fixed_rows: bool = False
    hears_signals: bool = False
    n_slots: int = 0
    kept: int = 0


def multiply(settings: CpuSettings, ops: Sequence[Linear], xs: Sequence[Floats]) -> list[Floats]:
    """Run float32 matmuls in one wave of no plan. Their matrices are new, so nothing is kept."""
    kernels, threads = settings.kernels, settings.threads
    arrays = [*map(np.ascontiguousarray, xs)]
    arrays += [np.empty((len(xs[0]), op.out.width), np.float32) for op in ops]
    steps = []
    for i, op in enumerate(ops):
        task, buffer_of = Task(op, Extent.ALL), {op.inputs[0]: i, op.out: len(ops) + i}
        steps.append(encode_task(task, buffer_of, {}, kernels.addresses, {}, settings.fast))
    longest_row = int(max(step["row_bytes"] for step in steps))
    scratch_bytes = pieces(kernels.matmul_scratch(longest_row), CACHE_LINE) * CACHE_LINE
    scratch, table = aligned_bytes(threads * scratch_bytes), np.array([*map(address, arrays)])
    arguments = _RunArguments(
        n_rows=len(xs[0]),
        threads=threads,
        buffers=address(table),
        scratch=address(scratch),
        scratch_bytes=scratch_bytes,
        masks=address(settings.masks),
        fixed_rows=settings.placement.fixed_rows,
        hears_signals=threading.current_thread() is threading.main_thread(),
    )
    kernels.program([steps]).run(0, 1, arguments)
    return arrays[len(ops) :]


class NativePass:
    """One pass on the CPU.

    Its buffers hold the chosen rows first, so that a task for only those rows runs on a prefix.
    """

    def __init__(
        self,
        program: Program,
        rows: Rows,
        workspace: Workspace,
        caches: PagedCaches[Page],
        recurrent: tuple[SnapshotLayout, Snapshots[Page]],
        scratch_for: Callable[[Program, int], int],
    ) -> None:
        self.schedule, self._program, self._workspace = program.lowered.schedule, program, workspace
        self._caches = caches  # Native code has only the addresses of its pages.
        #: For each row of a buffer, the caller's row.
        self.order = order = (~rows.chosen).argsort(kind="stable")
        self.written, sequences = rows.written(), rows.sequences[order]
        # A backward kernel tells sequences apart by this address, even where there is no cache.
        pages = sequences.astype(np.uintp)
        if program.has_state:
            tables = {s: address(caches.reserve(s, *ends)) for s, ends in self.written.items()}
            pages = np.fromiter(map(tables.__getitem__, sequences.tolist()), np.uintp, len(order))
        self._arrays: list[NDArray[Any]] = [rows.tokens[order], rows.positions[order], pages]
        self._kept = rows.kept and address(rows.kept.memory) + 4 * rows.kept.starts[order]
        self._walks: Walks | None = None
        if program.is_recurrent:
            self._walks = Walks(*recurrent, self.written, rows.continued, order)
        self.n_chosen = int(np.count_nonzero(rows.chosen))
        self._n_keys = max([end for _, end in self.written.values()])
        n_keys = pieces(self._n_keys, KEYS_AT_A_TIME) * KEYS_AT_A_TIME
        self._scratch_bytes = scratch_for(program, n_keys)
        self._reserve(n_slots=0)

    def _reserve(self, n_slots: int) -> None:
        """Size the buffers. A second call moves only those with slots, empty at any stop."""
        program, workspace, scratch_bytes = self._program, self._workspace, self._scratch_bytes
        settings, self.n_slots = program.settings, n_slots
        sizes = program.buffer_sizes(len(self.order), self.n_chosen, self._n_keys, n_slots)
        n_keys = pieces(self._n_keys, KEYS_AT_A_TIME) * KEYS_AT_A_TIME if program.has_state else 0
        common_bytes = settings.kernels.common_bytes(settings.threads, n_keys)
        workspace.reserve([*sizes, settings.threads * scratch_bytes, common_bytes])
        scratch, common = workspace.table[len(sizes) :][:2].tolist()
        tokens, positions, pages = self._arrays
        self._arguments = _RunArguments(
            n_rows=len(self.order),
            n_logit_rows=self.n_chosen,
            n_keys=self._n_keys,
            threads=settings.threads,
            tokens=address(tokens),
            positions=address(positions),
            pages=address(pages),
            buffers=address(workspace.table),
            walks=address(self._walks.table) if self._walks else 0,
            n_walks=len(self.written),
            scratch=scratch,
            scratch_bytes=scratch_bytes,
            common=common,
            masks=address(settings.masks),
            fixed_rows=settings.placement.fixed_rows,
            hears_signals=threading.current_thread() is threading.main_thread(),
            n_slots=n_slots,
            kept=address(self._kept),
        )

    def run(self, first: int, last: int) -> None:
        program, chore = self._program, do_a_chore if waiting.chores else None
        program.native.run(program.starts[first], program.starts[last], self._arguments, chore)

    def count_tiles(self, first: int, last: int, threads: int) -> list[int]:
        """For each of these waves, the pieces of work that so many threads would share."""
        native, arguments = self._program.native, self._arguments._replace(threads=threads)
        return [
            native.count_tiles(end - 1, arguments) for end in self._program.starts[1:][first:last]
        ]

    def commit(self) -> None:
        if self._walks:
            self._walks.commit()

    def _count(self, extent: Extent) -> int:
        return len(self.order) if extent is Extent.ALL else self.n_chosen

    def stored(self, look: Look) -> Floats:
        """A view of the buffer."""
        key, views = (look, self._count(look.extent)), self._workspace.views
        if key not in views:
            buffer = self._workspace.buffers[self._program.lowered.buffer_of[look.out]]
            views[key] = np.ndarray((key[1], *look.shown.shape(self._n_keys)), np.float32, buffer)
        view: Floats = views[key]
        return view

    def read(self, looks: tuple[Look, ...]) -> dict[Site, Floats]:
        # From one decode step to the next the same views serve.
        key, views = (looks[0], len(self.order), self.n_chosen), self._workspace.views
        if key not in views:
            views[key] = {
                look.site: self.stored(look) for look in looks if self._count(look.extent)
            }
        found: dict[Site, Floats] = views[key]
        if self.n_chosen in (0, len(self.order)):
            return found
        # The chosen rows keep their order.
        mixed = {site: np.empty_like(x) for site, x in found.items() if len(x) > self.n_chosen}
        if pairs := [(values, found[site]) for site, values in mixed.items()]:
            copy_ranges(pairs, self._stretches, self._program.settings.team)
        return found | mixed

    @cached_property
    def _stretches(self) -> NDArray[np.int64]:
        """Rows that are consecutive on both sides: the caller's first, a buffer's, and a count."""
        firsts = np.flatnonzero(np.diff(self.order, prepend=-2) != 1)
        counts = np.diff(firsts, append=len(self.order))
        return np.column_stack([self.order[firsts], firsts, counts]).astype(np.int64)

    def write(self, look: Look, *parts: Floats) -> None:
        stored, team = self.stored(look), self._program.settings.team
        if len(stored) == len(parts) == 1:
            stored[...] = parts[0].reshape(stored.shape)
        elif self.n_chosen in (0, len(stored)):
            join_in(stored, parts, team)
        else:
            values = (
                np.ascontiguousarray(parts[0], np.float32)
                if len(parts) == 1
                else joined(parts, team)
            )
            copy_ranges([(stored, values)], self._stretches.take([1, 0, 2], axis=1), team)
        if look.out in self._program.routings:  # An edit may have given a row more experts.
            most = int(np.count_nonzero(stored, axis=1).max(initial=0))
            self._reserve(max(most, self.n_slots))

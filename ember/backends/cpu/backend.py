"""The native backend: lowers a plan once for each set of sites, and runs its segments."""

from __future__ import annotations

import threading
import time
from collections import ChainMap
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.formats.json_files import Json
from ember.plan import ops
from ember.backends.lowering import Request, Rows, Step, Tap, lower
from ember.plan.transforms.placement import Move, caches_on
from ember.backends.protocol import CacheValues, Floats, Listener, PassRows, Precision
from ember.backends.capacity import require_memory
from ember.backends.cpu.kernels import Kernels
from ember.backends.cpu.memory import CACHE_LINE, Page, PagedCaches, PageLayout, Workspace
from ember.backends.cpu.numa import Placement
from ember.backends.cpu.packing import Packed, packed_copies
from ember.backends.cpu.pass_values import PassValues
from ember.backends.cpu.encoding import address, encode_step


def runs_on_cpu(op: ops.Op) -> bool:
    return not op.on_device and not isinstance(op, Move)


class Compiled:
    """A lowered plan and its native program, in which a device's stages are empty."""

    def __init__(
        self,
        plan: ops.Plan,
        kernels: Kernels,
        pages: PageLayout,
        packed: Packed,
        fast: bool,
        request: Request,
    ) -> None:
        self.lowered = lowered = lower(plan, request)
        places = lowered.buffer_of, pages.offsets, kernels.addresses, packed
        self.program = kernels.program(
            [
                [encode_step(step, *places, fast) for step in stage if runs_on_cpu(step.op)]
                for segment in lowered.segments
                for stage in segment.stages
            ]
        )
        self.progress_bytes = CACHE_LINE * max((len(s.stages) for s in lowered.segments), default=0)
        # For each buffer: bytes for each row, or row and key; whether by key; whether every row.
        self._sizes = [
            (
                width // 32 * kernels.token_block_bytes if layout == "blocks" else 4 * width,
                layout == "pattern",
                rows is Rows.ALL,
            )
            for layout, width, rows in lowered.buffers
        ]

    def buffer_sizes(self, n_rows: int, n_logit_rows: int, n_keys: int) -> list[int]:
        return [
            size * (n_keys if by_key else 1) * (n_rows if every_row else n_logit_rows)
            for size, by_key, every_row in self._sizes
        ]


class NativeBackend:
    """Immutable once built, so any number of sessions may share it."""

    name = "native"

    def __init__(
        self,
        plan: ops.Plan,
        kernels: Kernels,
        threads: int,
        placement: Placement | None = None,
        precision: Precision = "high",
        packed: bool = False,
    ) -> None:
        placement = placement or Placement()
        self._masks = placement.masks(threads)
        self.placing = address(self._masks), placement.fixed_rows
        self.plan = plan
        self.kernels = kernels
        self.threads = threads
        self.precision, fast = precision, precision == "fast"
        dtype = np.dtype(np.float16 if fast else np.float32)
        caches = caches_on(plan, device=False)
        sizes = [kernels.page_values(c.n_kv_heads, c.head_dim) * dtype.itemsize for c in caches]
        *starts, page_bytes = accumulate(sizes, initial=0)
        offsets = dict(zip(caches, starts, strict=True))
        self.pages = PageLayout(kernels.page_positions, max(page_bytes, 1), offsets, dtype)
        on_cpu = replace(plan, ops=tuple(filter(runs_on_cpu, plan.ops)))
        copies = packed_copies(on_cpu) if packed else {}
        compile_for = partial(Compiled, plan, kernels, self.pages, copies, fast)
        self.compiled = lru_cache(maxsize=128)(compile_for)
        rows = [op.weight.data.shape[1] for op in plan.ops if isinstance(op, ops.Linear)]
        self._matmul_scratch = kernels.matmul_scratch(max(rows, default=0))
        self._head_dim = max((cache.head_dim for cache in plan.caches), default=0)

    def session(self) -> NativeSession:
        assert not self.plan.ops[-1].on_device, "this plan needs a device's backend"
        return NativeSession(self)

    def describe_placement(self) -> dict[str, str]:
        return {"on the CPU": "everything"}

    def describe_device(self) -> Json | None:
        """For manifests: the device that has some of the layers, if any has."""
        return None

    def scratch_bytes(self, n_keys: int) -> int:
        """For one thread. Rounded up, so that it seldom changes as a sequence grows."""
        attention = self.kernels.attention_scratch(self._head_dim, -(-n_keys // 512) * 512)
        return -(-max(self._matmul_scratch, attention) // CACHE_LINE) * CACHE_LINE


class NativePass:
    """One forward pass with its memory reserved. Its stages are numbered through all segments."""

    def __init__(
        self,
        backend: NativeBackend,
        compiled: Compiled,
        rows: PassRows,
        workspace: Workspace,
        caches: PagedCaches[Page],
    ) -> None:
        # Kernels take the rows that want logits first.
        self.order = order = np.argsort(~rows.wants_logits, kind="stable")
        pairs = list(zip(rows.sequences.tolist(), rows.positions.tolist(), strict=True))
        firsts, lasts = dict(reversed(pairs)), dict(pairs)
        #: The positions that each sequence writes.
        self.extents = {sequence: (firsts[sequence], last + 1) for sequence, last in lasts.items()}
        tables = {s: address(caches.reserve(s, *extent)) for s, extent in self.extents.items()}
        pages = np.array([tables[s] for s in rows.sequences[order].tolist()], np.uintp)
        self._arrays: list[NDArray[Any]] = [rows.tokens[order], rows.positions[order], pages]
        n_logit_rows = int(np.count_nonzero(rows.wants_logits))
        self.n_keys = max(lasts.values()) + 1
        counts = len(order), n_logit_rows, self.n_keys

        threads, scratch_bytes = backend.threads, backend.scratch_bytes(self.n_keys)
        sizes = compiled.buffer_sizes(*counts)
        workspace.reserve([*sizes, threads * scratch_bytes, compiled.progress_bytes])
        scratch, progress = workspace.table[len(sizes) :][:2].tolist()
        self._program = compiled.program
        self._arguments = (
            *(*counts, threads, *map(address, self._arrays), address(workspace.table)),
            *(scratch, scratch_bytes, progress, *backend.placing),
            threading.current_thread() is threading.main_thread(),
        )
        self.values = PassValues(compiled.lowered, workspace, order, n_logit_rows, self.n_keys)

    def run(self, first: int, last: int) -> None:
        """Stages first to last - 1."""
        self._program.run(first, last, *self._arguments)

    def tap(self, taps: list[Tap], listener: Listener) -> None:
        self.values.tap(taps, listener)

    def hook(self, op: ops.Hook, listener: Listener) -> None:
        self.values.hook(op, listener)

    def trace(self, step: Step, start_ns: int, end_ns: int, listener: Listener) -> None:
        self.values.trace(step, start_ns, end_ns, listener)


class NativeSession:
    def __init__(self, backend: NativeBackend) -> None:
        self._backend = backend
        self.position_bytes = backend.pages.dtype.itemsize * sum(
            2 * cache.n_kv_heads * cache.head_dim for cache in backend.pages.caches
        )
        self.workspace = Workspace()
        self.caches = PagedCaches(backend.pages)
        self._memories: list[PagedCaches[Any]] = [self.caches]

    def require_room(self, n_positions: int, what: str) -> None:
        require_memory(n_positions * self.position_bytes, what)

    def truncate(self, sequence: int, length: int) -> None:
        for memory in self._memories:
            memory.truncate(sequence, length)

    def fork(self, source: int, target: int) -> None:
        for memory in self._memories:
            memory.fork(source, target)

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        found = ChainMap(*(memory.read(sequence, length) for memory in self._memories))
        return [found[cache] for cache in self._backend.plan.caches]

    def write(self, sequence: int, caches: list[CacheValues]) -> None:
        for memory in self._memories:
            memory.write(sequence, dict(zip(self._backend.plan.caches, caches, strict=True)))

    def _begin(self, compiled: Compiled, rows: PassRows) -> NativePass:
        return NativePass(self._backend, compiled, rows, self.workspace, self.caches)

    def forward(self, rows: PassRows, request: Request, listener: Listener) -> Floats:
        plan = self._backend.plan
        plan.require_unchanged_file()
        compiled = self._backend.compiled(request)
        current = self._begin(compiled, rows)
        values = current.values

        for op, needed in compiled.lowered.given:
            count = values.count(needed)
            given = rows.given[op.site][current.order[:count]]
            values.stored(op.out, count)[...] = given.reshape(count, -1)

        first = 0
        for stages, taps, hook in compiled.lowered.segments:
            if request.traced:
                for index, stage in enumerate(stages, first):
                    start_ns = time.perf_counter_ns()
                    current.run(index, index + 1)
                    current.trace(stage[0], start_ns, time.perf_counter_ns(), listener)
            elif stages:
                current.run(first, first + len(stages))
            first += len(stages)
            plan.require_unchanged_file()  # Or these values may be of two files.
            if taps:
                current.tap(taps, listener)
            if hook:
                current.hook(hook, listener)
                plan.require_unchanged_file()  # It may have waited at a breakpoint.
        n_logit_rows = values.count(Rows.WITH_LOGITS)
        if request.picked:
            return np.empty((n_logit_rows, 0), np.float32)
        if not n_logit_rows:
            return np.empty((0, compiled.lowered.logits.width), np.float32)
        return values.stored(compiled.lowered.logits, n_logit_rows).copy()

"""The native backend: lowers a plan once for each set of sites, and runs its segments."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from ember.plan import ops
from ember.plan.lowering import Request, Rows, lower
from ember.runtime.backend import CacheValues, Floats, Listener, PassRows, Precision
from ember.runtime.cpu import Kernels
from ember.runtime.memory import CACHE_LINE, PageLayout, SequenceCache, Workspace
from ember.runtime.numa import Placement
from ember.runtime.packing import Packed, packed_copies
from ember.runtime.pass_values import PassValues
from ember.runtime.steps import address, encode_step


class Compiled:
    """A lowered plan and its native program."""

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
                [encode_step(step, *places, fast) for step in stage]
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
        sizes = [
            kernels.page_values(c.n_kv_heads, c.head_dim) * dtype.itemsize for c in plan.caches
        ]
        *starts, page_bytes = accumulate(sizes, initial=0)
        offsets = dict(zip(plan.caches, starts, strict=True))
        self.pages = PageLayout(kernels.page_positions, max(page_bytes, 1), offsets, dtype)
        copies = packed_copies(plan) if packed else {}
        compile_for = partial(Compiled, plan, kernels, self.pages, copies, fast)
        self.compiled = lru_cache(maxsize=128)(compile_for)
        rows = [op.weight.data.shape[1] for op in plan.ops if isinstance(op, ops.Linear)]
        self._matmul_scratch = kernels.matmul_scratch(max(rows, default=0))
        self._head_dim = max((cache.head_dim for cache in plan.caches), default=0)

    def session(self) -> NativeSession:
        return NativeSession(self)

    def scratch_bytes(self, n_keys: int) -> int:
        """For one thread. Rounded up, so that it seldom changes as a sequence grows."""
        attention = self.kernels.attention_scratch(self._head_dim, -(-n_keys // 512) * 512)
        return -(-max(self._matmul_scratch, attention) // CACHE_LINE) * CACHE_LINE


class NativeSession:
    def __init__(self, backend: NativeBackend) -> None:
        self._backend = backend
        self.position_bytes = backend.pages.dtype.itemsize * backend.plan.cached_values
        self._workspace = Workspace()
        self._caches: dict[int, SequenceCache] = defaultdict(partial(SequenceCache, backend.pages))

    def truncate(self, sequence: int, length: int) -> None:
        if length:
            self._caches[sequence].truncate(length)
        else:
            self._caches.pop(sequence, None)

    def fork(self, source: int, target: int) -> None:
        self._caches[target] = self._caches[source].fork()

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        return [self._caches[sequence].read(cache, length) for cache in self._backend.plan.caches]

    def write(self, sequence: int, caches: list[CacheValues]) -> None:
        self.truncate(sequence, 0)
        for cache, values in zip(self._backend.plan.caches, caches, strict=True):
            self._caches[sequence].write(cache, values)

    def forward(self, rows: PassRows, request: Request, listener: Listener) -> Floats:
        backend, workspace = self._backend, self._workspace
        backend.plan.require_unchanged_file()
        compiled = backend.compiled(request)

        # Native code takes the rows that want logits first.
        order = np.argsort(~rows.wants_logits, kind="stable")
        tokens, positions = rows.tokens[order], rows.positions[order]
        pairs = list(zip(rows.sequences.tolist(), rows.positions.tolist(), strict=True))
        firsts, lasts = dict(reversed(pairs)), dict(pairs)
        tables = {s: self._caches[s].reserve(firsts[s], last + 1) for s, last in lasts.items()}
        pages = np.array([tables[s] for s in rows.sequences[order].tolist()], np.uintp)
        n_rows, n_logit_rows = len(order), int(np.count_nonzero(rows.wants_logits))
        n_keys = max(lasts.values()) + 1

        threads, scratch_bytes = backend.threads, backend.scratch_bytes(n_keys)
        sizes = compiled.buffer_sizes(n_rows, n_logit_rows, n_keys)
        workspace.reserve([*sizes, threads * scratch_bytes, compiled.progress_bytes])
        scratch, progress = workspace.table[len(sizes) :][:2].tolist()
        arguments = (
            *(n_rows, n_logit_rows, n_keys, threads),
            *(address(tokens), address(positions), address(pages), address(workspace.table)),
            *(scratch, scratch_bytes, progress, *backend.placing),
            threading.current_thread() is threading.main_thread(),
        )

        values = PassValues(compiled.lowered, workspace, order, n_logit_rows, n_keys)

        for op, needed in compiled.lowered.given:
            count = n_rows if needed is Rows.ALL else n_logit_rows
            values.stored(op.out, count)[...] = rows.given[op.site][order[:count]].reshape(
                count, -1
            )

        first = 0
        for stages, taps, hook in compiled.lowered.segments:
            if request.traced:
                for index, stage in enumerate(stages, first):
                    start_ns = time.perf_counter_ns()
                    compiled.program.run(index, index + 1, *arguments)
                    values.trace(stage[0], start_ns, time.perf_counter_ns(), listener)
            elif stages:
                compiled.program.run(first, first + len(stages), *arguments)
            first += len(stages)
            backend.plan.require_unchanged_file()  # Or these values may be of two files.
            if taps:
                values.tap(taps, listener)
            if hook:
                values.hook(hook, listener)
                backend.plan.require_unchanged_file()  # It may have waited at a breakpoint.
        if request.picked:
            return np.empty((n_logit_rows, 0), np.float32)
        if not n_logit_rows:
            return np.empty((0, compiled.lowered.logits.width), np.float32)
        return values.stored(compiled.lowered.logits, n_logit_rows).copy()

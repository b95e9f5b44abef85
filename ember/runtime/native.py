"""The native backend: lowers a plan once for each set of sites, and runs its segments."""

from __future__ import annotations

import time
from collections import defaultdict
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ember.plan import ops
from ember.plan.lowering import Lowered, Request, Rows, Step, Tap, lower
from ember.plan.sites import LOGIT_STAGES
from ember.runtime.backend import Floats, Listener, PassRows
from ember.runtime.cpu import Kernels, usable_threads
from ember.runtime.memory import CACHE_LINE, SequenceCache, Workspace
from ember.runtime.steps import address, encode_step

# A pass with more rows than this returns to Python after every stage, so that Ctrl-C is heard.
# Only an experiment on a long prompt makes one.
_LONG_PASS = 512


class Compiled:
    """A lowered plan and its native program."""

    def __init__(
        self, plan: ops.Plan, kernels: Kernels, offsets: dict[ops.Cache, int], request: Request
    ) -> None:
        self.lowered = lowered = lower(plan, request)
        self.program = kernels.program(
            [
                [encode_step(step, lowered.buffer_of, offsets, kernels.addresses) for step in stage]
                for segment in lowered.segments
                for stage in segment.stages
            ]
        )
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

    def __init__(self, plan: ops.Plan, kernels: Kernels, threads: int) -> None:
        self.plan = plan
        self.kernels = kernels
        self.threads = threads
        sizes = [kernels.page_floats(cache.n_kv_heads, cache.head_dim) for cache in plan.caches]
        *starts, self.page_floats = accumulate(sizes, initial=0)
        offsets = dict(zip(plan.caches, starts, strict=True))
        self.compiled = lru_cache(maxsize=128)(partial(Compiled, plan, kernels, offsets))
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
        self._workspace = Workspace()
        self._caches: dict[int, SequenceCache] = defaultdict(
            partial(SequenceCache, backend.kernels.page_positions, backend.page_floats)
        )

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def forward(self, rows: PassRows, request: Request, listener: Listener) -> Floats:
        backend, workspace = self._backend, self._workspace
        compiled = backend.compiled(request)

        # Native code takes the rows that want logits first.
        order = np.argsort(~rows.wants_logits, kind="stable")
        tokens, positions = rows.tokens[order], rows.positions[order]
        lengths = dict(zip(rows.sequences.tolist(), (rows.positions + 1).tolist(), strict=True))
        tables = {sequence: self._caches[sequence].reserve(n) for sequence, n in lengths.items()}
        pages = np.array([tables[s] for s in rows.sequences[order].tolist()], np.uintp)
        n_rows, n_logit_rows = len(order), int(np.count_nonzero(rows.wants_logits))
        n_keys = max(lengths.values())

        threads, scratch_bytes = usable_threads(backend.threads), backend.scratch_bytes(n_keys)
        sizes = compiled.buffer_sizes(n_rows, n_logit_rows, n_keys)
        workspace.reserve([*sizes, threads * scratch_bytes])
        arguments = (
            *(n_rows, n_logit_rows, n_keys, threads),
            *(address(tokens), address(positions), address(pages), address(workspace.table)),
            *(int(workspace.table[len(sizes)]), scratch_bytes),
        )

        values = _Values(compiled.lowered, workspace, order, n_logit_rows, n_keys)

        first = 0
        for stages, taps, hook in compiled.lowered.segments:
            if request.traced or n_rows > _LONG_PASS:
                for index, stage in enumerate(stages, first):
                    start_ns = time.perf_counter_ns()
                    compiled.program.run(index, index + 1, *arguments)
                    if request.traced:
                        values.trace(stage[0], start_ns, time.perf_counter_ns(), listener)
            elif stages:
                compiled.program.run(first, first + len(stages), *arguments)
            first += len(stages)
            if taps:
                values.tap(taps, listener)
            if hook:
                values.hook(hook, listener)
        if not n_logit_rows:
            return np.empty((0, backend.plan.logits.width), np.float32)
        return values.stored(backend.plan.logits, n_logit_rows).copy()


class _Values:
    """Shows the buffers of one pass to a listener, with the rows back in the caller's order."""

    def __init__(
        self,
        lowered: Lowered,
        workspace: Workspace,
        order: NDArray[np.intp],
        n_logit_rows: int,
        n_keys: int,
    ) -> None:
        self._buffer_of, self._buffers = lowered.buffer_of, workspace.buffers
        self._views = workspace.views
        self._order, self._n_logit_rows, self._n_keys = order, n_logit_rows, n_keys

    def stored(self, value: ops.Value, n_rows: int, shape: tuple[int, ...] | None = None) -> Floats:
        shape = shape or (value.width,)
        if value.layout == "pattern":
            shape = (value.width, self._n_keys)
        return np.ndarray((n_rows, *shape), np.float32, self._buffers[self._buffer_of[value]])

    def _in_order(self, stored: Floats) -> Floats:
        if len(stored) == self._n_logit_rows:  # Those rows come first, and keep their order.
            return stored
        values = np.empty_like(stored)
        values[self._order] = stored
        return values

    def _at(self, op: ops.Hook) -> Floats:
        n_rows = self._n_logit_rows if op.site in LOGIT_STAGES else len(self._order)
        return self.stored(op.inputs[0], n_rows, op.shape)

    def tap(self, taps: list[Tap], listener: Listener) -> None:
        # From one decode step to the next the same arrays serve, which halves the cost of a tap.
        key = taps[0], len(self._order), self._n_logit_rows
        if key not in self._views:
            self._views[key] = {tap.site: view for tap in taps if len(view := self._at(tap))}
        values = self._views[key]
        if len(self._order) != self._n_logit_rows:
            values = {site: self._in_order(view) for site, view in values.items()}
        listener.on_taps(values)

    def hook(self, op: ops.Hook, listener: Listener) -> None:
        """A hook gets a copy, which it may keep, and never a view of memory that is reused."""
        if len(stored := self._at(op)):
            values = self._in_order(stored)
            reordered = values is not stored
            values = values if reordered else values.copy()
            if listener.on_site(op.site, values):
                stored[...] = values[self._order] if reordered else values

    def trace(self, step: Step, start_ns: int, end_ns: int, listener: Listener) -> None:
        op, output = step.op, None
        if n_rows := len(self._order) if step.rows is Rows.ALL else self._n_logit_rows:
            if isinstance(op, ops.Compute) and op.out.layout != "blocks":
                output = self._in_order(self.stored(op.out, n_rows))
            listener.on_op(op, n_rows, start_ns, end_ns, output)

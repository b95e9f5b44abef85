"""The native backend: lowers a plan once for each set of sites, and runs its segments."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ember.plan import ops
from ember.plan.lowering import Buffer, Request, Rows, lower
from ember.runtime.backend import Floats, OnSite, PassRows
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

    def forward(self, rows: PassRows, request: Request, on_site: OnSite) -> Floats:
        backend, workspace = self._backend, self._workspace
        compiled = backend.compiled(request)
        lowered = compiled.lowered

        # Native code takes the rows that want logits first.
        order = np.argsort(~rows.wants_logits, kind="stable")
        tokens, positions = rows.tokens[order], rows.positions[order]
        lengths = dict(zip(rows.sequences.tolist(), (rows.positions + 1).tolist(), strict=True))
        tables = {sequence: self._caches[sequence].reserve(n) for sequence, n in lengths.items()}
        pages = np.array([tables[s] for s in rows.sequences[order].tolist()], np.uintp)
        n_rows, n_logit_rows = len(order), int(np.count_nonzero(rows.wants_logits))
        n_keys = max(lengths.values())

        threads, scratch_bytes = usable_threads(backend.threads), backend.scratch_bytes(n_keys)
        sizes = [
            self._row_bytes(buffer, n_keys) * (n_rows if buffer.rows is Rows.ALL else n_logit_rows)
            for buffer in lowered.buffers
        ]
        workspace.reserve([*sizes, threads * scratch_bytes])
        arguments = (
            *(n_rows, n_logit_rows, n_keys, threads),
            *(address(tokens), address(positions), address(pages), address(workspace.table)),
            *(int(workspace.table[len(sizes)]), scratch_bytes),
        )

        def view(value: ops.Value, count: int) -> Floats:
            width = value.width * (n_keys if value.layout == "pattern" else 1)
            buffer = workspace.buffers[lowered.buffer_of[value]]
            return np.ndarray((count, width), np.float32, buffer)

        first = 0
        for stages, hook in lowered.segments:
            end, stride = first + len(stages), 1 if n_rows > _LONG_PASS else len(stages) or 1
            for start in range(first, end, stride):
                compiled.program.run(start, start + stride, *arguments)
            first = end
            if hook and hook.site.layer is not None:
                _fire(hook, view(hook.inputs[0], n_rows), order, on_site)
            elif hook and n_logit_rows:
                _fire(hook, view(hook.inputs[0], n_logit_rows), np.arange(n_logit_rows), on_site)
        if not n_logit_rows:
            return np.empty((0, backend.plan.logits.width), np.float32)
        return view(backend.plan.logits, n_logit_rows).copy()

    def _row_bytes(self, buffer: Buffer, n_keys: int) -> int:
        if buffer.layout == "blocks":
            return buffer.width // 32 * self._backend.kernels.token_block_bytes
        return 4 * buffer.width * (n_keys if buffer.layout == "pattern" else 1)


def _fire(hook: ops.Hook, buffer: Floats, order: NDArray[np.intp], on_site: OnSite) -> None:
    """Hooks get a copy, which they may keep, and never a view of memory that is reused."""
    values = np.empty_like(buffer)
    values[order] = buffer
    if on_site(hook.site, values.reshape(len(values), *hook.shape)):
        buffer[...] = values[order]

"""The native backend and its sessions."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from ember.backends.capacity import require_memory
from ember.backends.cpu.memory import CACHE_LINE, Page, PagedCaches, PageLayout, Workspace, pieces
from ember.backends.cpu.packing import packed_copies
from ember.backends.cpu.program import CpuSettings, NativePass, Program, multiply, runs_on_cpu
from ember.backends.cpu.walks import SnapshotLayout
from ember.backends.protocol import CacheValues
from ember.backends.schedule import Request
from ember.backends.snapshots import Snapshots
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.ops.linear import Linear, linear_weights
from ember.plan.plan import KEPT_PLANS, Plan
from ember.plan.recent import Recent
from ember.plan.transforms.placement import caches_on
from ember.plan.values import Cache, Floats, Recurrence, Rows


class NativeBackend:
    """Runs plans on the CPU. It never changes, so any number of sessions may share it."""

    name = "native"

    def __init__(self, plan: Plan, settings: CpuSettings) -> None:
        self.settings, self.precision = settings, settings.precision
        self.team: Team | None = settings.team
        kernels, dtype = settings.kernels, np.dtype(np.float16 if settings.fast else np.float32)
        caches = caches_on(plan, device=False)
        sizes = [kernels.page_values(c.n_kv_heads, c.head_dim) * dtype.itemsize for c in caches]
        *starts, page_bytes = accumulate(sizes, initial=0)
        offsets = dict(zip(caches, starts, strict=True))
        positions, page_bytes = kernels.page_positions, max(page_bytes, 1)
        self.pages = PageLayout(positions, page_bytes, offsets, dtype, settings.team)
        matrices = linear_weights(filter(runs_on_cpu, plan.ops))
        self._copies = packed_copies(matrices) if settings.packed else {}
        self.states = SnapshotLayout(plan.recurrences, kernels.strip_columns)
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        """Set all that depends on the plan's ops. The layout of the states stays as it is."""
        places = dict[Cache | Recurrence, int](self.pages.offsets.items())
        places.update(self.states.offsets.items())
        self.plan, self._compile = plan, partial(Program, self.settings, places, self._copies)
        self._programs = Recent[Program](KEPT_PLANS * len(plan.ops), lambda each: each.n_ops)
        self._widest_norm = max((op.out.width for op in plan.ops if op.freezes), default=0)
        self._head_dim = max((cache.head_dim for cache in plan.caches), default=0)
        self._state_rows = max((state.n_rows for state in plan.recurrences), default=0)

    def program(self, plan: Plan, request: Request) -> Program:
        return self._programs.get(self._compile, plan, request, key=(plan, request))

    def multiply(self, ops: Sequence[Linear], xs: Sequence[Floats]) -> list[Floats]:
        return multiply(self.settings, ops, xs)

    def session(self) -> NativeSession:
        assert not self.plan.ops[-1].on_device, "this plan needs a device's backend"
        return NativeSession(self)

    def on_host(self) -> NativeBackend:
        return self

    def on_threads(self, threads: int) -> NativeBackend:
        """The same model on so many threads. The two share all weights."""
        kernels, placement = self.settings.kernels, self.settings.placement
        twin = NativeBackend(self.plan, CpuSettings(kernels, threads, placement, self.precision))
        twin._copies = self._copies
        twin._adopt(self.plan)
        return twin

    def extended(self, plan: Plan) -> Self:
        twin = copy.copy(self)
        twin._adopt(plan)
        return twin

    def describe(self) -> Json:
        return {"cpu_level": self.settings.kernels.level, "threads": self.settings.threads}

    def describe_placement(self) -> dict[str, str]:
        return {"on the CPU": "everything"}

    def scratch_bytes(self, program: Program, n_keys: int) -> int:
        """The scratch memory that one thread needs for a pass with so many keys."""
        attention = self.settings.kernels.attention_scratch(self._head_dim, n_keys)
        backward = self.settings.kernels.backward_scratch(self._widest_norm, n_keys)
        recurrent = self.settings.kernels.recurrent_scratch(self._state_rows, n_keys)
        most = max(program.matmul_scratch, attention, backward, recurrent)
        return pieces(most, CACHE_LINE) * CACHE_LINE


class NativeSession:
    def __init__(self, backend: NativeBackend) -> None:
        self.backend, self.team = backend, backend.team
        self.workspace = Workspace()
        self.caches = PagedCaches(backend.pages)
        self.snapshots = Snapshots[Page](backend.states.n_bytes)
        self.recurrent = backend.states, self.snapshots
        #: Every kind of memory that holds some of the caches.
        self.memories: list[PagedCaches[Any]] = [self.caches]

    def state_bytes(self, n_positions: int) -> int:
        pages = self.backend.pages
        return pieces(n_positions, pages.positions) * pages.n_bytes

    def row_bytes(self, plan: Plan, request: Request, n_keys: int, chosen: float) -> int:
        sizes = partial(self.backend.program(plan, request).buffer_sizes, n_keys=n_keys, n_slots=0)
        return sum(sizes(1, 0)) + int(chosen * sum(sizes(0, 1)))

    def require_room(self, n_positions: int, what: str) -> None:
        require_memory(self.state_bytes(n_positions) + self.snapshots.most_bytes(n_positions), what)

    def prepare(self, plan: Plan, request: Request) -> None:
        self.backend.program(plan, request)

    def begin(self, plan: Plan, request: Request, rows: Rows) -> NativePass:
        program, scratch = self.backend.program(plan, request), self.backend.scratch_bytes
        return NativePass(program, rows, self.workspace, self.caches, self.recurrent, scratch)

    def truncate(self, sequence: int, length: int) -> None:
        self.snapshots.truncate(sequence, length)
        for memory in self.memories:
            memory.truncate(sequence, length)

    def fork(self, source: int, target: int) -> None:
        self.snapshots.fork(source, target)
        for memory in self.memories:
            memory.fork(source, target)

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        found = ChainMap(*(memory.read(sequence, length) for memory in self.memories))
        states = [found[cache] for cache in self.backend.plan.caches]
        if self.backend.plan.recurrences:
            states += self.backend.states.read(self.snapshots.at(sequence, length))
        return states

    def write(self, sequence: int, length: int, states: list[CacheValues]) -> None:
        caches = dict(zip(self.backend.plan.caches, states, strict=False))
        for memory in self.memories:
            memory.write(sequence, length, caches)
        if carried := states[len(caches) :]:
            self.snapshots.add(sequence, 0, length, self.backend.states.block_of(carried))

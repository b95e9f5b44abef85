"""The reference backend: each op's own NumPy float64 rule, on dequantized weights.

It drops, fuses and shares nothing, so it is the oracle for lowering and the kernels. It has the
same plan, so it cannot check a model definition. It is slow: weights are dequantized at each use.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ember.backends.capacity import require_memory
from ember.backends.protocol import CacheValues, Precision
from ember.backends.schedule import (
    OUTPUT,
    Extent,
    Look,
    Request,
    Schedule,
    Segment,
    Task,
    extent_read,
    given_looks,
    look_at,
    results_of,
    without_sites,
)
from ember.backends.snapshots import Snapshots
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.ops.attention import Contents
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.plan.ops.site import Given
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Cache, Doubles, Floats, Recurrence, Rows, Value

_Carried = dict[Recurrence, Doubles]


def _schedule(plan: Plan, request: Request) -> Schedule:
    """Each op is a wave, and each Look ends a segment."""
    ops, output = without_sites(plan, request)
    # The output head, which is large, runs for the chosen rows alone, and so does what follows it.
    narrow = {op.out for op in plan.at.values() if op.chosen_only}
    for op in plan.ops:
        if op.reads == "own" and not narrow.isdisjoint(op.inputs):
            narrow.add(op.out)
    segments, waves = [], list[list[Task]]()
    for op in ops:
        if isinstance(op, Look):
            segments.append(Segment(waves, (), op) if op.stops else Segment(waves, (op,), None))
            waves = []
        elif not isinstance(op, Given):
            if op.reads == "own" and not narrow.isdisjoint(op.inputs):  # A copy before a stop.
                narrow.add(op.out)
            waves.append([Task(op, Extent.CHOSEN if op.out in narrow else Extent.ALL)])
    segments.append(Segment(waves, (), None))
    given = given_looks([Task(op, Extent.ALL) for op in ops])
    return Schedule(given, segments, look_at(output, OUTPUT, Extent.CHOSEN), results_of(segments))


class ReferenceBackend:
    name = "reference"
    precision: Precision = "high"
    team: Team | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.schedule = lru_cache(maxsize=16)(_schedule)

    def session(self) -> ReferenceSession:
        return ReferenceSession(self)

    def on_host(self) -> ReferenceBackend:
        return self

    def extended(self, plan: Plan) -> ReferenceBackend:
        return ReferenceBackend(plan)

    def multiply(self, ops: Sequence[Linear], xs: Sequence[Floats]) -> list[Floats]:
        each = zip(ops, xs, strict=True)
        return [op.applied(x.astype(np.float64), np.matmul).astype(np.float32) for op, x in each]

    def describe(self) -> Json:
        return {"cpu_level": None, "threads": 1}

    def describe_placement(self) -> dict[str, str]:
        return {"on the CPU": "everything"}


class ReferenceSession:
    team: Team | None = None

    def __init__(self, backend: ReferenceBackend) -> None:
        self._backend, self._caches = backend, backend.plan.caches
        # The arrays are replaced, never changed, so forks can share them.
        self._states = defaultdict[Cache, Contents](dict)
        self._recurrences = backend.plan.recurrences
        n_values = sum(math.prod(state.shape) for state in self._recurrences)
        self.snapshots = Snapshots[_Carried](8 * n_values)

    def state_bytes(self, n_positions: int) -> int:
        return n_positions * sum(16 * cache.n_kv_heads * cache.head_dim for cache in self._caches)

    def row_bytes(self, plan: Plan, request: Request, n_keys: int, chosen: float) -> int:
        return 8 * max(math.prod(op.out.shape(n_keys)) for op in plan.ops)

    def require_room(self, n_positions: int, what: str) -> None:
        require_memory(self.state_bytes(n_positions) + self.snapshots.most_bytes(n_positions), what)

    def prepare(self, plan: Plan, request: Request) -> None:
        self._backend.schedule(plan, request)

    def begin(self, plan: Plan, request: Request, rows: Rows) -> _ReferencePass:
        schedule = self._backend.schedule(plan, request)
        return _ReferencePass(schedule, rows, self._states, self.snapshots, plan.recurrences)

    def truncate(self, sequence: int, length: int) -> None:
        self.snapshots.truncate(sequence, length)
        if length == 0:  # Otherwise the later positions stay, until they are overwritten.
            for contents in self._states.values():
                contents.pop(sequence, None)

    def fork(self, source: int, target: int) -> None:
        self.snapshots.fork(source, target)
        for contents in self._states.values():
            if source in contents:
                contents[target] = contents[source]

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        caches = [self._states[cache][sequence][:, :length] for cache in self._caches]
        return caches + [self.snapshots.at(sequence, length)[each] for each in self._recurrences]

    def write(self, sequence: int, length: int, states: list[CacheValues]) -> None:
        for cache, values in zip(self._caches, states, strict=False):
            self._states[cache][sequence] = values
        if carried := dict(zip(self._recurrences, states[len(self._caches) :], strict=True)):
            self.snapshots.add(sequence, 0, length, carried)


class _ReferencePass:
    def __init__(
        self,
        schedule: Schedule,
        rows: Rows,
        states: dict[Cache, Contents],
        snapshots: Snapshots[_Carried],
        recurrences: tuple[Recurrence, ...],
    ) -> None:
        self.schedule, self._rows, self._states, self._snapshots = schedule, rows, states, snapshots
        self._written = rows.written() if recurrences else {}
        #: Each recurrent state, by sequence.
        self._carried = {state: dict[int, Doubles]() for state in recurrences}
        for sequence, (start, _) in self._written.items():
            before = snapshots.start(sequence, start)
            for state, by_sequence in self._carried.items():
                by_sequence[sequence] = before[state] if before else np.zeros(state.shape)
        self._tasks = [task for [task] in schedule.waves]
        self._values: dict[Value, Doubles] = {}
        self._last_reader: dict[Value, Op] = {}
        for waves, taps, stop in schedule.segments:
            for op in (*(op for [(op, _)] in waves), *taps, *filter(None, [stop])):
                self._last_reader.update(dict.fromkeys(op.operands, op))
        self._last_reader[schedule.output.out] = schedule.output

    def _input(self, x: Value, extent: Extent) -> Any:
        if x.state is not None:
            return self._states[x.state]
        values = self._values[x]
        return values[self._rows_of(values, extent)]

    def _rows_of(self, values: Doubles, extent: Extent) -> Any:
        has_others = extent is Extent.CHOSEN and len(values) == len(self._rows.chosen)
        return self._rows.chosen if has_others else slice(None)

    def run(self, first: int, last: int) -> None:
        for op, extent in self._tasks[first:last]:
            rows = extent_read(op, extent)
            inputs = [self._input(x, rows) for x in op.inputs]
            if op.carries:
                inputs.append(self._carried[op.carries])
            with np.errstate(all="ignore"):
                result = op.reference(self._rows, *inputs)
            if op.out.state is None:
                self._values[op.out] = result
            else:
                self._states[op.out.state] = result
            for x in op.operands:
                if self._last_reader[x] is op:
                    self._values.pop(x, None)

    def commit(self) -> None:
        for sequence in self._rows.continued.intersection(self._written):
            after = {state: by_sequence[sequence] for state, by_sequence in self._carried.items()}
            self._snapshots.add(sequence, *self._written[sequence], after)

    def read(self, looks: tuple[Look, ...]) -> dict[Site, Floats]:
        found = {}
        for look in looks:
            if len(exact := self._input(look.out, look.extent)):
                shape = look.shown.shape(n_keys=exact.shape[-1])
                found[look.site] = _narrow(exact).reshape(len(exact), *shape)
        return found

    def write(self, look: Look, *parts: Floats) -> None:
        """Store float32 values. Those that an edit left alone keep their float64 precision."""
        values = np.concatenate(parts)
        if look.out not in self._values:
            rows = values if look.out.by_key else values.reshape(len(values), -1)
            self._values[look.out] = rows.astype(np.float64)
            return
        stored = self._values[look.out]
        exact = stored[own := self._rows_of(stored, look.extent)]
        new = values.reshape(exact.shape)
        stored[own] = np.where(new != _narrow(exact), new, exact)


def _narrow(exact: Doubles) -> Floats:
    with np.errstate(over="ignore"):
        return exact.astype(np.float32)

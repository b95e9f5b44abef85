"""The native backend, with the ops that a plan marks `on_device` run by OpenCL.

Every buffer of a lowered plan exists on both sides. Moves copy one across, and so does a listener
that reads a value of the device's. Nothing else comes back.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

from ember.formats.json_files import Json
from ember.plan import ops
from ember.backends.lowering import Attend, Lowered, Rows, Step, Tap
from ember.plan.transforms.placement import Move, caches_on
from ember.backends.protocol import Listener, PassRows, Precision
from ember.backends.cpu.kernels import Kernels
from ember.backends.cpu.memory import PagedCaches
from ember.backends.cpu.backend import Compiled, NativeBackend, NativePass, NativeSession
from ember.backends.cpu.numa import Placement
from ember.backends.opencl.device import PAGE, Device, Memory, Transfer
from ember.backends.opencl.driver import DeviceMemoryError, require_own_process
from ember.backends.opencl.launches import LaunchList, pieces
from ember.backends.opencl.pages import DevicePage, PagePool, page_bytes
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.stages import Regime, StageWriter, regime_of
from ember.backends.opencl.weights import DeviceWeights
from ember.backends.cpu.pass_values import rows_at


class _Stretch(NamedTuple):
    """Stages first to last - 1, all of one side, or else one stage of `moves`."""

    first: int
    last: int
    on_device: bool
    moves: list[Step]


class _Schedule:
    """What a lowered plan needs for a device, beside its native program."""

    def __init__(
        self, device: Device, weights: DeviceWeights, fast: bool, compiled: Compiled
    ) -> None:
        self.lowered: Lowered = compiled.lowered
        self._writer = partial(StageWriter, device, weights, fast, self.lowered)
        self._lists: dict[Regime, LaunchList] = {}
        self._stretches: dict[tuple[int, int], list[_Stretch]] = {}
        self._stages = [stage for segment in self.lowered.segments for stage in segment.stages]
        fused = [op for stage in self._stages for op, _ in stage if isinstance(op, Attend)]
        #: The most heads whose scores have no buffer of their own.
        self.n_heads = max((op.out.width // op.cache.head_dim for op in fused), default=0)

    def launches(self, regime: Regime) -> LaunchList:
        if regime not in self._lists:
            self._lists[regime] = self._writer(regime).launch_list()
        return self._lists[regime]

    def stretches(self, first: int, last: int) -> list[_Stretch]:
        def kind(index: int) -> tuple[bool, bool]:
            op = self._stages[index][0].op
            return op.on_device, isinstance(op, Move)

        if (first, last) not in self._stretches:
            found = []
            for (on_device, moving), members in groupby(range(first, last), kind):
                own = list(members)
                moves = self._stages[own[0]] if moving else []
                found.append(_Stretch(own[0], own[-1] + 1, on_device, moves))
            self._stretches[first, last] = found
        return self._stretches[first, last]


class _Room:
    """A session's memory on the device. Allocating is slow, so the next session inherits it."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.values: Memory | None = None
        self.table: Memory | None = None

    def reserve(self, device: Device, n_bytes: int, table_bytes: int) -> tuple[Memory, Memory]:
        if self.values is None or self.values.size < n_bytes:
            self.values = None  # Free it first. The scores grow with every step, so leave room.
            try:
                self.values = device.allocate(n_bytes + n_bytes // 4, "a pass's values")
            except DeviceMemoryError:
                self.values = device.allocate(n_bytes, "a pass's values")
        if self.table is None or self.table.size < table_bytes:
            self.table = device.allocate(2 * table_bytes, "a pass's values")
        return self.values, self.table


def _hand_on(backend: DeviceBackend, room: _Room, caches: PagedCaches[DevicePage]) -> None:
    """A room that is large beside what is free would starve other sessions, so it is let go."""
    caches.clear()  # The pages go back to the pool before another thread can have that.
    room.pool.forget_copies()
    n_bytes = room.pool.n_bytes() + (room.values.size if room.values else 0)
    if 8 * n_bytes <= backend.device.spare_bytes():
        backend.spare_rooms.append(room)


class DeviceBackend(NativeBackend):
    """It is "native" too: it has the same bits, so caches and manifests pass between the two."""

    def __init__(
        self,
        plan: ops.Plan,
        device: Device,
        kernels: Kernels,
        threads: int,
        placement: Placement | None = None,
        precision: Precision = "high",
        packed: bool = False,
    ) -> None:
        super().__init__(plan, kernels, threads, placement, precision, packed)
        self.device, self.weights = device, DeviceWeights(device, plan)
        self.device_caches = caches_on(plan, device=True)
        schedule_for = partial(_Schedule, device, self.weights, precision == "fast")
        self.schedule = lru_cache(maxsize=128)(schedule_for)
        self.spare_rooms = deque[_Room](maxlen=1)

    def session(self) -> DeviceSession:
        return DeviceSession(self)

    def describe_device(self) -> Json:
        layers = {op.layer for op in self.plan.ops if op.on_device} - {None}
        return self.device.description | {"n_gpu_layers": len(layers)}

    def describe_placement(self) -> dict[str, str]:
        plan, described = self.plan, self.describe_device()
        first = plan.info.n_layers - described["n_gpu_layers"]
        token_bytes = sum(page_bytes(c, self.pages.dtype) for c in self.device_caches) / PAGE
        on_cpu = ["the embeddings and positions"]
        if first:
            on_cpu.append(_layers(0, first - 1))
        if plan.encoder_sites:
            on_cpu.append(f"the {plan.encoder_sites[0].encoder} encoder")
        facts = {
            "device": described["name"],
            "on the device": f"{_layers(first, plan.info.n_layers - 1)}, the output head",
            "on the CPU": ", ".join(on_cpu),
            "device memory": f"{self.weights.n_bytes / 1e6:.1f} MB of weights, "
            f"and {token_bytes / 1e3:.1f} kB of cache for each token",
        }
        if shared := set(self.device_caches) & set(caches_on(plan, device=False)):
            facts["on both"] = f"the caches of {len(shared)} layer(s), which later layers share"
        return facts


def _layers(first: int, last: int) -> str:
    return f"layer {first}" if first == last else f"layers {first} to {last}"


class DeviceSession(NativeSession):
    _backend: DeviceBackend

    def __init__(self, backend: DeviceBackend) -> None:
        super().__init__(backend)
        self.room = _Room(PagePool(backend.device, backend.device_caches, backend.pages.dtype))
        with suppress(IndexError):
            self.room = backend.spare_rooms.pop()
        self.device_caches = PagedCaches(self.room.pool)
        self._memories.append(self.device_caches)
        weakref.finalize(self, _hand_on, backend, self.room, self.device_caches).atexit = False

    def require_room(self, n_positions: int, what: str) -> None:
        super().require_room(n_positions, what)
        backend, held = self._backend, self.room.pool.n_bytes()
        size = sum(page_bytes(cache, backend.pages.dtype) for cache in backend.device_caches)
        backend.device.require_memory(pieces(n_positions, PAGE) * size - held, what)

    def _begin(self, compiled: Compiled, rows: PassRows) -> NativePass:
        require_own_process()
        return _DevicePass(self, self._backend, compiled, rows)


class _DevicePass(NativePass):
    def __init__(
        self, session: DeviceSession, backend: DeviceBackend, compiled: Compiled, rows: PassRows
    ) -> None:
        super().__init__(backend, compiled, rows, session.workspace, session.caches)
        self._device, self._schedule = backend.device, backend.schedule(compiled)
        room, caches = session.room, session.device_caches
        pages = {s: caches.reserve(s, *extent) for s, extent in self.extents.items()}
        room.pool.settle()
        sequences, positions = (x[self.order].tolist() for x in (rows.sequences, rows.positions))
        n_logit_rows = self.values.count(Rows.WITH_LOGITS)
        shape = PassShape(sequences, positions, n_logit_rows, pages, self._schedule.n_heads)
        n_bytes = shape.lay_out(compiled.lowered.buffers)
        self._memory, table = room.reserve(self._device, n_bytes, shape.table.nbytes)
        shape.memory = {"values": self._memory, "table": table}
        shape.memory.update(room.pool.memory.items())
        self._shape, self._unsent = shape, [Transfer(shape.table, table)]
        launches = self._schedule.launches(regime_of(shape))
        self._words, self._starts = launches.words(shape), launches.starts

    def _transfers(self, wanted: Iterable[tuple[ops.Value, Rows]]) -> list[Transfer]:
        buffer_of, offsets, values = (
            self._schedule.lowered.buffer_of,
            self._shape.offsets,
            self.values,
        )
        return [
            Transfer(values.stored(x, values.count(rows)), self._memory, offsets[buffer_of[x]])
            for x, rows in wanted
        ]

    def _send(self, transfers: list[Transfer]) -> None:
        self._device.write([*self._unsent, *transfers])
        self._unsent = []

    def run(self, first: int, last: int) -> None:
        for start, end, on_device, moves in self._schedule.stretches(first, last):
            if moves:
                transfers = self._transfers((op.inputs[0], rows) for op, rows in moves)
                (self._send if on_device else self._device.read)(transfers)
            elif on_device:
                if self._unsent:
                    self._send([])
                self._device.run(self._words[self._starts[start] : self._starts[end]])
            else:
                super().run(start, end)

    def tap(self, taps: list[Tap], listener: Listener) -> None:
        wanted = {tap.inputs[0]: rows_at(tap) for tap in taps if tap.on_device}
        self._device.read(self._transfers(wanted.items()))
        super().tap(taps, listener)

    def hook(self, op: ops.Hook, listener: Listener) -> None:
        transfers = self._transfers([(op.inputs[0], rows_at(op))] if op.on_device else [])
        self._device.read(transfers)
        if self.values.hook(op, listener):
            self._send(transfers)

    def trace(self, step: Step, start_ns: int, end_ns: int, listener: Listener) -> None:
        op = step.op
        if op.on_device and isinstance(op, ops.Compute) and op.out.layout != "blocks":
            self._device.read(self._transfers([(op.out, step.rows)]))
        super().trace(step, start_ns, end_ns, listener)

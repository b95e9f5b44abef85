"""The native backend, with the ops that a plan marks `on_device` run by OpenCL.

Every buffer of a lowered plan exists on both sides. Moves copy one across, and so does a listener
that reads a value of the device's. Nothing else comes back.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import NamedTuple, Self

from ember.backends.cpu.backend import NativeBackend, NativeSession
from ember.backends.cpu.memory import PagedCaches, pieces
from ember.backends.cpu.program import CpuSettings, NativePass, Program
from ember.backends.moves import Move
from ember.backends.opencl.device import PAGE, Device, Memory, Transfer
from ember.backends.opencl.driver import DeviceMemoryError, require_own_process
from ember.backends.opencl.launches import LaunchList
from ember.backends.opencl.pages import DevicePage, PagePool, page_bytes
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.waves import Regime, WaveWriter, regime_of
from ember.backends.opencl.weights import DeviceWeights
from ember.backends.protocol import Precision
from ember.backends.schedule import OUTPUT, Look, Request, look_at
from ember.formats.json_files import Json
from ember.plan.ops.attention import Attend, Attention
from ember.plan.ops.expert_steps import SortPairs
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.placement import caches_on, on_host
from ember.plan.values import Floats, Rows


class _Stretch(NamedTuple):
    """Waves `first` to `last` - 1, all on one side. Or one wave of Moves, with their values."""

    first: int
    last: int
    on_device: bool
    moved: list[Look]


class _DeviceProgram:
    """What a lowered plan needs for a device, beside its native program."""

    def __init__(
        self, device: Device, weights: DeviceWeights, fast: bool, program: Program
    ) -> None:
        self._writer = partial(WaveWriter, device, weights, fast, program.lowered)
        self._lists: dict[Regime, LaunchList] = {}
        self._stretches: dict[tuple[int, int], list[_Stretch]] = {}
        self._waves = program.lowered.schedule.waves
        ops = [op for wave in self._waves for op, _ in wave]
        fused = [op for op in ops if isinstance(op, Attend)]
        self._sorting = next((op for op in ops if isinstance(op, SortPairs) and op.on_device), None)
        #: The most heads whose scores have no buffer of their own.
        self.n_heads = max((op.n_heads for op in fused), default=0)

    def launches(self, shape: PassShape) -> LaunchList:
        regime = regime_of(shape, self._sorting)
        if regime not in self._lists:
            self._lists[regime] = self._writer(regime).launch_list()
        return self._lists[regime]

    def stretches(self, first: int, last: int) -> list[_Stretch]:
        def kind(index: int) -> tuple[bool, bool]:
            op = self._waves[index][0].op
            return op.on_device, isinstance(op, Move)

        if (first, last) not in self._stretches:
            found = []
            for (on_device, moving), members in groupby(range(first, last), kind):
                own = list(members)
                moves = self._waves[own[0]] if moving else []
                moved = [look_at(op.out, OUTPUT, extent) for op, extent in moves]
                found.append(_Stretch(own[0], own[-1] + 1, on_device, moved))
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

    def widen(self, device: Device, n_bytes: int) -> Memory:
        """Grow the memory for a pass's values to `n_bytes`, and keep its contents."""
        assert self.values is not None
        if self.values.size < n_bytes:
            larger = device.allocate(n_bytes, "the values of so many experts for each token")
            device.copy(larger, self.values)
            self.values = larger
        return self.values


def _release(backend: DeviceBackend, room: _Room, caches: PagedCaches[DevicePage]) -> None:
    """End a session. Its room is kept for the next, unless it is large enough to starve others."""
    caches.clear()  # The pages go back to the pool before another thread can have that.
    room.pool.forget_copies()
    n_bytes = room.pool.n_bytes() + (room.values.size if room.values else 0)
    if 8 * n_bytes <= backend.device.spare_bytes():
        backend.spare_rooms.append(room)


class DeviceBackend(NativeBackend):
    """A backend with a device. It too is named "native", so caches and manifests fit both."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        settings: CpuSettings,
        self_test: Callable[[Device, Plan, Precision], None] = lambda *_: None,
    ) -> None:
        """`self_test` raises unless the device has the CPU's bits in all the kernels of a plan."""
        self_test(device, plan, settings.precision)
        super().__init__(plan, settings)
        self.device, self._self_test = device, self_test
        self._use(DeviceWeights(device, plan))
        self.device_caches = caches_on(plan, device=True)
        self.device_page_bytes = sum(page_bytes(c, self.pages.dtype) for c in self.device_caches)
        self.spare_rooms = deque[_Room](maxlen=1)

    def _use(self, weights: DeviceWeights) -> None:
        for_device = partial(_DeviceProgram, self.device, weights, self.settings.fast)
        self.weights, self.device_program = weights, lru_cache(maxsize=128)(for_device)

    def session(self) -> DeviceSession:
        return DeviceSession(self)

    @cached_property
    def _on_host(self) -> NativeBackend:
        return NativeBackend(on_host(self.plan), self.settings)

    def on_host(self) -> NativeBackend:
        return self._on_host

    def extended(self, plan: Plan) -> Self:
        self._self_test(self.device, plan, self.precision)  # There may be new types of matrix.
        twin = super().extended(plan)
        twin._use(DeviceWeights(self.device, plan, self.weights))
        vars(twin).pop("_on_host", None)  # That cached backend runs the old plan.
        return twin

    def describe(self) -> Json:
        layers = {op.layer for op in self.plan.ops if op.on_device} - {None}
        device = self.device.description | {"n_gpu_layers": len(layers)}
        return super().describe() | {"device": device}

    def describe_placement(self) -> dict[str, str]:
        plan, described = self.plan, self.describe()["device"]
        first = plan.info.n_layers - described["n_gpu_layers"]
        token_bytes = self.device_page_bytes / PAGE
        on_cpu = ["the embeddings and positions"]
        if first:
            on_cpu.append(_layers(0, first - 1))
        if plan.recurrences:
            on_cpu.append("every layer's recurrence")
        if plan.has_streams:
            on_cpu.append("the sums and products of streams")
        if any(isinstance(op, Attention) and op.blocks for op in plan.ops):
            on_cpu.append("attention to chosen blocks")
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
    backend: DeviceBackend

    def __init__(self, backend: DeviceBackend) -> None:
        super().__init__(backend)
        try:
            self.room = backend.spare_rooms.pop()
        except IndexError:
            self.room = _Room(PagePool(backend.device, backend.device_caches, backend.pages.dtype))
        self.device_caches = PagedCaches(self.room.pool)
        self.memories.append(self.device_caches)
        weakref.finalize(self, _release, backend, self.room, self.device_caches).atexit = False

    def require_room(self, n_positions: int, what: str) -> None:
        super().require_room(n_positions, what)
        n_bytes = pieces(n_positions, PAGE) * self.backend.device_page_bytes
        self.backend.device.require_memory(n_bytes - self.room.pool.n_bytes(), what)

    def begin(self, plan: Plan, request: Request, rows: Rows) -> NativePass:
        require_own_process()
        return _DevicePass(self, self.backend.program(plan, request), rows)


class _DevicePass(NativePass):
    def __init__(self, session: DeviceSession, program: Program, rows: Rows) -> None:
        backend, room, caches = session.backend, session.room, session.device_caches
        memory = session.workspace, session.caches, session.recurrent
        super().__init__(program, rows, *memory, backend.scratch_bytes)
        self._device, self._for_device = backend.device, backend.device_program(program)
        pages = {s: caches.reserve(s, *ends) for s, ends in self.written.items()}
        room.pool.settle()
        sequences, positions = (x[self.order].tolist() for x in (rows.sequences, rows.positions))
        shape = PassShape(sequences, positions, self.n_chosen, pages, self._for_device.n_heads)
        n_bytes = shape.lay_out(program.lowered.buffers)
        self._memory, table = room.reserve(self._device, n_bytes, shape.table.nbytes)
        shape.memory = {"values": self._memory, "table": table}
        shape.memory.update(room.pool.memory.items())
        self._shape, self._unsent = shape, [Transfer(shape.table, table)]
        self._room = room
        self._write_launches()

    def _write_launches(self) -> None:
        launches = self._for_device.launches(self._shape)
        self._words, self._starts = launches.words(self._shape), launches.starts

    def _transfers(self, looks: Iterable[Look]) -> list[Transfer]:
        """One transfer for each buffer and extent, since two sites may show the same values."""
        buffer_of, offsets = self._program.lowered.buffer_of, self._shape.offsets
        distinct = {(look.out, look.extent): look for look in looks}.values()
        return [
            Transfer(self.stored(look), self._memory, offsets[buffer_of[look.out]])
            for look in distinct
        ]

    def _send(self, transfers: list[Transfer]) -> None:
        self._device.write([*self._unsent, *transfers])
        self._unsent = []

    def run(self, first: int, last: int) -> None:
        for start, end, on_device, moved in self._for_device.stretches(first, last):
            if moved and on_device:
                self._send(self._transfers(moved))
            elif moved:
                self._device.read(self._transfers(moved))
            elif on_device:
                if self._unsent:
                    self._send([])
                self._device.run(self._words[self._starts[start] : self._starts[end]])
            else:
                super().run(start, end)

    def read(self, looks: tuple[Look, ...]) -> dict[Site, Floats]:
        self._device.read(self._transfers(look for look in looks if look.on_device))
        return super().read(looks)

    def write(self, look: Look, *parts: Floats) -> None:
        super().write(look, *parts)
        if self.n_slots > self._shape.n_slots:  # An edit may have given a row more experts.
            self._shape.n_slots = self.n_slots
            n_bytes = self._shape.lay_out(self._program.lowered.buffers)
            self._memory = self._shape.memory["values"] = self._room.widen(self._device, n_bytes)
            self._write_launches()
        if look.on_device:
            self._send(self._transfers([look]))

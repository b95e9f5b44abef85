"""Turns a plan and a request into a schedule for native kernels, with a buffer for every value.

In order: drop what nobody reads, fuse ops, split those that take several kernels, quantize the
inputs of quantized matmuls, group tasks into waves, and share buffers. None of this changes how any
value is rounded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ember.backends.moves import Move, with_moves
from ember.backends.schedule import (
    OUTPUT,
    Extent,
    Look,
    Request,
    Schedule,
    Segment,
    Task,
    Wave,
    extent_read,
    given_looks,
    look_at,
    results_of,
    without_sites,
)
from ember.plan.ops.linear import Quantize
from ember.plan.ops.op import Op
from ember.plan.ops.site import Given
from ember.plan.plan import Plan
from ember.plan.values import Value


class Buffer(NamedTuple):
    """The kind of memory that a value needs. Values of one kind can take turns in one buffer.

    It has a row of `width` numbers for each row of the `extent`. With `by_key` it has one for each
    row and key, and with `slots` one for each row and expert.
    """

    dtype: str
    width: int
    by_key: bool
    extent: Extent
    slots: int


def buffer_sizes(
    buffers: list[Buffer], block_bytes: int, n_rows: int, n_chosen: int, n_keys: int, n_slots: int
) -> list[int]:
    """The bytes of each buffer. `n_slots` is the most experts that an edit has given a row."""
    return [
        (width // 32 * block_bytes if dtype == "blocks" else 4 * width)
        * (n_keys if by_key else 1)
        * (max(slots, n_slots) if slots else 1)
        * (n_rows if extent is Extent.ALL else n_chosen)
        for dtype, width, by_key, extent, slots in buffers
    ]


class Lowered(NamedTuple):
    schedule: Schedule
    buffers: list[Buffer]
    buffer_of: dict[Value, int]


def lower(plan: Plan, request: Request) -> Lowered:
    ops, output = without_sites(plan, request)
    needed = _needed(with_moves(ops, output), output, request)
    tasks = list(_quantize_inputs(_split(_fuse(needed))))
    given = [task for task in tasks if isinstance(task.op, Given)]
    segments = _cut([task for task in tasks if not isinstance(task.op, Given)], request)
    schedule = Schedule(
        given_looks(given),
        segments,
        look_at(output, OUTPUT, Extent.CHOSEN),
        results_of(segments) if request.traced else {},
    )
    return Lowered(schedule, *_assign_buffers([Segment([given], (), None), *segments], output))


def _needed(ops: list[Op], output: Value, request: Request) -> list[Task]:
    """Walk backwards: an op runs for the most rows that any reader of its result needs."""
    need = {output: Extent.CHOSEN if request.output else Extent.NONE}
    tasks = []
    for op in reversed(ops):
        extent = op.extent if isinstance(op, Look) else need.get(op.out, Extent.NONE)
        if rows := op.runs_unread():
            extent = Extent.CHOSEN if rows == "chosen" else Extent.ALL
        if (op.out.state or op.carries) and (extent or request.keep_state):
            extent = Extent.ALL  # Any row may read what every earlier row wrote.
        if extent:
            read = extent_read(op, extent)
            for x in op.inputs:
                if read > need.get(x, Extent.NONE):
                    need[x] = read
            tasks.append(Task(op, extent))
    return tasks[::-1]


def _fuse(tasks: list[Task]) -> list[Task]:
    """An op may absorb the one before it, if nothing else reads that one's result."""
    n_readers = Counter(x for op, _ in tasks for x in op.inputs)
    fused: list[Task] = []
    for task in tasks:
        previous = fused[-1].op if fused else None
        is_private = previous and previous.out in task.op.inputs and n_readers[previous.out] == 1
        if previous and is_private and (both := task.op.after(previous)):
            fused[-1] = Task(both, task.extent)
        else:
            fused.append(task)
    return fused


def _split(tasks: list[Task]) -> Iterator[Task]:
    """Replace each op that takes several kernels, such as a mixture of experts, by its steps."""
    for task in tasks:
        if not (steps := task.op.steps()):
            yield task
        for step in steps:
            yield Task(step.but(layer=task.op.layer, on_device=task.op.on_device), task.extent)


def _quantize_inputs(tasks: Iterable[Task]) -> Iterator[Task]:
    """Put a Quantize op before each quantized matmul.

    Matmuls that read one value for the same rows share the result, unless a stop may have changed
    the value in between, or it has moved to the other side.
    """
    blocks_of: dict[tuple[Value, Extent], Value] = {}
    for task in tasks:
        op, extent = task
        if isinstance(op, Move) or (isinstance(op, Look) and op.stops):
            for each in Extent:
                blocks_of.pop((op.out, each), None)
        elif op.wants_blocks():
            x, *others = op.inputs
            if (x, extent) not in blocks_of:
                blocks_of[x, extent] = Value(x.axes, "blocks")
                yield Task(Quantize((x,), blocks_of[x, extent], on_device=op.on_device), extent)
            task = Task(op.but(inputs=(blocks_of[x, extent], *others)), extent)
        yield task


def _kind(op: Op) -> tuple[str, bool, bool, int]:
    return op.access, isinstance(op, Move), op.on_device, op.out.slots


def _can_join(wave: Wave, op: Op) -> bool:
    """Ops that keep to their own row chain freely. Tiled ops must not depend on each other."""
    if _kind(op) != _kind(wave[0].op):
        return False
    return op.access == "row" or not any(other.out in op.inputs for other, _ in wave)


def _cut(tasks: list[Task], request: Request) -> list[Segment]:
    """Group tasks into waves, and end a segment at each stop. Traced, each task is a wave."""
    segments = []
    waves: list[Wave] = []
    taps: list[Look] = []
    for task in tasks:
        if isinstance(task.op, Look) and task.op.stops:
            segments.append(Segment(waves, tuple(taps), task.op))
            waves, taps = [], []
        elif isinstance(task.op, Look) and request.eager_taps:
            segments.append(Segment(waves, (task.op,), None))
            waves = []
        elif isinstance(task.op, Look):
            taps.append(task.op)
        elif waves and not request.traced and _can_join(waves[-1], task.op):
            waves[-1].append(task)
        else:
            waves.append([task])
    return [*segments, Segment(waves, tuple(taps), None)] if waves or taps else segments


def _assign_buffers(
    segments: list[Segment], output: Value
) -> tuple[list[Buffer], dict[Value, int]]:
    """The buffers, and each value's index among them.

    A buffer is free for another value once the wave that last reads it has ended.
    """
    timeline: list[Wave] = []
    for waves, taps, stop in segments:
        timeline += [*waves, [Task(look, look.extent) for look in (*taps, stop) if look]]
    last_reader = {x: op for wave in timeline for op, _ in wave for x in op.inputs if not x.state}
    last_reader.pop(output, None)

    buffers: list[Buffer] = []
    buffer_of: dict[Value, int] = {}
    free: dict[Buffer, list[int]] = {}
    for wave in timeline:
        released: list[int] = []
        for op, extent in wave:
            ending = [buffer_of[x] for x in dict.fromkeys(op.inputs) if last_reader.get(x) is op]
            if op.out not in buffer_of and op.out.state is None:
                kind = Buffer(op.out.dtype, op.out.width, op.out.by_key, extent, op.out.slots)
                overwrites = op.in_place and ending[:1] == [buffer_of[op.inputs[0]]]
                if overwrites and buffers[ending[0]] == kind:
                    buffer_of[op.out] = ending.pop(0)
                elif free.get(kind):
                    buffer_of[op.out] = free[kind].pop()
                else:
                    buffer_of[op.out] = len(buffers)
                    buffers.append(kind)
            released += ending
        for index in released:
            free.setdefault(buffers[index], []).append(index)
    return buffers, buffer_of

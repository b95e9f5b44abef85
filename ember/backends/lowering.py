"""Turns a plan and its active sites into segments of stages, with a buffer for every value.

In order: drop what nobody reads, fuse attention, quantize the inputs of quantized matmuls, group
ops into stages, and share buffers. No step changes how any value is rounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from ember.plan import ops
from ember.plan.ops import Cache, Given, Hook, Op, Plan, Value
from ember.plan.partial import starting_at, with_logits_of
from ember.plan.transforms.placement import Move, with_moves
from ember.plan.sites import LOGIT_STAGES, Site


class Rows(IntEnum):
    """The rows for which an op must run."""

    NONE = 0
    WITH_LOGITS = 1
    ALL = 2


@dataclass(frozen=True, eq=False)
class Quantize(ops.Compute):
    """Floats to activation blocks."""


@dataclass(frozen=True, eq=False)
class Attend(ops.Pattern):
    """A Pattern and its Mix, without storing the pattern."""


@dataclass(frozen=True, eq=False)
class Tap(Hook):
    """A site that is only read. Its buffer is kept until the segment ends, so it cuts nothing."""

    picked: bool = False


class Step(NamedTuple):
    op: Op
    rows: Rows


# A stage starts when the one before it has ended.
Stage = list[Step]


class Segment(NamedTuple):
    """Stages that run in one native call. Then its taps are read, and then any hook is called."""

    stages: list[Stage]
    taps: list[Tap]
    hook: Hook | None


class Buffer(NamedTuple):
    layout: str
    width: int
    rows: Rows


class Request(NamedTuple):
    """Everything that lowering depends on. A tap on a hooked site reads what the hook left."""

    sites: frozenset[Site]
    logits: bool
    keep_cache: bool
    taps: frozenset[Site] = frozenset()
    traced: bool = False  # Every op is a stage of its own.
    start: Site | None = None  # The values of this site, and of earlier ones, are given.
    logit_ids: tuple[int, ...] | None = None  # The only tokens whose logits are computed.
    picked: bool = False  # Taps read only the rows that are marked for logits.


@dataclass(frozen=True)
class Lowered:
    segments: list[Segment]
    buffers: list[Buffer]
    buffer_of: dict[Value, int]
    given: list[tuple[Given, Rows]]  # To be written to their buffers before the first segment.
    logits: Value


def lower(plan: Plan, request: Request) -> Lowered:
    if request.start is not None:
        plan = starting_at(plan, request.start)
    if request.logit_ids is not None:
        plan = with_logits_of(plan, request.logit_ids)
    steps = list(_quantize_inputs(_fuse_attention(_needed(with_moves(plan), request))))
    given = [(op, rows) for op, rows in steps if isinstance(op, Given)]
    segments = _cut([step for step in steps if not isinstance(step.op, Given)], request.traced)
    first = Segment([[Step(*each) for each in given]], [], None)
    return Lowered(segments, *_assign_buffers([first, *segments], plan.logits), given, plan.logits)


def sites_read_from(plan: Plan, start: Site) -> list[Site]:
    """The sites whose values a run needs, to get from `start` to the logits."""
    steps = _needed(starting_at(plan, start), Request(frozenset(), True, False))
    return [op.site for op, _ in steps if isinstance(op, Given)]


def _with_listeners(plan: Plan, request: Request) -> Iterator[Op]:
    for op in plan.ops:
        if not isinstance(op, Hook) or op.site in request.sites:
            yield op
        if isinstance(op, Hook) and op.site in request.taps:
            yield Tap(op.inputs, op.site, op.shape, request.picked, on_device=op.on_device)


def _needed(plan: Plan, request: Request) -> list[Step]:
    """Walk backwards: an op runs for the most rows that any reader of its result needs."""
    need = {plan.logits: Rows.WITH_LOGITS if request.logits else Rows.NONE}
    read_caches: set[Cache] = set(plan.caches) if request.keep_cache else set()
    steps = []
    for op in reversed(list(_with_listeners(plan, request))):
        rows = Rows.NONE
        if isinstance(op, ops.Compute):
            rows = need.get(op.out, Rows.NONE)
        elif isinstance(op, Move):
            rows = need.get(op.inputs[0], Rows.NONE)
        elif isinstance(op, ops.Store) and op.cache in read_caches:
            rows = Rows.ALL
        elif isinstance(op, Tap) and op.picked:
            rows = Rows.WITH_LOGITS
        elif isinstance(op, Hook):
            rows = need[plan.logits] if op.site in LOGIT_STAGES else Rows.ALL
        if rows is Rows.NONE:
            continue
        for value in op.inputs:
            need[value] = max(rows, need.get(value, Rows.NONE))
        if isinstance(op, ops.CacheRead):
            read_caches.add(op.cache)
        steps.append(Step(op, rows))
    return steps[::-1]


def _fuse_attention(steps: list[Step]) -> list[Step]:
    fused: list[Step] = []
    for step in steps:
        if isinstance(step.op, ops.Mix) and isinstance(pattern := fused[-1].op, ops.Pattern):
            op = Attend(pattern.inputs, step.op.out, pattern.cache, pattern.window, pattern.scale)
            op = replace(
                op, layer=pattern.layer, causal=pattern.causal, on_device=pattern.on_device
            )
            fused[-1] = Step(op, step.rows)
        else:
            fused.append(step)
    return fused


def _quantize_inputs(steps: list[Step]) -> Iterator[Step]:
    """Matmuls that read one value for the same rows share its blocks, until a hook or a move."""
    blocks_of: dict[tuple[Value, Rows], Value] = {}
    for op, rows in steps:
        if type(op) in (Hook, Move):
            blocks_of = {
                key: blocks for key, blocks in blocks_of.items() if key[0] not in op.inputs
            }
        elif isinstance(op, ops.Linear) and op.weight.type.quantized:
            x = op.inputs[0]
            if (x, rows) not in blocks_of:
                blocks_of[x, rows] = Value(x.width, "blocks")
                yield Step(Quantize((x,), blocks_of[x, rows], on_device=op.on_device), rows)
            op = replace(op, inputs=(blocks_of[x, rows],))
        yield Step(op, rows)


def _is_tiled(op: Op) -> bool:
    return isinstance(op, ops.Linear | ops.CacheRead)


def _kind(op: Op) -> tuple[bool, ...]:
    return _is_tiled(op), isinstance(op, Move), op.on_device


def _can_join(stage: Stage, op: Op) -> bool:
    """Ops that keep to their own row chain freely. Tiled ops must not depend on each other."""
    if _kind(op) != _kind(stage[0].op):
        return False
    made = (other.out for other, _ in stage if isinstance(other, ops.Compute))
    return not _is_tiled(op) or not any(value in op.inputs for value in made)


def _cut(steps: list[Step], traced: bool) -> list[Segment]:
    segments = []
    stages: list[Stage] = []
    taps: list[Tap] = []
    for step in steps:
        if isinstance(step.op, Tap):
            taps.append(step.op)
        elif isinstance(step.op, Hook):
            segments.append(Segment(stages, taps, step.op))
            stages, taps = [], []
        elif stages and not traced and _can_join(stages[-1], step.op):
            stages[-1].append(step)
        else:
            stages.append([step])
    return [*segments, Segment(stages, taps, None)] if stages or taps else segments


def _assign_buffers(
    segments: list[Segment], logits: Value
) -> tuple[list[Buffer], dict[Value, int]]:
    """A buffer is free once the stage that last reads it has ended."""
    timeline: list[Stage] = []
    for stages, taps, hook in segments:
        timeline += [*stages, [Step(op, Rows.ALL) for op in (*taps, hook) if op]]
    last_reader = {value: op for stage in timeline for op, _ in stage for value in op.inputs}
    last_reader.pop(logits, None)

    buffers: list[Buffer] = []
    buffer_of: dict[Value, int] = {}
    free: dict[Buffer, list[int]] = {}
    for stage in timeline:
        released: list[int] = []
        for op, rows in stage:
            ending = [buffer_of[v] for v in dict.fromkeys(op.inputs) if last_reader.get(v) is op]
            if isinstance(op, ops.Compute):
                kind = Buffer(op.out.layout, op.out.width, rows)
                in_place = isinstance(op, ops.Elementwise | ops.Norm | ops.Rope)
                if (
                    in_place
                    and ending[:1] == [buffer_of[op.inputs[0]]]
                    and buffers[ending[0]] == kind
                ):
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

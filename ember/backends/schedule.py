"""What a backend makes of a plan: segments to run, and the points between them to look at."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ember.plan.ops.columns import Columns
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value, like

OUTPUT = Site("output")


class Extent(IntEnum):
    """The rows for which something is computed."""

    NONE = 0
    CHOSEN = 1
    ALL = 2


def extent_read(op: Op, extent: Extent) -> Extent:
    """The rows of its inputs that an op needs, to make these rows."""
    return extent if op.reads == "own" else Extent.ALL if op.reads == "all" else Extent.CHOSEN


class Request(NamedTuple):
    """What a pass must show and keep. A backend compiles a plan once for each request."""

    #: Whether the plan's output is computed, for the chosen rows.
    output: bool = True
    #: Whether every state is written, even one that nothing in this pass reads.
    keep_state: bool = False
    #: Sites at which the pass stops, so that their values can be changed.
    stops: frozenset[Site] = frozenset()
    #: Sites that are only read. Their values wait until the pass next stops, so they cut nothing.
    taps: frozenset[Site] = frozenset()
    #: The rows that taps read.
    tapped: Extent = Extent.ALL
    #: Whether each op runs by itself, so that it can be timed.
    traced: bool = False
    #: Whether each tap is read at once. That takes more native calls, but frees the tap's buffer.
    eager_taps: bool = False


class Look(Op):
    """A value that the driver reads, or also writes if the pass `stops` there.

    It is an op only so that it has a place in the order: `out` is its input. `shown` has the axes
    that the driver sees, such as [heads, head_dim] for a value that is stored flat.
    """

    site: Site
    shown: Value
    extent: Extent
    stops: bool = False


def look_at(x: Value, site: Site, extent: Extent, on_device: bool = False) -> Look:
    return Look((x,), x, site, x, extent, on_device=on_device)


class Task(NamedTuple):
    op: Op
    extent: Extent


#: Tasks that the threads do together. A wave starts when the one before it has ended.
Wave = list[Task]


class Segment(NamedTuple):
    """Waves that run in one call. Then the driver reads the taps, and then makes any stop."""

    waves: list[Wave]
    taps: tuple[Look, ...]
    stop: Look | None


class Schedule(NamedTuple):
    #: The values that the driver writes before the first segment.
    given: list[Look]
    segments: list[Segment]
    output: Look
    #: In a traced pass, the result of each op that makes floats.
    results: dict[Op, Look]

    @property
    def waves(self) -> list[Wave]:
        return [wave for segment in self.segments for wave in segment.waves]


def without_sites(plan: Plan, request: Request) -> tuple[list[Op], Value]:
    """The plan's ops and output, with each site's value stored in the memory of its input.

    A site that nobody listens at disappears. Any other becomes a Look, which works in place, unless
    another op still needs the unedited input: a stop then gets a copy. A tap at a site where the
    pass also stops reads what the stop left. An op that only passes on an edit disappears too, if
    nobody stops to make that edit.
    """
    last_reader = {x: op for op in plan.ops for x in op.inputs if x is not plan.output}
    stored_as: dict[Value, Value] = {}
    read_later: set[Value] = set()  # Sites' values whose memory is also a value that is read later.
    zeros: set[Value] = set()  # Values that are 0 in every pass of this request.
    ops: list[Op] = []
    for op in plan.ops:
        site = op.site if isinstance(op, AtSite) else None
        if site is None and not op.is_its_first_input(zeros):
            ops.append(op.reading(stored_as))
            if ops[-1].is_zero(zeros):
                zeros.add(op.out)
            continue
        before = op.inputs[0]
        x = stored_as.get(before, before)
        if last_reader.get(before) is not op or before in read_later:
            if site in request.stops:
                assert not x.by_key, "there is no kernel that copies scores or a pattern"
                ops.append(Columns((x,), like(x), 0, layer=op.layer, on_device=op.on_device))
                x = ops[-1].out
            else:
                read_later.add(op.out)
        stored_as[op.out] = x
        if isinstance(op, AtSite):
            ops += _looks(op, x, request)
    return ops, stored_as.get(plan.output, plan.output)


def _looks(op: AtSite, x: Value, request: Request) -> Iterator[Look]:
    if op.site in request.stops and (request.output or not op.chosen_only):
        extent = Extent.CHOSEN if op.chosen_only else Extent.ALL
        yield Look((x,), x, op.site, op.out, extent, stops=True, on_device=op.on_device)
    if op.site in request.taps:
        extent = Extent.CHOSEN if op.chosen_only else request.tapped
        yield Look((x,), x, op.site, op.out, extent, on_device=op.on_device)


def given_looks(tasks: list[Task]) -> list[Look]:
    return [look_at(op.out, op.site, extent) for op, extent in tasks if isinstance(op, Given)]


def results_of(segments: list[Segment]) -> dict[Op, Look]:
    tasks = (task for segment in segments for wave in segment.waves for task in wave)
    return {
        op: look_at(op.out, OUTPUT, extent, op.on_device)
        for op, extent in tasks
        if op.out.state is None and op.out.dtype == "float32" and not op.out.slots
    }

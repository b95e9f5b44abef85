"""The one loop over a pass's segments, and what may listen to it."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ember.backends.protocol import Pass, Session
from ember.backends.schedule import OUTPUT, Extent, Look, Request, Wave
from ember.errors import EmberError
from ember.plan.ops.attention import Attention
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Floats, Indices
from ember.readings import is_first_reading
from ember.runtime.passes import PassRows

#: By stage, the value of a key that a row cannot see.
UNSEEN = {"scores": -np.inf, "pattern": 0.0}


class Listener:
    """Names the sites that it needs. It is told of all the pass's sites, other listeners' too."""

    #: Sites whose values it may change.
    stops = frozenset[Site]()
    #: Sites that it only reads.
    taps = frozenset[Site]()

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        """`values` is a new array. Return whether it may have been changed."""
        return False

    def after_edit(self, rows: PassRows, look: Look, before: Floats, after: Floats) -> None:
        """Called if a listener may have changed a stop's values. Keep neither array."""

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        """Called with a segment's taps. The arrays are reused: neither change nor keep them."""

    def after_stop(self, rows: PassRows, look: Look, start_ns: int, values: Floats) -> None:
        """In a traced pass, called after a stop that began at `start_ns`."""

    def after_op(
        self, rows: PassRows, op: Op, extent: Extent, times: range, result: Floats | None
    ) -> None:
        """In a traced pass, called after each op. `result` is None unless the op makes floats.

        `times` goes from the op's start to its end, in nanoseconds.
        """


def forward(
    session: Session, plan: Plan, request: Request, rows: PassRows, listeners: Sequence[Listener]
) -> Floats:
    """Run one pass. Returns the plan's output for the chosen rows, if it is wanted.

    The session's next pass overwrites that array, so copy what you keep. A copy made here would be
    a second one for most callers, and a large vocabulary makes each 2% of a decode step.
    """
    plan.require_unchanged_file()
    current, rows.team = session.begin(plan, request, rows.rows), session.team
    schedule, first = current.schedule, 0
    for look in schedule.given:
        current.write(look, *rows.given(look.site, look.extent is Extent.ALL))
    for waves, taps, stop in schedule.segments:
        if request.traced:
            _run_traced(current, first, waves, rows, listeners)
        elif waves:
            current.run(first, first + len(waves))
        first += len(waves)
        plan.require_unchanged_file()  # A rewritten file would mix two models in these values.
        if taps:
            values = current.read(taps)
            for listener in listeners:
                listener.on_taps(rows, values)
        if stop:
            _stop(current, plan, stop, rows, listeners, request.traced)
    current.commit()
    if request.output and (found := current.read((schedule.output,))):
        return found[OUTPUT]
    return np.empty((0, plan.output.width), np.float32)


def _stop(
    current: Pass,
    plan: Plan,
    look: Look,
    rows: PassRows,
    listeners: Sequence[Listener],
    traced: bool,
) -> None:
    if not (found := current.read((look,))):
        return
    before, start_ns = found[look.site], time.perf_counter_ns() if traced else 0
    values, is_edited = before.copy(), False
    for listener in listeners:
        is_edited |= listener.on_stop(rows, look, values)
    if is_edited and look.shown.by_key and look.site.stage in UNSEEN and not is_first_reading():
        _hide_unseen_keys(plan, look.site, rows.rows.positions, before, values)
    if traced:
        for listener in listeners:
            listener.after_stop(rows, look, start_ns, values)
    if is_edited:
        for listener in listeners:
            listener.after_edit(rows, look, before, values)
        current.write(look, values)


def unseen_keys(plan: Plan, site: Site, positions: Indices, n_keys: int) -> NDArray[np.bool_]:
    """The keys that each row of scores or a pattern cannot see, as [rows, 1, keys]."""
    op = plan.before(site)
    back = positions[:, None, None] - np.arange(n_keys)
    assert isinstance(op, Attention) and op.causal
    return (back < 0) | (back >= (op.window or 2**31))


def _hide_unseen_keys(
    plan: Plan, site: Site, positions: Indices, before: Floats, values: Floats
) -> None:
    """Undo edits of keys that a row cannot see. How many a pass has depends on its other rows.

    A key that an indexer dropped comes back with a finite score, but not as 0 or -1 times its own.
    """
    if site.encoder:
        return
    if site.stage == "scores" and any(isinstance(op, Attention) and op.blocks for op in plan.ops):
        values[np.isneginf(before) & ~np.isfinite(values)] = -np.inf
    np.copyto(
        values, UNSEEN[site.stage], where=unseen_keys(plan, site, positions, values.shape[-1])
    )
    if site.stage != "scores" or not (is_blind := values.max(-1) == -np.inf).any():
        return
    if not any(isinstance(op, Attention) and op.has_sinks for op in plan.ops):
        row, head = np.argwhere(is_blind)[0]
        raise EmberError(
            f"the experiment bans every key of head {head} at {site}, position {positions[row]}, "
            "so its attention would be NaN. Leave each position a key: position 0 sees only itself"
        )


def _run_traced(
    current: Pass, first: int, waves: list[Wave], rows: PassRows, listeners: Sequence[Listener]
) -> None:
    for index, [(op, extent)] in enumerate(waves, first):
        start_ns = time.perf_counter_ns()
        current.run(index, index + 1)
        times, look = range(start_ns, time.perf_counter_ns()), current.schedule.results.get(op)
        if op.out not in op.inputs and (extent is Extent.ALL or rows.rows.chosen.any()):
            result = current.read((look,))[OUTPUT] if look else None
            for listener in listeners:
                listener.after_op(rows, op, extent, times, result)

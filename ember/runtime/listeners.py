"""What listens to a call: its experiments, captures, hashes and trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from ember.backends.schedule import Extent, Look
from ember.copies import copies_of, joined
from ember.errors import EmberError
from ember.experiments.lineup import Lineup
from ember.levels import Team
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.sites import EMBEDDING, Site
from ember.plan.values import Floats, Indices
from ember.runtime.driver import UNSEEN, Listener
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span

if TYPE_CHECKING:
    from ember.records.step_hashes import StepHashes
    from ember.records.trace import TraceWriter

_KeptRows = tuple[int, slice | list[int]]


class Experiments(Listener):
    """Shows the call's experiments their sites."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup, self.stops = lineup, lineup.sites
        self._by_step = lineup.step_sites()
        #: Whether edits count their firings as they act. It is False while prompts share rows
        #: or reuse them, since such a row would not be counted for each of its prompts.
        self.counted = True
        self._reader: tuple[dict[Site, Floats], Callable[[int, int], None]] | None = None

    def begin_step(self, is_one_decoded_row: bool) -> None:
        """In a decode step of one row, an observer may use taps in place of a stop at each site."""
        whole = self._lineup.sites, frozenset[Site]()
        self.stops, self.taps = self._by_step if is_one_decoded_row else whole

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site not in self.stops:
            return False
        event = rows.event(look.site, look.extent is Extent.ALL)
        return self._lineup.act(event, values, counted=self.counted, skip_last=bool(self.taps))

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        if not self.taps:
            return
        if self._reader is None or self._reader[0] is not values:  # Steps reuse their arrays.
            self._reader = values, self._lineup.step_reader(values)
        _, read_step = self._reader
        [branch] = rows.branches
        read_step(branch.start, branch.spans[0].number)


class Capturer(Listener):
    """Copies sites' values, as any experiment left them."""

    def __init__(self, plan: Plan, sites: list[Site]) -> None:
        self._plan, self.sites, self.taps = plan, sites, frozenset(sites)
        self._pieces = {site: defaultdict[int, list[Floats]](list) for site in sites}
        #: The sum of the sites' widths, by whether they have only chosen rows, and keys.
        self._widths = defaultdict[tuple[bool, bool], int](int)
        for op in filter(None, map(plan.at.get, sites)):
            self._widths[op.chosen_only, op.out.by_key] += op.out.width
        self._team: Team | None = None
        #: The last pass, and its `_kept_rows` for a number of rows.
        self._kept: tuple[PassRows | None, Callable[[int], list[_KeptRows]]] = None, lambda _: []

    def n_bytes(self, span: Span) -> int:
        """The memory that a span's captures will take, not counting an encoder's sites."""
        n_values = 0
        for (chosen_only, by_key), width in self._widths.items():
            n_rows = sum(span.chosen) if chosen_only else len(span.tokens)
            n_rows = n_rows if span.captured is None else min(n_rows, len(span.captured))
            n_values += n_rows * width * (span.end if by_key else 1)
        return 4 * n_values

    def row_bytes(self, n_keys: int) -> int:
        """The size of one row of all the sites."""
        return 4 * sum(width * (n_keys if kind[1] else 1) for kind, width in self._widths.items())

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        if self._kept[0] is not rows:
            self._kept = rows, cache(lambda n_rows: list(_kept_rows(rows, n_rows)))
        views, lists, kept = [], [], self._kept[1]
        for site in filter(self.taps.__contains__, values):
            whole, pieces = values[site], self._pieces[site]
            for number, own in kept(len(whole)):
                if isinstance(own, slice):
                    views.append(whole[own])
                    lists.append(pieces[number])
                else:  # Picking rows by a list copies them already.
                    pieces[number].append(whole[own])
        for own_pieces, copy in zip(lists, copies_of(views, rows.team), strict=True):
            own_pieces.append(copy)
        self._team = rows.team

    def fork(self, source: int, target: int) -> None:
        """Give a sequence the rows that another has so far."""
        for by_number in self._pieces.values():
            by_number[target] = [piece.copy() for piece in by_number[source]]

    def take(self, number: int, n_positions: int) -> dict[Site, Floats]:
        """One sequence's values, which are then forgotten. A pattern gets `n_positions` keys."""
        found = {}
        for site, by_number in self._pieces.items():
            pieces, op = by_number.pop(number, []), self._plan.at.get(site)
            if op is None and not pieces:
                raise EmberError(f"cannot capture {site}: the prompt has nothing for that encoder")
            if op is not None and (op.out.by_key or not pieces):
                found[site] = _padded(pieces, op.out.shape(n_positions), UNSEEN.get(site.stage, 0))
            else:
                found[site] = pieces[0] if len(pieces) == 1 else joined(pieces, self._team)
        return found


def _kept_rows(rows: PassRows, n_rows: int) -> Iterator[_KeptRows]:
    """Each span's number, and the rows that it captures of `n_rows`: all, or the chosen ones."""
    positions = _positions(rows, Extent.ALL if n_rows == len(rows.tokens) else Extent.CHOSEN)
    for branch, own in rows.by_branch(n_rows):
        for span in branch.spans:
            if span.captured is None:
                yield span.number, own
                continue
            wanted, each = set(span.captured), enumerate(positions[own].tolist(), own.start)
            kept = [row for row, position in each if position in wanted]
            yield span.number, own if len(kept) == own.stop - own.start else kept


def _padded(pieces: list[Floats], row_shape: tuple[int, ...], unseen: float) -> Floats:
    """Join pieces of [rows, heads, keys], padded with `unseen`: each pass had its own keys."""
    whole, first = np.full((sum(map(len, pieces)), *row_shape), unseen, np.float32), 0
    for piece in pieces:
        n_keys = min(piece.shape[-1], row_shape[-1])
        whole[first : first + len(piece), :, :n_keys] = piece[:, :, :n_keys]
        first += len(piece)
    return whole


class Hashing(Listener):
    def __init__(self, hashes: StepHashes) -> None:
        self._hashes, self.taps = hashes, frozenset(hashes.sites)

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        self._hashes.add(values)


class Tracing(Listener):
    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer

    def after_stop(self, rows: PassRows, look: Look, start_ns: int, values: Floats) -> None:
        if look.site != EMBEDDING:
            positions = _positions(rows, look.extent)
            self._writer.add_hook(look.site, rows.phase, positions, start_ns, values)

    def after_op(
        self, rows: PassRows, op: Op, extent: Extent, times: range, result: Floats | None
    ) -> None:
        self._writer.add_op(op, rows.phase, _positions(rows, extent), times, result)


def _positions(rows: PassRows, extent: Extent) -> Indices:
    positions = rows.rows.positions
    return positions if extent is Extent.ALL else positions[rows.rows.chosen]

"""Packs branches into forward passes, without padding."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from ember.backends.protocol import PASS_ROWS, Session
from ember.experiments.protocol import Event, Phase
from ember.levels import Team
from ember.plan.sites import Site
from ember.plan.values import Floats, Indices, Kept, Rows
from ember.runtime.spans import Branch, Span

_ENOUGH_ROWS = 64  # From this size on, a pass costs little more for each row than a full one.


class PassRows:
    """The rows of one pass: those of its branches, one after another.

    `rows` describes them to the backend, and `event` to experiments, who see `offset` added to the
    positions.
    """

    #: The threads that run the pass, once it has begun.
    team: Team | None = None

    def __init__(
        self, branches: list[Branch], phase: Phase, offset: int = 0, keep_state: bool = False
    ) -> None:
        self.branches, self.phase, self._offset = branches, phase, offset
        self._shown: dict[bool, list[Indices]] = {}
        self.tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        chosen: list[bool] = []
        continued: list[int] = []
        for branch in branches:
            span, own = branch.spans[0], branch.own
            self.tokens += span.tokens[own]
            chosen += span.chosen[own]
            positions += range(branch.start, branch.end)
            sequences += [span.sequence] * (branch.end - branch.start)
            if branch.children or (keep_state and not span.is_last):
                continued.append(span.sequence)
        table = np.array([self.tokens, positions, sequences], np.int32)
        self.rows = Rows(
            table[0], table[1], table[2], np.array(chosen), frozenset(continued), _kept(branches)
        )

    def _for_each_row(self, by_branch: list[int]) -> Indices:
        lengths = [branch.end - branch.start for branch in self.branches]
        return np.repeat(np.array(by_branch, np.int32), lengths)

    @cached_property
    def numbers(self) -> Indices:
        return self._for_each_row([branch.spans[0].number for branch in self.branches])

    @cached_property
    def _prompt_lengths(self) -> Indices | None:
        lengths = [branch.spans[0].prompt_length for branch in self.branches]
        known = [length for length in lengths if length is not None]
        return self._for_each_row(known) if len(known) == len(lengths) else None

    def _columns(self, all_rows: bool) -> list[Indices]:
        """What an event says of each row. Every stop of a pass asks for the same."""
        if all_rows not in self._shown:
            rows, lengths = self.rows, self._prompt_lengths
            columns = [rows.positions + self._offset, self.numbers, rows.tokens]
            columns += [] if lengths is None else [lengths]
            self._shown[all_rows] = columns if all_rows else [x[rows.chosen] for x in columns]
        return self._shown[all_rows]

    def event(self, site: Site, all_rows: bool) -> Event:
        """The event for all the rows, or for the chosen ones. Its arrays are new."""
        return Event(site, self.phase, *map(np.ndarray.copy, self._columns(all_rows)))

    def by_branch(self, n_rows: int) -> Iterator[tuple[Branch, slice]]:
        """Each branch with its slice of an array of `n_rows`: all the rows, or the chosen ones."""
        all_rows, first = n_rows == len(self.tokens), 0
        for branch in self.branches:
            own = branch.end - branch.start if all_rows else sum(branch.spans[0].chosen[branch.own])
            yield branch, slice(first, first + own)
            first += own

    def given(self, site: Site, all_rows: bool) -> list[Floats]:
        """The values that each branch's span supplies for a site, of all rows or the chosen."""
        parts = []
        for branch in self.branches:
            span, start = branch.spans[0], branch.start
            chosen = [True] if all_rows else span.chosen[branch.own]
            first = chosen.index(True) if any(chosen) else len(chosen)
            rows = span.given_rows(site, start + first, branch.end)
            parts.append(rows if all(chosen[first:]) else rows[chosen[first:]])
        return parts


def _kept(branches: list[Branch]) -> Kept | None:
    """The spans of one pass have their records on one tape."""
    if (first := branches[0].spans[0].kept) is None:
        return None
    starts = [kept.starts[x.start : x.end] for x in branches if (kept := x.spans[0].kept)]
    return Kept(first.memory, np.concatenate(starts))


def pack(
    roots: Iterable[Branch],
    *,
    whole: bool,
    most_branches: int = PASS_ROWS,
    most_rows: int | None = None,
    crowd: int = PASS_ROWS,
    roots_apart: bool = False,
) -> Iterator[list[Branch]]:
    """The branches of each pass. The caller must run a pass before it asks for the next.

    Unless branches must stay `whole`, those longer than `most_rows` are cut. Children run before
    further roots, so that few caches are alive at once. A pass never has more than `most_branches`,
    and once it has enough rows to be efficient, it takes no more than `crowd`. With `roots_apart`,
    branches from position 0 share no pass with others.
    """
    most_rows = min(PASS_ROWS, most_rows or PASS_ROWS)
    ready, later = deque[Branch](), iter(roots)
    while True:
        together: list[Branch] = []
        n_rows = 0
        while len(together) < most_branches and (len(together) < crowd or n_rows < _ENOUGH_ROWS):
            if (branch := ready.popleft() if ready else next(later, None)) is None:
                break
            if not whole and branch.end > (cut := branch.start + most_rows):
                branch = Branch(branch.spans, branch.start, cut, [branch._replace(start=cut)])
            n_rows += branch.end - branch.start
            is_apart = roots_apart and together and bool(branch.start) != bool(together[0].start)
            if is_apart or (together and n_rows > most_rows):
                ready.appendleft(branch)
                break
            together.append(branch)
        if not together:
            return
        yield together
        for branch in reversed(together):
            ready.extendleft(reversed(branch.children))


def hand_on(session: Session, branch: Branch) -> list[Span]:
    """After a branch has run, fork its cache for its other spans. Returns those that end here."""
    first, ended = branch.spans[0], [span for span in branch.spans if span.end == branch.end]
    for span in (*ended, *(child.spans[0] for child in branch.children)):
        if span is not first:
            session.fork(first.sequence, span.sequence)
    return ended

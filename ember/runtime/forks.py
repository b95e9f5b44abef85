"""The forks of prompts' caches on which a sweep's variants run."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from ember.backends.capacity import spare_memory
from ember.backends.protocol import Session
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span

_MOST_REWOUND = 64  # Snapshots of recurrent states, from which variants start.


class StartRows(NamedTuple):
    """A variant's `rows` at its start site, from position `first` on. None is the prompt's own."""

    site: Site
    first: int
    rows: Floats | None


@dataclass(eq=False)
class VariantSpan(Span):
    """A variant of a prompt, on a fork of the prompt's cache. `given` is the prompt's."""

    prompt: int = 0
    variant: int = 0
    change: StartRows = field(kw_only=True)

    @property
    def number(self) -> int:
        return self.prompt

    def given_rows(self, site: Site, start: int, end: int) -> Floats:
        at, first, rows = self.change
        if site != at or rows is None or end <= first:
            return super().given_rows(site, start, end)
        if start >= first:
            return rows[start - first : end - first]
        return np.concatenate([super().given_rows(site, start, first), rows[: end - first]])


class Forks:
    """Lends out forks of the prompts' caches, and reuses them: a new one has to copy a page."""

    def __init__(self, session: Session, n_prompts: int) -> None:
        self._session, self._n_sequences = session, n_prompts
        #: For each prompt's idle forks: how many of their first positions are still the prompt's.
        self._idle = defaultdict[int, dict[int, int]](dict)

    def take(self, prompt: int, n_positions: int) -> tuple[int, int]:
        """A sequence that holds the prompt's first `n_positions`, and that number of positions."""
        idle = self._idle[prompt]
        if idle:
            fork = max(idle, key=idle.__getitem__)
        else:
            fork = self._n_sequences
            self._n_sequences += 1
        if idle.pop(fork, 0) < n_positions:
            self._session.fork(prompt, fork)
        return fork, n_positions

    def give_back(self, span: VariantSpan) -> None:
        self._session.truncate(span.sequence, span.start + 1)  # Frees all its own pages but one.
        self._idle[span.prompt][span.sequence] = span.start


class RecurrentForks:
    """A fork of a recurrent state must start at a snapshot, so prompts are rewound to make some.

    Once those fill their share of memory, variants start at an earlier one, or at 0.
    """

    def __init__(self, sequences: Sequences, n_prompts: int) -> None:
        self._sequences, self._numbers = sequences, count(n_prompts)
        self._room = min(_MOST_REWOUND, spare_memory() // 4 // sequences.session.snapshots.n_bytes)
        #: For each prompt, its rewound forks by their length.
        self._rewound = defaultdict[int, dict[int, int]](dict)

    def take(self, prompt: int, n_positions: int) -> tuple[int, int]:
        """A sequence that holds at most the prompt's first `n_positions`, and how many it holds."""
        rewound, fork = self._rewound[prompt], next(self._numbers)
        start = max((length for length in rewound if length <= n_positions), default=0)
        if start < n_positions and self._room:
            self._room, start = self._room - 1, n_positions
            rewound[start] = next(self._numbers)
            self._sequences.fork(prompt, rewound[start])
            self._sequences.truncate(rewound[start], start)
            self._sequences.catch_up(rewound[start])
        if start:
            self._sequences.session.fork(rewound[start], fork)
        return fork, start

    def give_back(self, span: VariantSpan) -> None:
        self._sequences.session.truncate(span.sequence, 0)

"""Runs a media encoder, and puts its rows in the place of their tokens' embeddings."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ember.backends.protocol import Backend
from ember.backends.schedule import Look, Request
from ember.errors import EmberError
from ember.plan.plan import EncoderPlan, Plan
from ember.plan.sites import EMBEDDING, INPUT
from ember.plan.values import Floats
from ember.row_tokens import RowSource, RowToken
from ember.runtime.driver import Listener, forward
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span, alone


class Audience(NamedTuple):
    """The listeners of an encoder's sites, and the `number` of the sequence that they see."""

    listeners: Sequence[Listener] = ()
    number: int = 0
    #: How many rows each of the encoder's plans has read for that sequence so far.
    n_read: Counter[Plan] | None = None


class Encoder:
    def __init__(self, plan: EncoderPlan, backend_for: Callable[[Plan], Backend]) -> None:
        self.plan = plan
        self._backends = [backend_for(part) for _, part in plan.parts]

    def encode(self, pieces: Iterable[Floats], audience: Audience) -> Floats:
        """Each piece, a tile or 30 seconds, is one pass of each plan. Returns all their rows."""
        listeners, number, n_read = audience
        n_read = Counter() if n_read is None else n_read
        request = Request(
            stops=frozenset(site for each in listeners for site in each.stops),
            taps=frozenset(site for each in listeners for site in each.taps),
        )
        sessions, results = [backend.session() for backend in self._backends], []
        for values in pieces:
            for (rearrange, plan), session in zip(self.plan.parts, sessions, strict=True):
                given = np.ascontiguousarray(rearrange(values), np.float32)
                span = Span(number, 0, [0] * len(given), [True] * len(given), given={INPUT: given})
                # Hooks count a prompt's rows at a site through all its pieces, as a capture does.
                rows = PassRows([alone(span)], "prefill", offset=n_read[plan])
                n_read[plan] += len(given)
                values = forward(session, plan, request, rows, listeners)
            results.append(values.copy())
        return np.concatenate(results)


class EncodedRows(ABC):
    """A `RowSource` whose rows an encoder makes."""

    @abstractmethod
    def rows_heard_by(self, audience: Audience) -> Floats:
        """Run the encoder again with these listeners, and return its rows."""


class EmbeddingRows(Listener):
    """Writes the rows that a prompt's RowTokens stand for. `audience` hears the encoders."""

    def __init__(self, plan: Plan, audience: Sequence[Listener]) -> None:
        self._audience, self._refusal = audience, plan.lacking.get(EMBEDDING)
        self._rows: dict[tuple[RowSource, int], Floats] = {}
        self._n_read: dict[int, Counter[Plan]] = {}

    def begin_step(self, spans: Iterable[Span]) -> None:
        has_rows = any(RowToken in map(type, span.tokens) for span in spans)
        if has_rows and self._refusal:
            raise EmberError(self._refusal)
        self.stops = frozenset([EMBEDDING] if has_rows else [])

    def _rows_of(self, source: RowSource, number: int) -> Floats:
        if (source, number) not in self._rows:
            if self._audience and isinstance(source, EncodedRows):
                n_read = self._n_read.setdefault(number, Counter())
                rows = source.rows_heard_by(Audience(self._audience, number, n_read))
            else:
                rows = source.rows()
            self._rows[source, number] = rows
        return self._rows[source, number]

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site != EMBEDDING:
            return False
        for row, token in enumerate(rows.tokens):
            if isinstance(token, RowToken):
                held = self._rows_of(token.source, int(rows.numbers[row]))
                if held.shape[1] != values.shape[1] or token.index >= len(held):
                    raise EmberError(
                        "the prompt has embedding rows that were made for another model"
                    )
                values[row] = held[token.index]
        return True

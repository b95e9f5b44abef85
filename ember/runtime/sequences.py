"""A session, with the tokens that each of its sequences holds."""

from ember.backends.protocol import Backend
from ember.experiments.protocol import Phase
from ember.plan.values import Floats
from ember.runtime.call import Call
from ember.runtime.spans import Span


class Sequences:
    """Its callers have checked everything. A sequence with no tokens is not in `tokens`."""

    def __init__(self, backend: Backend, n_ctx: int) -> None:
        self.plan, self.session, self.n_ctx = backend.plan, backend.session(), n_ctx
        self.tokens: dict[int, list[int]] = {}
        self._highest = -1

    def length(self, sequence: int) -> int:
        return len(self.tokens.get(sequence, ()))

    def append(self, spans: list[Span], call: Call, phase: Phase) -> list[Floats]:
        """Each span must start where its sequence ends. On any error nothing is appended."""
        results = call.step(self.session, spans, phase, keep_state=True)
        for span in spans:
            self.extend(span.sequence, span.tokens)
        return results

    def extend(self, sequence: int, tokens: list[int]) -> None:
        """Note tokens that the session has taken in."""
        self.tokens.setdefault(sequence, []).extend(tokens)
        self._highest = max(self._highest, sequence)

    def fork(self, source: int, target: int) -> None:
        self.session.fork(source, target)
        self.extend(target, self.tokens[source])

    def highest(self) -> int:
        """The highest number in use. It is searched for only after that sequence was emptied."""
        if self._highest not in self.tokens:
            self._highest = max(self.tokens, default=-1)
        return self._highest

    def truncate(self, sequence: int, length: int) -> None:
        kept = self.tokens.pop(sequence, [])[:length]
        self.session.truncate(sequence, length)
        if kept:
            self.tokens[sequence] = kept

"""A session, with the tokens that each of its sequences holds.

A recurrent state cannot be cut back. So a sequence that is truncated, or whose step failed, may be
left with an earlier snapshot alone. Before it is next used, the tokens after that snapshot are read
again, with the rows that edits wrote the first time. That gives the same bits.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ember.backends.protocol import Backend
from ember.errors import EmberError
from ember.experiments.protocol import Phase
from ember.plan.plan import Plan
from ember.plan.values import Floats
from ember.row_tokens import shared_length
from ember.runtime.call import Call, lineup_for
from ember.runtime.edit_log import EditLog, Reapplying
from ember.runtime.marks import marks_of, n_alike
from ember.runtime.spans import Span, prompt_span

if TYPE_CHECKING:
    from ember.runtime.saved_cache import Saved

# Up to this many rows cost less to add to another pass than to run in a pass of their own.
_FEW_ROWS = 8


class Sequences:
    """`tokens` has the ids of each sequence that has any. Callers check the arguments."""

    def __init__(
        self, backend: Backend, n_ctx: int, *, is_reused: bool = False, plan: Plan | None = None
    ) -> None:
        """With `is_reused`, the sequences outlive a call, and note how each row was made.

        With `plan`, every call runs only that first part of the backend's own.
        """
        self.backend = backend
        self.plan, self.session, self.n_ctx = plan or backend.plan, backend.session(), n_ctx
        self.tokens: dict[int, list[int]] = {}
        self._marks: dict[int, list[int]] | None = {} if is_reused else None
        #: The generation that has sequence 0. Whatever else changes that sequence resets this.
        self.holder: Call | None = None
        self._highest = -1
        # Only a recurrent model ever reads tokens again, and so needs to know what edits wrote.
        self._log = EditLog() if self.plan.recurrences else None

    def length(self, sequence: int) -> int:
        return len(self.tokens.get(sequence, ()))

    def keep_for(self, prompt: list[int], call: Call) -> None:
        """Cut sequence 0 back to the rows that `call` would itself compute for this prompt."""
        if self._marks is None:
            return
        n_kept = 0
        if not call.needs_every_row:
            wanted = marks_of(call, prompt_span(0, prompt, "last"), "prefill")
            n_same = shared_length(self.tokens.get(0, []), prompt[:-1])
            n_kept = min(n_same, n_alike(self._marks.get(0, []), wanted))
        self.truncate(0, n_kept)
        self.holder, call.kept_tokens = call, prompt[:n_kept]

    def append(self, spans: list[Span], call: Call, phase: Phase) -> list[Floats]:
        """Each span must start where its sequence ends. On any error nothing is appended."""
        if call.kept_tokens is not None and self.holder is not call:
            raise EmberError("this stream's context was changed in the meantime: give each its own")
        marks = [] if self._marks is None else [marks_of(call, span, phase) for span in spans]
        to_run = spans
        if self._log is not None:
            to_run = [self._from_a_snapshot(span, call, self._log) for span in spans]
        results = call.step(self.session, to_run, phase, keep_state=True, witness=self._log)
        for span in spans:
            self._extend(span.sequence, span.tokens)
            if span.sequence == 0 and self.holder is not call:
                self.holder = None
        if self._marks is not None:
            for span, own in zip(spans, marks, strict=True):
                self._marks.setdefault(span.sequence, [])[span.start :] = own
        return results

    def _from_a_snapshot(self, span: Span, call: Call, log: EditLog) -> Span:
        """Make a span start where a snapshot of the recurrent states is.

        If only a few unedited rows lie between the last snapshot and the span, as after a wrong
        guess, the span is extended back over them. Otherwise they are read again first.
        """
        sequence = span.sequence
        log.reserve(sequence, span.start, span.end)
        if (start := self.session.snapshots.latest(sequence, span.start)) == span.start:
            return span
        if call.idle and span.start - start <= _FEW_ROWS and not any(log.of[sequence][start:]):
            again = list(map(int, self.tokens[sequence][start:]))
            chosen = [False] * len(again) + span.chosen
            return replace(span, start=start, tokens=again + span.tokens, chosen=chosen)
        self.catch_up(sequence)
        return span

    def catch_up(self, sequence: int) -> None:
        """Make sure that there is a snapshot at the sequence's end."""
        end = self.length(sequence)
        if self._log is None or (start := self.session.snapshots.latest(sequence, end)) == end:
            return
        tokens = list(map(int, self.tokens[sequence][start:]))  # Their rows are in the log.
        call = Call(self.plan, lineup_for(self.plan, None))
        call.listeners.append(Reapplying(self._log.of[sequence], range(start, end)))
        span = Span(sequence, start, tokens, [False] * len(tokens))
        call.step(self.session, [span], "prefill", keep_state=True)

    def _extend(self, sequence: int, tokens: list[int]) -> None:
        """Note tokens that the session has taken in."""
        self.tokens.setdefault(sequence, []).extend(tokens)
        self._highest = max(self._highest, sequence)

    def fork(self, source: int, target: int) -> None:
        self.session.fork(source, target)
        if self._log is not None:
            self._log.of[target] = list(self._log.of[source])
        if self._marks is not None:
            self._marks[target] = list(self._marks[source])
        self._extend(target, self.tokens[source])

    def highest(self) -> int:
        """The highest number in use. It is searched for only after that sequence was emptied."""
        if self._highest not in self.tokens:
            self._highest = max(self.tokens, default=-1)
        return self._highest

    def truncate(self, sequence: int, length: int) -> None:
        kept = self.tokens.pop(sequence, [])[:length]
        self.session.truncate(sequence, length)
        if self._log is not None:
            self._log.truncate(sequence, len(kept))
        if kept:
            self.tokens[sequence] = kept
        elif self._marks is not None:
            self._marks.pop(sequence, None)

    def read(self, sequence: int) -> Saved:
        self.catch_up(sequence)
        tokens = self.tokens[sequence]
        edits = [] if self._log is None else self._log.of[sequence][: len(tokens)]
        assert self._marks is not None
        marks = self._marks[sequence][: len(tokens)]
        from ember.runtime.saved_cache import Saved

        return Saved(tokens, self.session.read(sequence, len(tokens)), edits, marks)

    def write(self, sequence: int, saved: Saved) -> None:
        """The inverse of `read`, for an empty sequence."""
        self.session.write(sequence, len(saved.tokens), saved.states)
        if self._log is not None:
            self._log.of[sequence] = saved.edits
        assert self._marks is not None
        self._marks[sequence] = saved.marks
        self._extend(sequence, saved.tokens)

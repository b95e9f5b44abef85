"""The generation loop, for one prompt or many."""

import math
import time
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Self

import numpy as np

from ember.api.recording import Recording
from ember.api.results import Completion, Timings, captures_of
from ember.errors import warn
from ember.experiments.protocol import Outcome, Phase
from ember.plan.values import Floats
from ember.runtime.call import Call
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span, chosen_rows
from ember.text.continuation import Continuation

_TOGETHER = 64  # Prompts in flight. Each holds a cache and a row of logits.
_STATE_BYTES = 1 << 30  # Fewer fly if their recurrent states take more, but never under 8.


class Generation:
    """Continuation i is sequence i, which may already hold the first tokens of its prompt."""

    def __init__(self, sequences: Sequences, call: Call, continuations: list[Continuation]) -> None:
        self._sequences, self._call, self._continuations = sequences, call, continuations
        self._n_decodes = 0
        each = 2 * sequences.session.snapshots.n_bytes  # Before and after a step.
        self._together = min(_TOGETHER, max(8, _STATE_BYTES // max(each, 1)))

    def run(self) -> Iterator[str]:
        """Yields text as it is released."""
        self._call.lineup.begin([each.prompt for each in self._continuations])
        for numbers, phase in self._steps():
            spans = [self._next_span(number, phase) for number in numbers]
            started = time.perf_counter()
            results = self._sequences.append(spans, self._call, phase)
            seconds = time.perf_counter() - started
            self._n_decodes += phase == "decode"
            for span, logits in zip(spans, results, strict=True):
                yield from self._advance(span, logits, phase, seconds)
        self._finish()

    def _steps(self) -> Iterator[tuple[list[int], Phase]]:
        """The sequences of each step.

        New prompts are read once half of the places are free, so that decode steps stay full. If
        anything listens, they wait until all are free, as experiments expect.
        """
        continuations, running = self._continuations, list[int]()
        waiting = (number for number, each in enumerate(continuations) if not each.reason)
        most_before_refill = self._together // 2 if self._call.idle else 0
        while True:
            running = [number for number in running if not continuations[number].reason]
            has_room = len(running) <= most_before_refill
            if has_room and (new := list(islice(waiting, self._together - len(running)))):
                running += new
                yield new, "prefill"
            elif running:
                yield running, "decode"
            else:
                return

    def _next_span(self, number: int, phase: Phase) -> Span:
        """The tokens that the sequence has not read yet, and then any guesses."""
        continuation, start = self._continuations[number], self._sequences.length(number)
        known = continuation.history[start:]
        guessed = continuation.guess() if phase == "decode" and self._call.idle else []
        chosen = chosen_rows(len(known), "last") + [True] * len(guessed)
        return Span(number, start, known + guessed, chosen, len(continuation.prompt))

    def _advance(self, span: Span, rows: Floats, phase: Phase, seconds: float) -> Iterator[str]:
        """A row has the bits of a step of its own, as long as every guess before it was right."""
        continuation = self._continuations[span.sequence]
        n_read = len(span.tokens) - len(rows)
        if phase == "prefill":
            continuation.n_prefilled = len(span.tokens)
        for logits in rows:
            n_read += 1
            self._require_finite(logits, span, n_read, phase)
            continuation.seconds.append(seconds)
            seconds = 0.0  # Later rows came with the same pass.
            if piece := continuation.advance(logits):
                yield piece
            is_last_row = n_read == len(span.tokens)
            if (
                continuation.reason
                or is_last_row
                or span.tokens[n_read] != continuation.history[-1]
            ):
                break
        if continuation.reason and len(self._continuations) > 1:
            self._sequences.truncate(span.sequence, 0)
        elif n_read < len(span.tokens):
            self._sequences.truncate(span.sequence, span.start + n_read)

    def _require_finite(self, logits: Floats, span: Span, n_read: int, phase: Phase) -> None:
        if not math.isfinite(logits.max()):
            tokens, chosen = span.tokens[:n_read], chosen_rows(n_read, "last")
            read = Span(span.sequence, span.start, tokens, chosen, span.prompt_length)
            error = non_finite_error(self._sequences, read, self._call, phase)
            self._finish()  # What an observer saw is what explains this.
            raise error

    def _finish(self) -> None:
        n_prompt = sum(len(each.prompt) for each in self._continuations)
        n_generated = sum(len(each.tokens) for each in self._continuations)
        self._call.lineup.finish(Outcome(n_prompt, n_generated, self._n_decodes))

    def result(self, number: int, recording: Recording | None = None) -> Completion:
        done, manifest = self._continuations[number], None
        assert done.reason is not None
        if recording is not None:
            recording.note_generation(done.max_tokens, done.sampler, done.stops.stops)
            manifest = recording.finish(done.tokens, done.text, done.reason)
        prefill_seconds, *decode = done.seconds or [0.0]
        n_read = len(done.prompt) + len(decode) if done.seconds else 0
        scored = done.n_top is not None
        if shortfall := done.shortfall():
            warn(shortfall)
        return Completion(
            text=done.text,
            tokens=done.tokens,
            prompt_tokens=done.prompt,
            logprobs=np.array([score for score, _ in done.scores]) if scored else None,
            top_logprobs=[top for _, top in done.scores] if scored else None,
            timings=Timings(done.n_prefilled, prefill_seconds, len(decode), sum(decode)),
            stop_reason=done.reason,
            seed=done.sampler.seed,
            manifest=manifest,
            captures=captures_of(
                self._call.captures.take(number, n_read), self._call.plan.info.n_layers
            ),
            valid=not shortfall if done.is_constrained else None,
        )


class Stream(Iterator[str]):
    """Yields text as it is generated. Once exhausted, it holds the whole result in `completion`.

    Arguments are checked when it is made, and the work is done as it is read.
    """

    def __init__(
        self, generation: Generation, seed: int | None, recording: Recording | None
    ) -> None:
        self.completion: Completion | None = None
        #: The seed in use. None without a sampler.
        self.seed = seed

        # No reference to the stream itself, so that dropping it frees the cache at once.
        def pieces() -> Generator[str, None, Completion]:
            yield from generation.run()
            return generation.result(0, recording)

        self._pieces = pieces()

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop generating, and free the cache. An unfinished stream has no `completion`."""
        self._pieces.close()


def read_to_end(stream: Stream) -> Completion:
    for _ in stream:
        pass
    assert stream.completion is not None
    return stream.completion

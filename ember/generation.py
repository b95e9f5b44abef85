"""The generation loop, for one prompt or many."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember.audit.manifest import Manifest
from ember.errors import flag, whole_number
from ember.experiments.protocol import Outcome, Phase
from ember.recording import Recording
from ember.row_tokens import media_positions
from ember.runtime.backend import Floats
from ember.runtime.batch import Span, make_span
from ember.runtime.context import Context
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.hooks import Hooks
from ember.text.lookup import Lookup
from ember.text.probabilities import log_probabilities
from ember.text.sampling import Sampler, SamplerChain
from ember.text.stops import StopStrings
from ember.text.tokenizer import Tokenizer

StopReason = Literal["end_of_generation", "stop_string", "max_tokens", "context_full"]


@dataclass(frozen=True)
class Timings:
    """Time spent in forward passes. Of n tokens, the prefill gives one and decoding the rest."""

    prefill_tokens: int
    prefill_seconds: float
    decode_tokens: int
    decode_seconds: float


@dataclass(frozen=True, eq=False)
class Completion:
    """What was generated. Neither `text` nor `tokens` holds the end-of-generation token.

    `text` ends before a stop string, while `tokens` has the tokens that spelled it.
    With `logprobs=k`, each token has its log-probability under the model, before any sampler, in
    `logprobs`, and the k likeliest (id, log-probability) pairs in `top_logprobs`.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: NDArray[np.float64] | None
    top_logprobs: list[list[tuple[int, float]]] | None
    timings: Timings
    stop_reason: StopReason
    seed: int | None
    manifest: Manifest | None = field(repr=False)

    @property
    def media_positions(self) -> list[list[int]]:
        """The positions of the rows of each of the prompt's images, clips or arrays."""
        return media_positions(self.prompt_tokens)


class Settings(NamedTuple):
    """What a caller asked for, not yet checked."""

    max_tokens: int
    sampler: SamplerChain | None
    stop: str | Iterable[str]
    logprobs: int | None
    speculate: bool = False


class Continuation:
    """One prompt being continued: everything but the forward passes."""

    def __init__(
        self, prompt: list[int], settings: Settings, tokenizer: Tokenizer, context: Context
    ) -> None:
        self.prompt, self.history = prompt, list(prompt)
        self.max_tokens = whole_number("max_tokens", settings.max_tokens, 0)
        self.sampler = Sampler(settings.sampler)
        self.sampler._check_biases(context._plan.info.vocab_size)
        self.stops = StopStrings(settings.stop)
        self.passes: list[tuple[int, float]] = []  # tokens read, seconds
        n_top = settings.logprobs
        self._n_top = None if n_top is None else whole_number("logprobs", n_top, 0)
        self._end_ids, self._decoder = tokenizer.end_ids, tokenizer._decoder(after=prompt)
        self._n_ctx = context.n_ctx
        self._scores: list[tuple[float, list[tuple[int, float]]]] = []
        self._shown: list[str] = []
        self._lookup = Lookup() if flag("speculate", settings.speculate) else None
        self.reason = self._limit_reached()

    def guess(self) -> list[int]:
        """Tokens that may come next, short of the last that there is room for."""
        end = min(len(self.prompt) + self.max_tokens, self._n_ctx)
        return self._lookup.guess(self.history, end - len(self.history) - 1) if self._lookup else []

    def _limit_reached(self) -> StopReason | None:
        if len(self.history) - len(self.prompt) == self.max_tokens:
            return "max_tokens"
        return "context_full" if len(self.history) == self._n_ctx else None

    def advance(self, logits: Floats) -> str:
        """Choose the next token, and return whatever text that releases."""
        token, text = self.sampler._choose(logits, self.history), ""
        if token in self._end_ids:
            self.reason = "end_of_generation"
        else:
            self.history.append(token)
            if self._n_top is not None:
                self._scores.append(log_probabilities(logits, token, self._n_top))
            text, self.reason = self._decoder.feed(token), self._limit_reached()
        if self.reason:
            text += self._decoder.flush()
        self._shown.append(self.stops.feed(text, final=bool(self.reason)))
        if self.stops.found:
            self.reason = "stop_string"
        return self._shown[-1]

    def result(self, recording: Recording | None = None) -> Completion:
        assert self.reason is not None
        text, tokens, manifest = "".join(self._shown), self.history[len(self.prompt) :], None
        if recording is not None:
            recording.note_generation(self.max_tokens, self.sampler, self.stops.stops)
            manifest = recording.finish(tokens, text, self.reason)
        prefill, *decode = self.passes or [(0, 0.0)]
        scored = self._n_top is not None
        return Completion(
            text=text,
            tokens=tokens,
            prompt_tokens=self.prompt,
            logprobs=np.array([score for score, _ in self._scores]) if scored else None,
            top_logprobs=[top for _, top in self._scores] if scored else None,
            timings=Timings(*prefill, len(decode), sum(seconds for _, seconds in decode)),
            stop_reason=self.reason,
            seed=self.sampler.seed,
            manifest=manifest,
        )


_TOGETHER = 64  # Prompts in flight. Each holds a cache and a row of logits.


def _next_span(context: Context, sequence: int, continuation: Continuation, guessing: bool) -> Span:
    start = context._length(sequence)
    known, guessed = continuation.history[start:], continuation.guess() if guessing else []
    return Span(
        sequence, start, known + guessed, [False] * len(known[1:]) + [True] * (len(guessed) + 1)
    )


def _turns(
    continuations: list[Continuation], refilling: bool
) -> Iterator[tuple[dict[int, Continuation], Phase]]:
    """The sequences of each step. New prompts are read once half of the places are free, so that
    decode steps stay full. Without `refilling` they wait for all, as experiments expect."""
    waiting = ((i, each) for i, each in enumerate(continuations) if not each.reason)
    running: dict[int, Continuation] = {}
    while True:
        running = {i: each for i, each in running.items() if not each.reason}
        has_room = len(running) <= (_TOGETHER // 2 if refilling else 0)
        if has_room and (new := dict(islice(waiting, _TOGETHER - len(running)))):
            running |= new
            yield new, "prefill"
        elif running:
            yield running, "decode"
        else:
            return


def generate(context: Context, hooks: Hooks, continuations: list[Continuation]) -> Iterator[str]:
    """Continuation i is sequence i, which may already hold a part of its prompt. Yields text."""
    hooks.before_prefill([each.prompt for each in continuations])
    n_decodes, n_prompt = 0, sum(len(each.prompt) for each in continuations)

    def finish() -> None:
        n_generated = sum(len(each.history) for each in continuations) - n_prompt
        hooks.finish(Outcome(n_prompt, n_generated, n_decodes))

    for group, phase in _turns(continuations, refilling=hooks.idle):
        guessing = phase == "decode" and hooks.idle
        spans = [_next_span(context, i, each, guessing) for i, each in group.items()]
        started = time.perf_counter()
        results = context._append(spans, hooks, phase)
        seconds, n_decodes = time.perf_counter() - started, n_decodes + (phase == "decode")
        for span, each, rows in zip(spans, group.values(), results, strict=True):
            # A row has the bits of a step of its own, if every guess before it was right.
            n_known = len(span.tokens) - len(rows) + 1
            for n_read, logits in enumerate(rows, n_known):
                if not math.isfinite(logits.max()):
                    read = make_span(span.sequence, span.start, span.tokens[:n_read], "last")
                    error = non_finite_error(context, read, hooks, phase)
                    finish()  # What an observer saw is what explains this.
                    raise error
                each.passes.append((n_known, seconds) if n_read == n_known else (1, 0.0))
                if piece := each.advance(logits):
                    yield piece
                if each.reason or span.tokens[n_read : n_read + 1] != each.history[-1:]:
                    break
            if each.reason and len(continuations) > 1:
                context.clear(span.sequence)
            elif n_read < len(span.tokens):
                context.truncate(span.start + n_read, span.sequence)
    finish()


class Stream(Iterator[str]):
    """Yields text as it is generated. Once exhausted, it holds the whole result in `completion`.

    Arguments are checked when it is made, and the work is done as it is read.
    """

    def __init__(
        self,
        context: Context,
        hooks: Hooks,
        continuation: Continuation,
        recording: Recording | None,
    ) -> None:
        self.completion: Completion | None = None
        #: The seed in use. None without a sampler.
        self.seed = continuation.sampler.seed

        # No reference to the stream itself, so that dropping it frees the cache at once.
        def pieces() -> Generator[str, None, Completion]:
            yield from generate(context, hooks, [continuation])
            return continuation.result(recording)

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

    def _finished(self) -> Completion:
        for _ in self:
            pass
        assert self.completion is not None
        return self.completion

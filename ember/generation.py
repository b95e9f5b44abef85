"""The generation loop behind `Model.complete` and `Model.stream`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ember.audit.manifest import Manifest
from ember.errors import whole_number
from ember.experiments.protocol import Outcome
from ember.recording import Recording
from ember.runtime.backend import Backend
from ember.runtime.context import Context
from ember.runtime.hooks import Hooks
from ember.text.sampling import Sampler, log_probabilities
from ember.text.stops import StopStrings
from ember.text.tokenizer import Tokenizer

StopReason = Literal["end_of_generation", "stop_string", "max_tokens", "context_full"]


@dataclass(frozen=True)
class Timings:
    """Time spent in forward passes. n tokens take one prefill and n - 1 decode passes."""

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


class Stream(Iterator[str]):
    """Yields text as it is generated. Once exhausted, it holds the whole result in `completion`.

    Arguments are checked when it is made, and the work is done as it is read.
    """

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        stops: StopStrings,
        logprobs: int | None,
        hooks: Hooks,
        recording: Recording | None,
    ) -> None:
        self.completion: Completion | None = None
        self._context = Context(backend, None)
        self._tokenizer = tokenizer
        self._decoder = tokenizer._decoder(after=prompt)
        self._prompt = prompt
        self._max_tokens = whole_number("max_tokens", max_tokens, 0)
        self._sampler = sampler
        self._stops = stops
        self._n_top = None if logprobs is None else whole_number("logprobs", logprobs, 0)
        self._hooks = hooks
        self._recording = recording
        self._history = list(prompt)
        self._scores: list[tuple[float, list[tuple[int, float]]]] = []
        self._pass_seconds: list[float] = []
        self._pieces = self._generate()

    @property
    def seed(self) -> int | None:
        """The seed in use. None without a sampler."""
        return self._sampler.seed

    def __next__(self) -> str:
        return next(self._pieces)

    def _generate(self) -> Iterator[str]:
        shown = []
        while not (reason := self._limit_reached()):
            token = self._next_token()
            if token is None:
                break
            if piece := self._stops.feed(self._decoder.feed(token)):
                shown.append(piece)
                yield piece
        if piece := self._stops.feed(self._decoder.flush(), final=True):
            shown.append(piece)
            yield piece
        self._finish("".join(shown), reason or "end_of_generation")

    def _limit_reached(self) -> StopReason | None:
        if self._stops.found:
            return "stop_string"
        if len(self._history) - len(self._prompt) == self._max_tokens:
            return "max_tokens"
        return "context_full" if len(self._history) == self._context.n_ctx else None

    def _next_token(self) -> int | None:
        """Run one pass and choose a token. None if it ends generation."""
        unread = self._history[-1:] if self._pass_seconds else self._prompt
        started = time.perf_counter()
        logits = self._context._append(unread, "last", self._hooks)[0]
        self._pass_seconds.append(time.perf_counter() - started)
        token = self._sampler.choose(logits, self._history)
        if token in self._tokenizer.end_ids:
            return None
        self._history.append(token)
        if self._n_top is not None:
            self._scores.append(log_probabilities(logits, token, self._n_top))
        return token

    def _finish(self, text: str, reason: StopReason) -> None:
        tokens = self._history[len(self._prompt) :]
        prefill, decode = self._pass_seconds[:1], self._pass_seconds[1:]
        scored = self._n_top is not None
        self._hooks.finish(Outcome(len(self._prompt), len(tokens), len(decode)))
        manifest = None
        if self._recording is not None:
            self._recording.note_generation(self._max_tokens, self._sampler, self._stops.stops)
            manifest = self._recording.finish(tokens, text, reason)
        self.completion = Completion(
            text=text,
            tokens=tokens,
            prompt_tokens=self._prompt,
            logprobs=np.array([score for score, _ in self._scores]) if scored else None,
            top_logprobs=[top for _, top in self._scores] if scored else None,
            timings=Timings(
                len(prefill) * len(self._prompt), sum(prefill), len(decode), sum(decode)
            ),
            stop_reason=reason,
            seed=self.seed,
            manifest=manifest,
        )

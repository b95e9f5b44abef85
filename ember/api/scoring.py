"""How likely a model finds given tokens."""

import math
from collections.abc import Iterator

import numpy as np

from ember.api.results import Score, captures_of
from ember.errors import EmberError, whole_number
from ember.experiments.protocol import Outcome
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.runtime.call import Call
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span
from ember.text.probabilities import log_probabilities

_LOGIT_ROWS = 64  # held at once: 67 MB for the largest vocabularies


class Scored:
    """A text whose tokens from `start` on are scored, one row of logits at a time."""

    def __init__(self, tokens: list[int], start: int, has_continuation: bool) -> None:
        if start == 0 and len(tokens) > 1:
            raise EmberError(
                "the very first token belongs to the continuation, so nothing predicts it: "
                "begin the prompt with more text, or with the model's BOS"
            )
        if not 0 < start < len(tokens):
            raise EmberError(
                "there is nothing to score: it takes one token to read and one to predict"
            )
        self.tokens, self.start = tokens, start
        self.prompt_length = start if has_continuation else len(tokens)
        self._logprobs: list[float] = []
        self._ranks: list[int] = []

    def span(self, sequence: int, first: int, at: int, stop: int) -> Span:
        """The span of the tokens `at` to `stop` - 1, in a window that starts at token `first`.

        The rows whose next token is not yet scored get logits.
        """
        counted = self.start - 1 + len(self._ranks)
        chosen = [i >= counted for i in range(at, stop)]
        return Span(sequence, at - first, self.tokens[at:stop], chosen, self.prompt_length - first)

    def add(self, rows: Floats) -> bool:
        """Returns False at a row that is not finite."""
        for logits in rows:
            if not math.isfinite(logits.max()):
                return False
            token = self.tokens[self.start + len(self._ranks)]
            self._logprobs.append(log_probabilities(logits, token, 0)[0])
            better = np.count_nonzero(logits > logits[token])
            self._ranks.append(int(1 + better + np.count_nonzero(logits[:token] == logits[token])))
        return True

    def result(self, captures: dict[Site, Floats]) -> Score:
        logprobs, ranks = np.array(self._logprobs), np.array(self._ranks, np.int64)
        return Score(self.tokens, self.start, logprobs, ranks, captures)


def _windows(n_inputs: int, start: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(first input, first input whose prediction counts, end) for each window with any."""
    done, first = start - 1, 0
    while done < n_inputs:
        if (end := min(first + window, n_inputs)) > done:
            yield first, done, end
            done = end
        first += stride


def _checked_windows(
    text: Scored, n_ctx: int, window: int | None, stride: int | None
) -> list[tuple[int, int, int]]:
    n_inputs = len(text.tokens) - 1
    if window is None and (stride is not None or n_inputs > n_ctx):
        problem = "a stride was given" if stride else f"{len(text.tokens)} tokens do not fit"
        raise EmberError(f"{problem}: give a window, up to the context of {n_ctx}")
    window = n_inputs if window is None else whole_number("window", window, 1)
    stride = window if stride is None else whole_number("stride", stride, 1)
    if not stride <= window <= n_ctx:
        raise EmberError(
            f"the stride ({stride}) must not exceed the window ({window}), "
            f"nor that the context ({n_ctx})"
        )
    return list(_windows(n_inputs, text.start, window, stride))


def score_text(
    sequences: Sequences, call: Call, text: Scored, window: int | None, stride: int | None
) -> Score:
    """Each token is predicted once, and captured once, in the first window that reaches it."""
    windows = _checked_windows(text, sequences.n_ctx, window, stride)
    by_key = [site for site in call.captures.sites if site.stage in ("scores", "pattern")]
    if by_key and len(windows) > 1:
        raise EmberError(f"cannot capture {by_key[0]} in several windows, which have other keys")
    if call.captures.sites and windows[0][0]:
        raise EmberError("cannot capture here: the prompt's first tokens are in no window")
    call.lineup.begin([text.tokens])
    for first, counted, end in windows:
        sequences.truncate(0, 0)
        at = first
        while at < end:
            stop = min(max(at, counted) + _LOGIT_ROWS, end)
            span = text.span(0, first, at, stop)
            span.captured = range(counted - first, end - first) if first else None
            [rows] = sequences.append([span], call, "prefill")
            if not text.add(rows):
                raise non_finite_error(sequences, span, call, "prefill")
            at = stop
    call.lineup.finish(Outcome(len(text.tokens), 0, 0))
    captured = call.captures.take(0, len(text.tokens) - 1)
    return text.result(captures_of(captured, call.plan.info.n_layers))


def score_texts(sequences: Sequences, call: Call, texts: list[Scored]) -> list[Score]:
    """In shared passes. Logits are scored as they come, so that few are held."""
    spans = []
    for number, text in enumerate(texts):
        if len(text.tokens) - 1 > sequences.n_ctx:
            raise EmberError(
                f"the {len(text.tokens)} tokens of prompt {number} do not fit the context of "
                f"{sequences.n_ctx}: score it by itself, with a window"
            )
        spans.append(text.span(number, 0, 0, len(text.tokens) - 1))
    broken: list[Span] = []

    def consume(span: Span, rows: Floats) -> None:
        if span not in broken and not texts[span.sequence].add(rows):
            broken.append(span)

    call.lineup.begin([text.tokens for text in texts])
    call.step(sequences.session, spans, "prefill", keep_state=False, consume=consume)
    if broken:
        error = non_finite_error(sequences, broken[0], call, "prefill")
        raise EmberError(f"prompt {broken[0].sequence}: {error}")
    call.lineup.finish(Outcome(sum(len(text.tokens) for text in texts), 0, 0))
    n_layers = call.plan.info.n_layers
    return [
        text.result(captures_of(call.captures.take(number, len(text.tokens) - 1), n_layers))
        for number, text in enumerate(texts)
    ]

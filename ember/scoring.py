"""How likely a model finds given tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, whole_number
from ember.experiments.protocol import Outcome
from ember.runtime.batch import Span
from ember.runtime.context import Context
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.hooks import Hooks
from ember.text.probabilities import exp, log_probabilities

_LOGIT_ROWS = 64  # held at once: 67 MB for the largest vocabularies


@dataclass(frozen=True, eq=False)
class Score:
    """`logprobs` and `ranks` are of `tokens[start:]`. The model's best token has rank 1."""

    tokens: list[int]
    start: int
    logprobs: NDArray[np.float64]
    ranks: NDArray[np.int64]

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def perplexity(self) -> float:
        return exp(-self.total / len(self.logprobs))


def _windows(n_inputs: int, start: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(first input, first input whose prediction counts, end) for each window with any."""
    done, first = start - 1, 0
    while done < n_inputs:
        if (end := min(first + window, n_inputs)) > done:
            yield first, done, end
            done = end
        first += stride


def score_tokens(
    context: Context,
    hooks: Hooks,
    tokens: list[int],
    start: int,
    window: int | None,
    stride: int | None,
) -> Score:
    """Each token from `start` on is predicted once, in the first window that reaches it."""
    if start == 0 and len(tokens) > 1:
        raise EmberError(
            "the very first token belongs to the continuation, so nothing predicts it: "
            "begin the prompt with more text, or with the model's BOS"
        )
    if not 0 < start < len(tokens):
        raise EmberError("there is nothing to score: it takes one token to read and one to predict")
    n_inputs = len(tokens) - 1
    if window is None and (stride is not None or n_inputs > context.n_ctx):
        problem = "a stride was given" if stride is not None else f"{len(tokens)} tokens do not fit"
        raise EmberError(f"{problem}: give a window, up to the context of {context.n_ctx}")
    window = n_inputs if window is None else whole_number("window", window, 1)
    stride = window if stride is None else whole_number("stride", stride, 1)
    if not stride <= window <= context.n_ctx:
        raise EmberError(
            f"the stride ({stride}) must not exceed the window ({window}), "
            f"nor that the context ({context.n_ctx})"
        )
    windows = list(_windows(n_inputs, start, window, stride))
    hooks.before_prefill([tokens])
    logprobs, ranks = [], []
    for first, counted, end in windows:
        context.clear()
        at = first
        while at < end:
            stop = min(max(at, counted) + _LOGIT_ROWS, end)
            span = Span(0, at - first, tokens[at:stop], [i >= counted for i in range(at, stop)])
            [rows] = context._append([span], hooks, "prefill")
            for logits, token in zip(rows, tokens[stop + 1 - len(rows) : stop + 1], strict=True):
                if not math.isfinite(logits.max()):
                    raise non_finite_error(context, span, hooks, "prefill")
                logprobs.append(log_probabilities(logits, token, 0)[0])
                better = np.count_nonzero(logits > logits[token])
                ranks.append(1 + better + np.count_nonzero(logits[:token] == logits[token]))
            at = stop
    hooks.finish(Outcome(len(tokens), 0, 0))
    return Score(tokens, start, np.array(logprobs), np.array(ranks, np.int64))

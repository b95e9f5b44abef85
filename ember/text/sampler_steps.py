"""The steps that a sampler chain can hold. Each narrows or reweighs the candidates."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ember.errors import EmberError
from ember.text.candidates import Candidates


class Temperature(NamedTuple):
    value: float

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.value == 0:
            return candidates.best(1)
        with np.errstate(all="ignore"):
            if np.isfinite((scaled := candidates.logits / self.value).max()):
                return Candidates(candidates.ids, scaled)
        return candidates.best(1)


class TopK(NamedTuple):
    k: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        return candidates.best(self.k)


class TopP(NamedTuple):
    p: float
    min_keep: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.p == 1:
            return candidates
        kept = candidates.nucleus(self.p)
        return kept if len(kept.logits) >= self.min_keep else candidates.best(self.min_keep)


class MinP(NamedTuple):
    p: float
    min_keep: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        floor = candidates.logits.max() + math.log(self.p) if self.p else -math.inf
        kept = candidates.at_least(floor)
        return kept if len(kept.logits) >= self.min_keep else candidates.best(self.min_keep)


class Penalties(NamedTuple):
    last_n: int
    repeat: float
    frequency: float
    presence: float

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        logits = candidates.logits.copy()
        for token, count in Counter(history[max(0, len(history) - self.last_n) :]).items():
            if (at := candidates.index_of(token)) is not None:
                logit = float(logits[at])
                logit = logit / self.repeat if logit > 0 else logit * self.repeat
                logits[at] = _clamped(logit - count * self.frequency - self.presence)
        return Candidates(candidates.ids, logits)


class LogitBias(NamedTuple):
    biases: list[list[Any]]  # [id, bias]. None rules the token out: JSON has no minus infinity.

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        logits = candidates.logits.copy()
        for token, bias in self.biases:
            if (at := candidates.index_of(token)) is not None:
                logits[at] = -math.inf if bias is None else _clamped(float(logits[at]) + bias)
        if logits.max() == -math.inf:
            raise EmberError("the logit bias rules out every token that is left")
        return Candidates(candidates.ids, logits)


def _clamped(logit: float) -> float:
    """Within float32, unless the token was ruled out."""
    return logit if logit == -math.inf else min(max(logit, -3e38), 3e38)

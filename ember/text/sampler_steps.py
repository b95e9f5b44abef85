"""The steps that a sampler chain can hold, and their form for _sampler.pyx, which runs them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.tensors import Doubles, Floats
from ember.levels import Team, choose_level, compiled

_MOST = 1 << 62  # A count that is larger acts as this one does.


@cache
def _kernels() -> Any:
    return compiled("sampler", choose_level())


class Filter(NamedTuple):
    """`pairs` is [size, 2]: ids, each with its occurrences or its bias."""

    kind: int
    value: float = 0
    size: int = 0
    pairs: Doubles | None = None
    frequency: float = 0
    presence: float = 0


def _of_pairs(kind: int, pairs: Iterable[tuple[int, float]]) -> Filter:
    table = np.array(list(pairs), np.float64)
    return Filter(kind, size=len(table), pairs=table)


class Temperature(NamedTuple):
    value: float

    def filter(self, history: Sequence[int]) -> Filter:
        return Filter(_kernels().Kind.TEMPERATURE, self.value)


class TopK(NamedTuple):
    k: int

    def filter(self, history: Sequence[int]) -> Filter:
        return Filter(_kernels().Kind.TOP_K, size=min(self.k, _MOST))


class TopP(NamedTuple):
    p: float
    min_keep: int

    def filter(self, history: Sequence[int]) -> Filter:
        return Filter(_kernels().Kind.TOP_P, self.p, min(self.min_keep, _MOST))


class MinP(NamedTuple):
    p: float
    min_keep: int

    def filter(self, history: Sequence[int]) -> Filter:
        return Filter(_kernels().Kind.MIN_P, self.p, min(self.min_keep, _MOST))


class Penalties(NamedTuple):
    last_n: int
    repeat: float
    frequency: float
    presence: float

    def filter(self, history: Sequence[int]) -> Filter:
        counts = Counter(history[max(0, len(history) - self.last_n) :])
        return _of_pairs(_kernels().Kind.PENALTIES, counts.items())._replace(
            value=self.repeat, frequency=self.frequency, presence=self.presence
        )


class LogitBias(NamedTuple):
    biases: list[list[Any]]  # [id, bias]. None rules the token out: JSON has no minus infinity.

    def filter(self, history: Sequence[int]) -> Filter:
        pairs = ((token, -math.inf if bias is None else bias) for token, bias in self.biases)
        return _of_pairs(_kernels().Kind.BIAS, pairs)


class Draw(NamedTuple):
    """The token at which the running total of probability passes `uniform`, after the `filters`.

    Without filters, it is the best one. `ids` rise, and are None for the whole vocabulary.
    """

    logits: Floats
    ids: NDArray[np.int32] | None
    filters: list[Filter] | None
    uniform: float


def draw_tokens(draws: list[Draw], team: Team | None = None) -> list[int | None]:
    """The token that each row gives, or None for a row whose largest logit is not finite."""
    failure, tokens = _kernels().Failure, _kernels().draw(draws, team)
    if failure.RULED_OUT in tokens:
        raise EmberError("the logit bias or a penalty rules out every token that is left")
    return [None if token < 0 else token for token in tokens]

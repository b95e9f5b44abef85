"""Chooses the next token from logits."""

from __future__ import annotations

import math
import random
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, one_of, whole_number


class Candidates(NamedTuple):
    """The tokens still in the running, by rising id, so that the lowest id wins every tie."""

    ids: NDArray[np.intp]
    logits: NDArray[np.float64]

    def probabilities(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.exp(self.logits - self.logits.max())
        return weights / float(weights.sum())

    def best(self, count: int) -> Candidates:
        if count >= len(self.ids):
            return self
        threshold = np.partition(self.logits, -count)[-count]
        keep = self.logits > threshold
        keep[np.flatnonzero(self.logits == threshold)[: count - np.count_nonzero(keep)]] = True
        return Candidates(self.ids[keep], self.logits[keep])


@dataclass(frozen=True)
class _Temperature:
    value: float

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.value == 0:
            return candidates.best(1)
        with np.errstate(over="ignore"):
            if np.isfinite((scaled := candidates.logits / self.value).max()):
                return Candidates(candidates.ids, scaled)
        return candidates.best(1)


@dataclass(frozen=True)
class _TopK:
    k: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        return candidates.best(self.k)


@dataclass(frozen=True)
class _TopP:
    p: float
    min_keep: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.p == 1:
            return candidates
        mass = np.cumsum(np.sort(candidates.probabilities())[::-1])
        return candidates.best(max(int(np.searchsorted(mass, self.p)) + 1, self.min_keep))


@dataclass(frozen=True)
class _MinP:
    p: float
    min_keep: int

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        floor = candidates.logits.max() + math.log(self.p) if self.p else -math.inf
        count = int(np.count_nonzero(candidates.logits >= floor))
        return candidates.best(max(count, self.min_keep))


@dataclass(frozen=True)
class _Penalties:
    last_n: int
    repeat: float
    frequency: float
    presence: float

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        ids, logits = candidates.ids, candidates.logits.copy()
        for token, count in Counter(history[max(0, len(history) - self.last_n) :]).items():
            at = int(np.searchsorted(ids, token))
            if at < len(ids) and ids[at] == token:
                logit = logits[at] / self.repeat if logits[at] > 0 else logits[at] * self.repeat
                logits[at] = logit - count * self.frequency - self.presence
        return Candidates(ids, logits)


_Step = _Temperature | _TopK | _TopP | _MinP | _Penalties
# Each step's fields are named as the arguments of the method that adds it.
_METHODS = {
    _Temperature: "temperature",
    _TopK: "top_k",
    _TopP: "top_p",
    _MinP: "min_p",
    _Penalties: "penalties",
}


def _number(name: str, value: object, rule: str, holds: Callable[[float], bool]) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not holds(float(value)):
        raise EmberError(f"{name} must be {rule}, not {value!r}")
    return float(value)


class SamplerChain:
    """Filters applied in the order written, then one draw from what is left.

    Each method returns a new chain. A chain keeps no state: every call that uses it starts from
    `seed`, or from a fresh seed, which the call reports.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        self._steps: tuple[_Step, ...] = ()

    def _then(self, step: _Step) -> SamplerChain:
        chain = SamplerChain(self.seed)
        chain._steps = (*self._steps, step)
        return chain

    def temperature(self, value: float) -> SamplerChain:
        """Divide the logits by `value`. 0 keeps only the best token."""
        return self._then(
            _Temperature(_number("temperature", value, "0 or more", lambda t: t >= 0))
        )

    def top_k(self, k: int) -> SamplerChain:
        """Keep the `k` best tokens."""
        return self._then(_TopK(whole_number("top-k", k, 1)))

    def top_p(self, p: float, min_keep: int = 1) -> SamplerChain:
        """Keep the fewest best tokens whose probabilities reach `p`."""
        p = _number("top-p", p, "above 0 and at most 1", lambda p: 0 < p <= 1)
        return self._then(_TopP(p, whole_number("min_keep", min_keep, 0)))

    def min_p(self, p: float, min_keep: int = 1) -> SamplerChain:
        """Keep the tokens that are at least `p` times as likely as the best."""
        p = _number("min-p", p, "from 0 to 1", lambda p: 0 <= p <= 1)
        return self._then(_MinP(p, whole_number("min_keep", min_keep, 0)))

    def penalties(
        self, last_n: int = 64, repeat: float = 1.0, frequency: float = 0.0, presence: float = 0.0
    ) -> SamplerChain:
        """Discourage the last `last_n` tokens, the prompt's included.

        A positive logit is divided by `repeat` and any other multiplied by it. Then `frequency`
        is subtracted for each occurrence, and `presence` once.
        """
        return self._then(
            _Penalties(
                whole_number("last_n", last_n, 0),
                _number("the repeat penalty", repeat, "above 0", lambda r: r > 0),
                _number("the frequency penalty", frequency, "a finite number", math.isfinite),
                _number("the presence penalty", presence, "a finite number", math.isfinite),
            )
        )


def describe_chain(chain: SamplerChain) -> list[dict[str, Any]]:
    """The steps as data, for a manifest."""
    return [{"step": _METHODS[type(step)], **asdict(step)} for step in chain._steps]


def rebuild_chain(steps: list[dict[str, Any]], seed: int) -> SamplerChain:
    """The inverse of `describe_chain`."""
    chain = SamplerChain(seed)
    for step in steps:
        one_of("a sampler step", step["step"], tuple(_METHODS.values()))
        try:
            chain = getattr(chain, step["step"])(**{k: v for k, v in step.items() if k != "step"})
        except TypeError as error:
            raise EmberError(str(error)) from error
    return chain


class Sampler:
    """A chain in use by one sequence. With no chain it is greedy, and `seed` is None."""

    def __init__(self, chain: SamplerChain | None) -> None:
        if chain is not None and not isinstance(chain, SamplerChain):
            raise EmberError(f"sampler must be an ember.SamplerChain or None, not {chain!r}")
        self.chain = chain
        self.seed = None
        if chain is not None:
            self.seed = secrets.randbits(32) if chain.seed is None else chain.seed
        # Python promises that random() gives the same numbers for a seed in every version.
        self._random = random.Random(self.seed)

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """Minus infinity rules a token out. Any other logit that is not finite is an error."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise EmberError(f"cannot choose a token: the logits hold {logits[best]}")
        if self.chain is None:
            return best
        candidates = Candidates(np.arange(len(logits)), logits.astype(np.float64))
        for step in self.chain._steps:
            candidates = step(candidates, history)
        mass = np.cumsum(candidates.probabilities())
        return int(candidates.ids[np.searchsorted(mass, self._random.random() * mass[-1], "right")])


def log_probabilities(
    logits: NDArray[np.float32], token: int, n_top: int
) -> tuple[float, list[tuple[int, float]]]:
    """The model's own log-probability of `token`, and its `n_top` best (id, log-probability)."""
    shifted = logits.astype(np.float64) - logits.max()
    shifted -= math.log(np.exp(shifted).sum())
    top: list[tuple[int, float]] = []
    if n_top:
        ids, values = Candidates(np.arange(len(logits)), shifted).best(n_top)
        top = sorted(zip(ids.tolist(), values.tolist(), strict=True), key=lambda pair: -pair[1])
    return float(shifted[token]), top

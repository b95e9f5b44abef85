"""Probabilities from a row of logits, in float64, with the same bits on every CPU.

The exp and log of NumPy and of the C library vary with the CPU in their last bits. Sums and
products do not, and nor does the decimal module, so only those are used here.
"""

import decimal
import math
from functools import cache
from itertools import accumulate, repeat

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Doubles
from ember.text.candidates import Candidates

# The table of exp has this many entries for each unit of x. Four terms of the Taylor series then
# reach float64's precision between two entries.
_STEPS = 256
_LOWEST = -746  # Its exp is 0.
_BLOCK = 8192  # values at once, which stay in the CPU's cache


def _decimals() -> decimal.Context:
    return decimal.Context(24, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[])


def exp(x: float) -> float:
    return float(_decimals().exp(decimal.Decimal.from_float(x)))


def _log(x: float) -> float:
    return float(_decimals().ln(decimal.Decimal.from_float(x)))


@cache
def _table() -> Doubles:
    """exp(-i / _STEPS) at i."""

    def powers(exponent: float, count: int) -> list[float]:
        context = _decimals()
        factors = repeat(context.exp(decimal.Decimal.from_float(exponent)), count - 1)
        return list(map(float, accumulate(factors, context.multiply, initial=decimal.Decimal(1))))

    with np.errstate(under="ignore"):
        return np.outer(powers(-1, 1 - _LOWEST), powers(-1 / _STEPS, _STEPS)).ravel()


def _exp_below_zero(x: Doubles) -> Doubles:
    """exp(x) for x <= 0, within a few units of the last place. A NaN stays a NaN."""
    rest = np.maximum(x, _LOWEST)
    rest *= -_STEPS
    whole = np.rint(rest)
    rest -= whole
    series = rest * (1 / 24 / _STEPS**4)
    for factor in (-1 / 6 / _STEPS**3, 1 / 2 / _STEPS**2, -1 / _STEPS):
        series += factor
        series *= rest
    series += 1
    series *= _table().take(whole.astype(np.intp), mode="clip")
    return series


def _expectation(logs: Doubles, values: Doubles | None = None) -> float:
    """The sum of exp(logs), each times its value if there are any."""
    total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(logs), _BLOCK):
            terms = _exp_below_zero(logs[start : start + _BLOCK])
            if values is not None:  # A token that is ruled out adds nothing, whatever its value.
                np.multiply(terms, values[start : start + _BLOCK], out=terms, where=terms != 0)
            total += float(terms.sum())
    return total


def log_softmax(logits: NDArray[np.float32]) -> Doubles:
    shifted = logits.astype(np.float64)
    shifted -= logits.max()
    shifted -= _log(_expectation(shifted))
    return shifted


def softmax(logits: NDArray[np.float32]) -> Doubles:
    with np.errstate(all="ignore"):
        return _exp_below_zero(log_softmax(logits))


def log_probabilities(
    logits: NDArray[np.float32], token: int, n_top: int
) -> tuple[float, list[tuple[int, float]]]:
    """The model's own log-probability of `token`, and its `n_top` best (id, log-probability)."""
    shifted = log_softmax(logits)
    top: list[tuple[int, float]] = []
    if n_top:
        best = Candidates(None, logits).best(n_top)
        ids = [best.id_at(i) for i in range(len(best.logits))]
        top = sorted(((i, float(shifted[i])) for i in ids), key=lambda pair: -pair[1])
    return float(shifted[token]), top


def kl_of_logits(expected: NDArray[np.float32], actual: NDArray[np.float32]) -> float:
    """KL(expected || actual) in nats, of two rows."""
    with np.errstate(all="ignore"):
        p, q = log_softmax(expected), log_softmax(actual)
        kl = _expectation(p, p - q)
    return kl if math.isnan(kl) else max(0.0, kl)

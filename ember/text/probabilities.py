"""Probabilities from a row of logits, in float64."""

import math

import numpy as np
from numpy.typing import NDArray

from ember.text.candidates import Candidates


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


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
        return float(np.maximum((np.exp(p) * (p - q)).sum(), 0))

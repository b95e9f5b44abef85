"""Gives tokens their part in the rows of a table of n-grams, each of which several tokens chose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ember import Model
from ember.api.access import parts_of
from ember.plan.values import Doubles


def tokens_read(model: Model, ids: Sequence[int], other: Sequence[int] = ()) -> NDArray[np.bool_]:
    """Which tokens each n-gram reads. With an `other` prompt, only those in which they differ."""
    op = parts_of(model).backend.plan.ngrams
    is_read = op.tokens_read(ids)
    if not other:
        return is_read
    back = np.arange(len(ids))[:, None, None] - np.arange(is_read.shape[-1])
    differs: NDArray[np.bool_] = np.not_equal(ids, other)[np.maximum(back, 0)]
    return (is_read | op.tokens_read(other)) & differs


def shared_out(terms: Doubles, is_read: NDArray[np.bool_], in_full: bool = False) -> Doubles:
    """For each token, the sum of its equal shares of the `terms`, which are [positions, width].

    With `in_full`, each of an n-gram's tokens gets the whole term.
    """
    by_order = terms.reshape(*is_read.shape[:2], -1).sum(axis=2, keepdims=True)
    counts = 1 if in_full else np.maximum(is_read.sum(axis=2, keepdims=True), 1)
    by_distance, totals = (by_order * is_read / counts).sum(axis=1), np.zeros(len(terms))
    for back, own in enumerate(by_distance.T[: len(terms)]):
        totals[: len(terms) - back] += own[back:]
    return totals

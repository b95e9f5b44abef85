"""The logits that a graph explains, and the tokens that its nodes promote."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ember import EmberError, Model
from ember.api.access import team_of
from ember.plan.values import Doubles, Floats, Indices
from ember.research.graphs.nodes import END
from ember.text.probabilities import Softmax, exp

_MOST_LOGITS, _ENOUGH_PROBABILITY = 10, 0.95
PROMOTED = 5
_ROWS_AT_ONCE = 128


class LogitNodes(NamedTuple):
    """A graph's logits. Each is less the mean logit or another token's, before any soft cap.

    Attributes:
        shares: The probabilities, over their sum.
        directions: [logits, width]. What each reads at `before_logits`.
    """

    ids: list[int]
    probabilities: Doubles
    shares: Doubles
    values: Doubles
    directions: Floats

    @property
    def direction(self) -> Floats:
        """The direction of the logits' mean, weighted by their shares."""
        mean: Floats = (self.shares[:, None] * self.directions).sum(axis=0).astype(np.float32)
        return mean


def logits_of(
    model: Model, tokens: list[int], ids: list[int] | None, against: int | None
) -> LogitNodes:
    run, size = model.run(tokens, [END]), model.info.vocab_size
    if not np.isfinite(run.logits).all():
        raise EmberError("the logits are not finite: `ember check` finds where that starts")
    softmax = Softmax(run.logits, team_of(model))
    if ids is None:
        [best], [logs] = softmax.best(_MOST_LOGITS)
        ids = sorted(
            best[: np.searchsorted(np.cumsum(exp(logs)), _ENOUGH_PROBABILITY) + 1].tolist()
        )
    [logs] = softmax.logs_of(np.array([ids]))
    seeds = np.full((len(ids), size), -1 / size if against is None else 0, np.float32)
    seeds[range(len(ids)), ids] += 1
    if against is not None:
        seeds[:, against] = -1
    # At 0, a soft cap has the slope 1, and the head gives only its bias.
    head, origins = model.piece(END, "after_logits"), np.zeros((len(ids), run[END].shape[1]))
    directions = head.gradient(origins, [0] * len(ids), seeds)
    values = (directions * run[END][-1].astype(np.float64)).sum(axis=1)
    values += (seeds * head(origins[:1], [0]).astype(np.float64)).sum(axis=1)
    shares = exp(logs - logs.max())
    # Influence is handed down from the probabilities, so none may be 0.
    return LogitNodes(ids, exp(logs.clip(-200)), shares / shares.sum(), values, directions)


def promoted_by(model: Model, vectors: Floats) -> Indices:
    """[vectors, PROMOTED]: the tokens whose logits each raises most, by the direct path."""
    # Scaling by these keeps the vectors clear of the norm's eps.
    sizes = np.abs(vectors).max(axis=1, keepdims=True, initial=1e-30)
    biases, best = model.unembed(np.zeros(vectors.shape[1])), [np.zeros((0, PROMOTED), np.int32)]
    for first in range(0, len(vectors), _ROWS_AT_ONCE):
        own = slice(first, first + _ROWS_AT_ONCE)
        logits = model.unembed(vectors[own] / sizes[own])
        logits -= biases
        best.append(Softmax(logits, team_of(model)).best(PROMOTED)[0].astype(np.int32))
    return np.concatenate(best)

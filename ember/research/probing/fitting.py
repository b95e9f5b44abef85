"""Fits linear probes with scikit-learn, each fit on one thread."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ember.backends.capacity import claim_memory
from ember.errors import EmberError
from ember.plan.sites import STREAM_STAGES, Site
from ember.plan.values import Doubles, Floats
from ember.research.extraction.directory import Extraction
from ember.research.probing.labels import Dataset

# The optimum is unique. This close to it, another CPU's rounding does not move a prediction.
_TOLERANCE = 1e-9
_RIDGE_PENALTIES = 10.0 ** np.arange(-2, 7)
_BYTES_PER_VALUE = 24  # A fit holds about three float64 copies of its rows.


class Fitted(NamedTuple):
    """Each row's held-out prediction, the same under shuffled labels, and the unit direction."""

    predictions: Doubles
    shuffled: Doubles
    direction: Floats
    sha256: bytes


def shuffled(data: Dataset, seed: int) -> Doubles:
    """The targets, shuffled within each fold, which so keeps its share of each class."""
    draws, targets = np.random.RandomState(np.random.MT19937([seed, 1])), data.targets.copy()
    for fold in np.unique(data.folds):
        targets[data.folds == fold] = draws.permutation(targets[data.folds == fold])
    return targets


def _estimator(data: Dataset, penalty: float | None) -> Any:
    from sklearn.linear_model import LogisticRegression, RidgeCV

    if data.classes is None:
        return RidgeCV(_RIDGE_PENALTIES if penalty is None else [penalty])
    options = {"solver": "newton-cg", "tol": _TOLERANCE, "max_iter": 1000}
    return LogisticRegression(C=1 / (penalty or 1), class_weight="balanced", **options)


def _scale_of(rows: Doubles) -> float:
    """The median column's deviation.

    With a scale for each column, a probe's direction would lean toward the columns that vary least,
    and an edit along it would miss what the probe reads. A mean would be that of a few huge ones.
    """
    deviations = rows.std(axis=0)[rows.min(axis=0) < rows.max(axis=0)]
    return float(np.median(deviations)) if deviations.size else 1.0


def fit_site(
    run: Extraction,
    site: str,
    data: Dataset,
    control: Doubles,
    penalty: float | None,
    threads: int,
    advance: Callable[[int], object],
) -> Fitted:
    stored = run[site]
    if len(stored) != len(data.targets):
        raise EmberError(f"{site} has {len(stored)} rows, for {len(data.targets)} labels")
    rows = stored.reshape(len(stored), -1)
    lowest, highest = rows.min(axis=0), rows.max(axis=0)
    if not np.isfinite([lowest, highest]).all():
        raise EmberError(f"{site} has values that are not finite, which no probe can read")
    # Most of an SAE's features are never active. One column stays, for a fit to have any.
    varying = np.flatnonzero((lowest < highest) | (np.arange(len(lowest)) == 0))
    n_folds, size = int(data.folds.max()) + 1, len(rows) * len(varying)
    claim_memory(size * (4 + _BYTES_PER_VALUE * min(threads, n_folds + 1)), f"the fits of {site}")
    x, found = np.take(rows, varying, axis=1), np.empty((2, len(rows)))
    weights = np.zeros((1 if len(data.classes or ()) < 3 else len(data.classes or ()), len(lowest)))

    def fit(fold: int) -> None:
        """Holds out one fold. The one after the last holds out nothing, for the direction."""
        is_held = data.folds == fold
        learned = x[~is_held].astype(np.float64)
        mean, scale = learned.mean(axis=0), _scale_of(learned)
        learned -= mean
        learned /= scale
        if not is_held.any():
            weights[:, varying] = _estimator(data, penalty).fit(learned, data.targets).coef_
            return
        held = (x[is_held] - mean) / scale
        for own, targets in zip(found, (data.targets, control), strict=True):
            own[is_held] = _estimator(data, penalty).fit(learned, targets[~is_held]).predict(held)

    pool = ThreadPoolExecutor(threads)
    try:
        for _ in pool.map(fit, range(n_folds + 1)):
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    weights[:, lowest == highest] = 0
    lengths = np.sqrt(np.square(weights).sum(axis=1, keepdims=True))
    units = (weights / np.where(lengths > 0, lengths, 1)).astype(np.float32)
    # To an edit, a first axis of streams would look like one of positions, or of directions.
    row = rows.shape[1:] if Site(site).stage in STREAM_STAGES else stored.shape[1:]
    shape = row if len(units) == 1 else (len(units), *row)
    return Fitted(found[0], found[1], units.reshape(shape), hashlib.sha256(rows.data).digest())

"""Confidence intervals of means over prompts, and of ratios of two such means."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, finite_number

T = TypeVar("T")
_Doubles = NDArray[np.float64]
_Cells = NDArray[np.intp] | slice

#: The level of the intervals in tables and figures.
SHOWN_LEVEL = 0.95

_DRAWS = 10_000
# A resampled mean never leaves the prompts' own range, so at 2 and 4 prompts a 95% interval would
# cover 50% and 87%. Past 1,000, Student's interval is the same, and far cheaper.
_RESAMPLED = range(8, 1001)
_CELLS_AT_ONCE = 64  # The draws of so many cells take 5 MB.


class Interval(NamedTuple, Generic[T]):
    """The two ends of a confidence interval, each in the form of the values that it is about."""

    low: T
    high: T


def checked_level(level: object, n_prompts: int, unit: str = "prompt") -> float:
    if not 0 < (share := finite_number("level", level)) < 1:
        raise EmberError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
    if n_prompts < 2:
        raise EmberError(
            f"one {unit} has no interval, which comes from how the {unit}s differ: "
            f"run the job on several {unit}s, and on eight or more if you can"
        )
    return share


@lru_cache(64)
def student(level: float, degrees: int) -> float:
    """The t for which Student's distribution has the share `level` between -t and t."""
    is_odd = degrees % 2
    steps = np.arange(1 + is_odd, degrees - 1, 2)

    def within(angle: float) -> float:
        """The finite series in the angle whose tangent is t / sqrt(degrees)."""
        sine, cosine = math.sin(angle), math.cos(angle)
        series = 1 + math.fsum(np.cumprod(steps / (steps + 1) * cosine**2))
        if not is_odd:
            return sine * series
        return 2 / math.pi * (angle + (degrees > 1) * sine * cosine * series)

    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < level else (low, middle)
    # The result is rounded, since the last bits of a sine differ between C libraries.
    return float(f"{math.sqrt(degrees) * math.tan(low):.9g}")


@lru_cache(2)
def _counts(n_prompts: int) -> NDArray[np.uint8]:
    """[prompts, draws]: how often each draw has each prompt. `RandomState` never changes."""
    drawn = np.random.RandomState(0).randint(0, n_prompts, (n_prompts, _DRAWS), np.int64)
    counts = np.bincount((drawn * _DRAWS + np.arange(_DRAWS)).ravel(), minlength=drawn.size)
    return counts.reshape(drawn.shape).astype(np.uint8)


def _resampled_means(values: _Doubles, counts: _Doubles) -> _Doubles:
    """The mean of each draw, [cells, draws], from finite `values`, [cells, prompts].

    The deviations from each mean are rounded to whole numbers whose sums are exact. So BLAS gives
    the same bits in any order.
    """
    n_prompts, mean = len(counts), values.mean(axis=1, keepdims=True)
    _, exponents = np.frexp(np.abs(values - mean).max(axis=1, keepdims=True))
    step = np.ldexp(1.0, np.maximum(exponents + n_prompts.bit_length() - 52, -1000))
    means: _Doubles = np.rint((values - mean) / step) @ counts
    means *= step / n_prompts
    means += mean
    return means


def _percentiles(draws: _Doubles, n_cut: int) -> _Doubles:
    """The ends of each row once `n_cut` are cut from both, [2, cells]. The rows are reordered."""
    ends = np.empty((2, len(draws)))
    for end, rank in zip(ends, (n_cut, _DRAWS - 1 - n_cut), strict=True):
        draws.partition(rank)
        end[:] = draws[:, rank]
    return ends


def _unbounded(n_cells: int) -> _Doubles:
    return np.repeat([[-np.inf], [np.inf]], n_cells, axis=1)


def _bootstrap(values: _Doubles, unit: _Doubles | None, level: float) -> _Doubles:
    """Percentiles that are widened for few prompts. Every cell has the same draws."""
    n = values.shape[1]
    deviates = student(level, n - 1) * math.sqrt(n / (n - 1))
    n_cut = int(_DRAWS * math.erfc(deviates / math.sqrt(2)) / 2)
    counts, ends = _counts(n).astype(np.float64), np.empty((2, len(values)))
    if unit is not None:
        units = _resampled_means(unit[None], counts)
        if np.sign(_percentiles(units.copy(), n_cut)).prod() <= 0:
            return _unbounded(len(values))
    for first in range(0, len(values), _CELLS_AT_ONCE):
        own = slice(first, first + _CELLS_AT_ONCE)
        draws = _resampled_means(values[own], counts)
        if unit is not None:
            draws /= units
        ends[:, own] = _percentiles(draws, n_cut)
    return ends


def _fieller(values: _Doubles, unit: _Doubles | None, level: float) -> _Doubles:
    """The ratios that Student's test accepts. Without a unit, that is Student's interval."""
    n = values.shape[1]
    unit = np.ones(n) if unit is None else unit
    factor, wobble = student(level, n - 1) ** 2 / (n * (n - 1)), unit - unit.mean()
    if (room := unit.mean() ** 2 - factor * (wobble**2).sum()) <= 0:
        return _unbounded(len(values))
    ratio = values.mean(axis=1) / unit.mean()
    rest = values - ratio[:, None] * unit
    shift = factor * (rest * wobble).sum(axis=1)
    reach = np.sqrt(shift**2 + room * factor * (rest**2).sum(axis=1))
    ends: _Doubles = ratio + np.stack([-reach - shift, reach - shift]) / room
    return ends


@dataclass(frozen=True)
class Sample:
    """Each prompt's own values, [prompts, ...], which stand for their mean.

    With a `unit`, [prompts], they stand for their mean over the mean of that.
    """

    values: NDArray[np.floating[Any]]
    unit: _Doubles | None = None

    def __len__(self) -> int:
        return len(self.values)

    def ends(self, level: float, cells: _Cells = slice(None)) -> _Doubles:
        """The intervals at these flat indices, [2, cells]. A value that is not finite gives NaN."""
        values = np.ascontiguousarray(self.values.reshape(len(self), -1)[:, cells].T, np.float64)
        ends = np.full((2, len(values)), np.nan)
        if self.unit is not None and not np.isfinite(self.unit).all():
            return ends
        wanted = np.asarray(np.isfinite(values).all(axis=1))
        # Most cells of a sweep over features are 0 in every prompt. One stands for them all.
        zeros = np.flatnonzero(~values.any(axis=1))
        wanted[zeros[1:]] = False
        method = _bootstrap if len(self) in _RESAMPLED else _fieller
        with np.errstate(divide="ignore", invalid="ignore"):
            ends[:, wanted] = method(values[wanted], self.unit, level) + 0.0
        ends[:, zeros[1:]] = ends[:, zeros[:1]]
        return ends

    def interval(self, level: object) -> Interval[_Doubles]:
        """The intervals, whose ends have the shape of one prompt's values."""
        ends = self.ends(checked_level(level, len(self)))
        return Interval(*ends.reshape(2, *self.values.shape[1:]))


@dataclass(frozen=True)
class Moments:
    """The means and standard deviations of values that are too many to keep for each prompt."""

    mean: _Doubles
    deviation: NDArray[np.floating[Any]]
    n_prompts: int

    def __len__(self) -> int:
        return self.n_prompts

    def ends(self, level: float, cells: _Cells = slice(None)) -> _Doubles:
        """[2, cells]: Student's intervals at these flat indices."""
        factor = student(level, self.n_prompts - 1) / math.sqrt(self.n_prompts)
        mean, reach = self.mean.flat[cells], factor * self.deviation.flat[cells]
        return np.stack([mean - reach, mean + reach])

"""Confidence intervals, on simulated data and against SciPy."""

import numpy as np
import pytest
from scipy import stats

from ember import EmberError
from ember.intervals import Moments, Sample, student


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 7, 30, 1001])
def test_students_quantile(degrees):
    for level in (0.5, 0.95, 0.999):
        expected = stats.t.ppf((1 + level) / 2, degrees)
        assert student(level, degrees) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("n_prompts", [2, 4, 8, 12, 32, 1001])
def test_a_95_percent_interval_covers_93_to_97(n_prompts):
    values = np.random.default_rng(n_prompts).normal(3, 2, (n_prompts, 4000))
    low, high = Sample(values).interval(0.95)
    assert 0.93 <= ((low <= 3) & (high >= 3)).mean() <= 0.97


@pytest.mark.parametrize("n_prompts", [4, 8, 20])
def test_so_does_that_of_a_ratio(n_prompts):
    draws, hits = np.random.default_rng(n_prompts), []
    for _ in range(200):
        gaps = draws.normal(6, 1.5, n_prompts)
        effects = 0.3 * gaps[:, None] + draws.normal(0, 1, (n_prompts, 10))
        low, high = Sample(effects, gaps).interval(0.95)
        hits.append((low <= 0.3) & (high >= 0.3))
    assert 0.93 <= np.mean(hits) <= 0.97


def test_a_ratio_is_of_the_means_in_each_draw():
    """The prompts' own ratios would be far off, since some gaps are small."""
    draws = np.random.default_rng(0)
    gaps, effects = draws.gamma(2, 2, 40), draws.gamma(2, 1, 40)
    tail = stats.norm.cdf(-stats.t.ppf(0.95, 39) * np.sqrt(40 / 39))
    picks = draws.integers(0, 40, (200_000, 40))
    expected = np.quantile(effects[picks].mean(1) / gaps[picks].mean(1), [tail, 1 - tail])
    assert Sample(effects, gaps).interval(0.9) == pytest.approx(expected, rel=0.01)


def test_few_prompts_get_students_interval():
    values = np.random.default_rng(0).normal(size=(5, 3))
    expected = stats.t.interval(0.9, 4, values.mean(axis=0), stats.sem(values))
    np.testing.assert_allclose(Sample(values).interval(0.9), expected, rtol=1e-7)
    moments = Moments(values.mean(axis=0), values.std(axis=0, ddof=1), 5)
    np.testing.assert_allclose(moments.ends(0.9), expected, rtol=1e-7)


@pytest.mark.parametrize("n_prompts", [3, 9])
def test_odd_cells_and_units(n_prompts):
    values = np.random.default_rng(0).normal(size=(n_prompts, 200))
    values[:, 0], values[:, 1], values[:, 2], values[0, 3], values[1, 4] = 0, 2.5, 0, np.nan, np.inf
    low, high = Sample(values).interval(0.95)
    assert low[:3].tolist() == high[:3].tolist() == [0, 2.5, 0]
    assert np.isnan([low[3:5], high[3:5]]).all()
    # A cell has the same bits in any company.
    assert Sample(values[:, 77:78]).interval(0.95) == (low[77], high[77])
    unit = np.resize([1.0, -1.0, 0.5], n_prompts)
    assert Sample(values[:, 9], unit).interval(0.95) == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("n_prompts", "level", "message"),
    [(1, 0.95, "one prompt has no interval"), (8, 95, "such as 0.95"), (8, "high", "level")],
)
def test_what_has_no_interval(n_prompts, level, message):
    with pytest.raises(EmberError, match=message):
        Sample(np.ones((n_prompts, 2))).interval(level)

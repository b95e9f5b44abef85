"""The kernels of sparse autoencoders at every CPU level, against their formulas."""

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import feed, run, tensor

from ember.plan.ops.change import AddChange, Change
from ember.plan.ops.features import (
    Decode,
    SignedThreshold,
    SignedTopK,
    Threshold,
    TopK,
    WhereActive,
)
from ember.plan.ops.rescale import (
    Affine,
    Center,
    OverSpread,
    OverSpreadGradient,
    SpreadGradient,
    TimesSpread,
)
from ember.plan.values import flat

pytestmark = pytest.mark.cpu_only

X, Y = np.random.default_rng(0).standard_normal((2, 5, 42), np.float32)
NAN, INF = np.nan, np.inf


def result(kind, arrays, *arguments, width=None):
    sources = [feed(each) for each in arrays]
    op = kind(tuple(each.out for each in sources), flat(width or len(arrays[0][0])), *arguments)
    return run([*sources, op], range(len(arrays[0])))


def spread(x):
    return np.std(x, axis=1, ddof=1, keepdims=True)


def slopes(function, x, step=1e-6):
    """Of a number for each row, by central differences."""
    nudges = step * np.eye(x.shape[1])
    return np.stack([(function(x + d) - function(x - d)) / (2 * step) for d in nudges], axis=1)


def test_shifts_and_scalings():
    assert_same_bits(result(Affine, [X], Y[0], Y[1]), X * Y[0] + Y[1])
    x = result(Center, [X])
    np.testing.assert_allclose(x, X - X.mean(axis=1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(result(OverSpread, [x], 41, 0.5), x / (spread(X) + 0.5), atol=1e-6)
    np.testing.assert_allclose(result(TimesSpread, [Y, x], 41), Y * spread(X), atol=1e-6)
    assert not result(OverSpread, [0 * X], 42, 0).any()


def test_their_gradients():
    def rms(x):
        return np.sqrt((x**2).mean(axis=1))

    exact = X.astype(np.float64)
    expected = slopes(lambda x: (Y * x).sum(axis=1) / (rms(x) + 0.5), exact)
    found = result(OverSpreadGradient, [Y, X], 42, 0.5, False)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    frozen = result(OverSpreadGradient, [Y, X], 42, 0.5, True)
    np.testing.assert_allclose(frozen, Y / (rms(X)[:, None] + 0.5), atol=1e-6)
    expected = slopes(lambda x: Y.sum(axis=1) * rms(x), exact)
    np.testing.assert_allclose(result(SpreadGradient, [Y, X], 42), expected, atol=1e-6)
    assert_same_bits(result(WhereActive, [Y, X.clip(0)]), np.where(X > 0, Y, 0))


def test_a_threshold_is_strict_and_lets_nan_show():
    x = [[1, 1, -1, NAN, 2]]
    found = result(Threshold, [x, x], np.array([0.5, 1, -2, 0, 3], np.float32))
    np.testing.assert_array_equal(found, [[1, 0, 0, NAN, 0]])


@pytest.mark.parametrize("by_magnitude", [False, True])
@pytest.mark.parametrize(("k", "group"), [(1, 6), (5, 42), (30, 42), (42, 42)])
def test_top_k_keeps_the_first_of_equal_values(k, group, by_magnitude):
    x = np.vstack([X, X.round() + 0, 1 + np.abs(X) * 1e-6])  # Ties, and ranks in the last byte.
    expected = np.zeros_like(x)
    for row, out in zip(x.reshape(-1, group), expected.reshape(-1, group), strict=True):
        sizes = np.abs(row) if by_magnitude else row
        kept = [i for i in sorted(range(group), key=lambda i: -sizes[i])[:k] if sizes[i] > 0]
        out[kept] = row[kept]
    assert_same_bits(result(TopK, [x], k, group, by_magnitude), expected)


def test_a_signed_threshold_keeps_negative_values():
    thresholds = np.array([0.5, 1, -2, -2, 0], np.float32)
    found = result(SignedThreshold, [[[1, 1, -1, -3, NAN]]], thresholds)
    np.testing.assert_array_equal(found, [[1, 0, -1, 0, NAN]])


@pytest.mark.parametrize("k", [1, 5, 30, 42])
def test_signed_top_k_keeps_negative_values_too(k):
    x = np.vstack([X, X.round(), -1 - np.abs(X) * 1e-6])  # With ties, also of 0.0 and -0.0.
    x[0, :3] = -np.inf, np.inf, -NAN
    expected = np.zeros_like(x)
    for row, out in zip(x, expected, strict=True):
        kept = sorted(range(42), key=lambda i: (0, 0) if np.isnan(row[i]) else (1, -row[i]))[:k]
        out[kept] = row[kept]
    np.testing.assert_array_equal(result(SignedTopK, [x], k), expected)


@pytest.mark.parametrize("kind", [0, 1, 30], ids=["F32", "F16", "BF16"])
def test_decoding_adds_the_active_rows_in_order(kind):
    weights = np.vstack([Y, Y * 1e-6]).T.copy()  # With subnormal halves.
    stored = {0: weights, 1: weights.astype("<f2"), 30: (weights.view("<u4") >> 16).astype("<u2")}
    exact = (stored[30].astype("<u4") << 16).view("<f4") if kind == 30 else stored[kind]
    x, expected = X.clip(0), np.zeros((5, 10), np.float32)
    for feature, row in enumerate(exact.astype(np.float32)):
        expected += x[:, feature, None] * row
    assert_same_bits(result(Decode, [x], tensor(stored[kind], kind), width=10), expected)


def test_no_change_keeps_every_bit():
    old = np.array([[-0.0, INF, NAN, 1]], np.float32)
    change = result(Change, [[[-0.0, INF, NAN, 3]], old])
    np.testing.assert_array_equal(change, [[0, 0, 0, 2]])
    assert_same_bits(result(AddChange, [old, change]), np.array([[-0.0, INF, NAN, 3]], np.float32))

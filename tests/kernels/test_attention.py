import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import feed, run

from ember.plan import ops


def attend(q, k, v, window, precision="high"):
    (n, heads, d), cache = q.shape, ops.Cache(*k.shape[1:])
    query, key, value = (feed(x.reshape(n, -1)) for x in (q, k, v))
    pattern = ops.Pattern((query.out,), ops.Value(heads, "pattern"), cache, window, 0.4)
    mix = ops.Mix((pattern.out,), ops.Value(heads * d), cache, window)
    store = ops.Store((key.out, value.out), cache)
    return run([query, key, value, store, pattern, mix], range(n), None, precision).reshape(q.shape)


def random_case(seed):
    rng = np.random.default_rng(seed)
    n, d = int(rng.integers(1, 150)), int(rng.integers(1, 40))
    kv_heads, sharing = int(rng.integers(1, 4)), int(rng.choice([1, 2, 3, 7, 26]))
    q = rng.standard_normal((n, kv_heads * sharing, d), np.float32)
    k, v = rng.standard_normal((2, n, kv_heads, d), np.float32)
    return q, k, v, int(rng.choice([0, 0, 1, 2, 17, 70]))


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_against_the_definition(seed):
    q, k, v, window = random_case(seed)
    keys, values = (x.repeat(q.shape[1] // k.shape[1], axis=1).astype(np.float64) for x in (k, v))
    distance = np.subtract.outer(range(len(q)), range(len(q)))
    weights = np.exp(0.4 * np.einsum("phd,khd->hpk", q, keys))
    weights *= (distance >= 0) & (distance < (window or len(q)))
    expected = np.einsum("hpk,khd->phd", weights / weights.sum(axis=2, keepdims=True), values)
    np.testing.assert_allclose(attend(q, k, v, window), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_fast_cache_rounds_keys_and_values_and_nothing_else(seed):
    q, k, v, window = random_case(seed)
    rounded = (x.astype(np.float16).astype(np.float32) for x in (k, v))
    assert_same_bits(attend(q, k, v, window, "fast"), attend(q, *rounded, window))


def test_rounding_to_float16_at_every_tie():
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves[-1] = 65536
    ties = ((halves[:-1] + halves[1:]) / 2).view(np.int32)
    values = np.concatenate([(ties + step).view(np.float32) for step in (-1, 0, 1)])
    values[:6] = np.inf, np.nan, 3e38, 1e-40, 1e-9, 7e4
    v = np.stack([values, -values]).reshape(-1, 1, 1024)
    with np.errstate(over="ignore"):
        expected = v.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(
        attend(np.zeros_like(v), np.zeros_like(v), v, 1, "fast"), expected
    )


@pytest.mark.parametrize("seed", range(8))
def test_keys_that_a_query_cannot_see_never_touch_it(seed):
    q, k, v, window = random_case(seed)
    clean, at = attend(q, k, v, window), len(q) // 2
    k[at], v[at] = np.nan, np.inf
    spoiled, sees = attend(q, k, v, window), np.zeros(len(q), bool)
    sees[at : at + (window or len(q))] = True
    assert_same_bits(spoiled[~sees], clean[~sees])
    assert np.isnan(spoiled[sees]).all()


def test_huge_scores_do_not_overflow():
    q, k = np.full((20, 1, 1), 1e4, "f4"), np.arange(20, dtype="f4").reshape(20, 1, 1)
    v = np.random.default_rng(0).standard_normal(q.shape, np.float32)
    assert_same_bits(attend(q, k, v, 0), v)

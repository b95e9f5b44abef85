from dataclasses import replace

import numpy as np
import pytest
from helpers import LEVELS, assert_same_bits
from kernel_bench import feed, run

from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.kernels import load_kernels
from ember.backends.cpu.program import CpuSettings
from ember.backends.schedule import OUTPUT, Request
from ember.plan.ops.attention import Mix, Scores, Softmax, Store
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import KEYS, Axis, Cache, Rows, Value, contents_of, flat, like


def attend(
    q, k, v, window, precision="high", *, until="heads", sites=(), causal=True, cap=0, sinks=None
):
    """Up to "scores", "pattern" or "heads". The ops on either side of `sites` stay apart."""
    (n, heads, d), cache = q.shape, Cache(*k.shape[1:])
    query, key, value = (feed(x.reshape(n, -1)) for x in (q, k, v))
    stored, by_key = contents_of(cache), Value((Axis("head", heads), KEYS))
    ops = [key, value, Store((key.out, value.out, contents_of(cache)), stored), query]
    for name, kind, out, scale in (
        ("scores", Scores, by_key, 0.4),
        ("pattern", Softmax, like(by_key), 1.0),
        ("heads", Mix, flat(heads * d), 1.0),
    ):
        ops.append(kind((ops[-1].out, stored), out, window, scale, causal=causal))
        if name == "scores":
            ops[-1] = replace(ops[-1], cap=cap)
        if name == "pattern":
            ops[-1] = replace(ops[-1], sinks=sinks)
        if name == until:
            return run(ops, range(n), None, precision).reshape(n, heads, -1)
        if name in sites:
            ops.append(AtSite((out,), like(out), Site(name)))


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


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("causal", [True, False])
def test_scores_patterns_and_unmasked_attention_against_the_definition(seed, causal):
    q, k, v, window = random_case(seed)
    window = window if causal else 0
    keys, values = (x.repeat(q.shape[1] // k.shape[1], axis=1).astype(np.float64) for x in (k, v))
    distance = np.subtract.outer(range(len(q)), range(len(q)))[:, None]
    seen = (distance >= 0) & (distance < (window or len(q))) if causal else True
    scores = np.where(seen, 0.4 * np.einsum("phd,khd->phk", q, keys), -np.inf)
    pattern = np.exp(scores) / np.exp(scores).sum(axis=2, keepdims=True)
    heads = np.einsum("phk,khd->phd", pattern, values)
    for until, expected in (("scores", scores), ("pattern", pattern), ("heads", heads)):
        found = attend(q, k, v, window, until=until, causal=causal)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("precision", ["high", "fast"])
def test_ops_that_are_kept_apart_have_the_bits_of_the_fused_one(seed, precision):
    case = *random_case(seed), precision
    for sites in (["scores"], ["pattern"], ["scores", "pattern"]):
        assert_same_bits(attend(*case, sites=sites), attend(*case))
    assert_same_bits(
        attend(*case, until="pattern", sites=["scores"]), attend(*case, until="pattern")
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_soft_cap_acts_on_the_scaled_scores_and_not_on_the_mask(seed):
    case = random_case(seed)
    plain, capped = (attend(*case, until="scores", cap=cap) for cap in (0, 1.5))
    expected = np.where(plain == -np.inf, plain, 1.5 * np.tanh(plain.astype(np.float64) / 1.5))
    np.testing.assert_allclose(capped, expected, rtol=4e-7)
    pattern = np.exp(expected) / np.exp(expected).sum(axis=2, keepdims=True)
    np.testing.assert_allclose(attend(*case, until="pattern", cap=1.5), pattern, atol=1e-6)
    assert_same_bits(attend(*case, sites=["scores"], cap=1.5), attend(*case, cap=1.5))


@pytest.mark.parametrize("seed", range(3))
def test_a_sink_takes_a_share_of_the_softmax(seed):
    case = random_case(seed)
    sinks = np.resize(np.float32([0.5, -3, 95]), case[0].shape[1])
    weights = np.exp(attend(*case, until="scores").astype(np.float64))
    expected = weights / (weights.sum(axis=2) + np.exp(sinks.astype(np.float64)))[..., None]
    np.testing.assert_allclose(attend(*case, until="pattern", sinks=sinks), expected, atol=1e-6)
    assert_same_bits(attend(*case, sites=["scores"], sinks=sinks), attend(*case, sinks=sinks))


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


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "window", "precision", "cap"),
    [(2, 2, 64, 0, "high", 0), (6, 1, 37, 0, "fast", 1.5), (26, 1, 16, 520, "high", 0)],
)
def test_a_long_context_is_shared_among_many_threads(
    level, heads, kv_heads, d, window, precision, cap
):
    """Two sequences decode, one of them far shorter than the other."""
    rng, cache, n = np.random.default_rng(d), Cache(kv_heads, d), 600
    query, key, value = (feed(rng.standard_normal((n, w * d))) for w in (heads, kv_heads, kv_heads))
    stored, by_key = contents_of(cache), Value((Axis("head", heads), KEYS))
    ops = [key, value, Store((key.out, value.out, contents_of(cache)), stored), query]
    ops.append(Scores((query.out, stored), by_key, window, 0.4, cap=cap))
    sinks = rng.standard_normal(heads, np.float32)
    ops.append(Softmax((by_key, stored), like(by_key), window, 1.0, sinks=sinks))
    ops.append(Mix((ops[-1].out, stored), flat(heads * d), window, 1.0))
    plan, found = Plan(None, tuple(ops), ops[-1].out), {}
    for threads in (1, 64):
        settings = CpuSettings(load_kernels(level), threads, precision=precision)
        session = NativeBackend(plan, settings).session()
        for at, of in (
            (np.r_[: n - 1, :70], np.repeat([0, 1], [n - 1, 70])),
            ([n - 1, 70], [0, 1]),
        ):
            at, of = np.int32(at), np.int32(of)
            rows = Rows(at, at, of, np.full(len(at), len(at) == 2))
            current = session.begin(plan, Request(keep_state=True), rows)
            current.run(0, 2)
        found[threads] = current.read((current.schedule.output,))[OUTPUT].copy()
    assert_same_bits(found[64], found[1])
    assert current.count_tiles(1, 2, 64) == [2 * heads * -(-d // 16)]

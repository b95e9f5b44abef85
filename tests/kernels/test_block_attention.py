"""The choice of blocks, and attention to those alone."""

import numpy as np
import pytest
from helpers import LEVELS, assert_same_bits
from kernel_bench import feed, run

from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.kernels import load_kernels
from ember.backends.cpu.program import CpuSettings
from ember.backends.schedule import OUTPUT, Request
from ember.plan.ops.attention import Mix, Softmax, Store
from ember.plan.ops.attention_blocks import ChooseBlocks, DropGradient, ScoresOfBlocks
from ember.plan.ops.key_blocks import Blocks
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import KEYS, Axis, Cache, Rows, Value, contents_of, flat, like

pytestmark = pytest.mark.cpu_only


def whole_numbers(n, heads, d):
    """Queries and keys whose scores are exact, and often equal."""
    rng = np.random.default_rng(n)
    return (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((n, heads, d), (n, d)))


def choosing(q, k, count, size):
    query, key, cache = feed(q.reshape(len(q), -1)), feed(k), Cache(1, k.shape[1])
    store = Store((key.out, key.out, contents_of(cache)), contents_of(cache))
    choose = ChooseBlocks((query.out, store.out), flat(count), 0, blocks=Blocks.of(count, size))
    return [query, key, store, choose]


def attending(q, k, count, size, apart=False):
    """Up to the scores, and up to the heads. The choice's queries and keys serve again."""
    query, _, store, choose = ops = choosing(q, k, count, size)
    by_key, inputs = Value((Axis("head", q.shape[1]), KEYS)), (query.out, choose.out, store.out)
    scores = [*ops, ScoresOfBlocks(inputs, by_key, 0, 0.25, blocks=choose.blocks)]
    ops = [*scores, AtSite((by_key,), like(by_key), Site("scores"))] if apart else [*scores]
    ops.append(Softmax((ops[-1].out, store.out), like(by_key), 0))
    return scores, [*ops, Mix((ops[-1].out, store.out), like(query.out), 0)]


def best(q, k, position, count, size):
    keys = k[size - 1 : position + 1 : size]
    scores = np.maximum(q[position] @ keys.T, 0).sum(axis=0)
    ranked = sorted(range(len(keys)), key=lambda block: (-scores[block], block))
    return sorted(ranked[:count]) if len(keys) > count else list(range(count))


@pytest.mark.parametrize(
    ("n", "heads", "d", "count", "size", "precision"),
    [(90, 1, 3, 9, 2, "high"), (75, 5, 18, 3, 3, "fast"), (41, 24, 2, 1, 16, "high")],
)
def test_against_the_definition(n, heads, d, count, size, precision):
    q, k = whole_numbers(n, heads, d)
    chosen = [best(q, k, position, count, size) for position in range(n)]
    assert run(choosing(q, k, count, size), range(n), None, precision).tolist() == chosen

    expected = 0.25 * np.einsum("phd,kd->phk", q, k)
    for position, own in enumerate(chosen):
        for key in range(n):
            if key > position or key // size not in [*own, (position + 1) // size]:
                expected[position, :, key] = -np.inf
    to_scores, to_heads = attending(q, k, count, size)
    scores = run(to_scores, range(n), None, precision)
    np.testing.assert_array_equal(scores.reshape(expected.shape), expected)
    inputs = to_scores[-1].out, to_scores[-2].out
    zeroing = DropGradient(inputs, like(inputs[0]), to_scores[-1].blocks)
    zeroed = run([*to_scores, zeroing], range(n), None, precision).reshape(expected.shape)
    is_dropped = (expected == -np.inf) & np.tri(n, dtype=bool)[:, None]
    np.testing.assert_array_equal(zeroed, np.where(is_dropped, 0, expected))
    weights, fused = np.exp(expected), run(to_heads, range(n), None, precision)
    mixed = weights / weights.sum(axis=2, keepdims=True) @ k
    np.testing.assert_allclose(fused.reshape(q.shape), mixed, atol=1e-5)
    apart = attending(q, k, count, size, apart=True)[1]
    assert_same_bits(run(apart, range(n), None, precision), fused)


def test_a_choice_among_scores_that_are_nan_shows():
    q, k = whole_numbers(12, 2, 4)
    *ops, choose = choosing(q, k, 2, 2)
    _, to_heads = attending(np.ones_like(q), np.ones_like(k), 2, 2)
    q[9, 1] = np.nan
    ops[0] = feed(q.reshape(12, -1)).but(out=ops[0].out)
    heads = run([*to_heads[:3], *ops, choose.but(out=to_heads[3].out), *to_heads[4:]], range(12))
    assert np.flatnonzero(np.isnan(heads).any(axis=1)).tolist() == [9]


@pytest.mark.parametrize("level", LEVELS)
def test_a_long_context_is_shared_among_many_threads(level):
    """Two sequences decode, one of them far shorter than the other."""
    q, k = whole_numbers(530, 3, 5)
    (*_, choose, _), ops = attending(q, k, 6, 4)
    found = []
    for threads, end in ((1, ops[-1]), (16, ops[-1]), (16, choose)):
        plan = Plan(None, tuple(ops), end.out)
        session = NativeBackend(plan, CpuSettings(load_kernels(level), threads)).session()
        for at, of in ((np.r_[:529, :70], np.repeat([0, 1], [529, 70])), ([529, 70], [0, 1])):
            at, of = np.int32(at), np.int32(of)
            rows = Rows(at, at, of, np.full(len(at), len(at) == 2))
            current = session.begin(plan, Request(keep_state=True), rows)
            current.run(0, len(current.schedule.waves))
        found.append(current.read((current.schedule.output,))[OUTPUT].copy())
    assert_same_bits(found[1], found[0])
    assert found[2].tolist() == [best(q, k, position, 6, 4) for position in (529, 70)]

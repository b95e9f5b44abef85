"""The kernels of recurrent layers at every CPU level, against their formulas."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run

from ember.plan.ops.columns import Join, PickHeads
from ember.plan.ops.elementwise import SIGMOID, Elementwise
from ember.plan.ops.recurrences import (
    Convolve,
    ConvolveGradient,
    Decay,
    DeltaRule,
    DeltaRuleGradient,
)
from ember.plan.values import Recurrence, Rows, flat, like

pytestmark = pytest.mark.cpu_only


def fma(a, b, c):
    """The product is exact in float64."""
    return (np.float64(a) * b + c).astype("f4")


def one_sequence(n_rows):
    numbers = np.arange(n_rows, dtype=np.int32)
    return Rows(numbers, numbers, 0 * numbers, numbers >= 0)


def test_rows_are_joined_and_heads_picked():
    x, y = np.arange(30, dtype="f4").reshape(2, 15), -np.ones((2, 3), "f4")
    first, second = feed(x), feed(y)
    joined = Join((first.out, second.out), flat(18))
    picked = PickHeads((joined.out,), flat(12), np.array([5, -1, 0, 2], np.int32))
    expected = np.hstack([y, np.zeros_like(y), x[:, :3], x[:, 6:9]])
    assert_same_bits(run([first, second, joined, picked], [0, 1]), expected)


def test_gates_and_their_slopes():
    x = np.concatenate([np.linspace(-30, 30, 1001), [-200, -87, 0, 89, 1e4]]).astype("f4")[None]
    rate = against_a_guard_page(-np.geomspace(1e-3, 2, x.size).astype("f4"))
    bias = against_a_guard_page(np.full(x.size, 0.25, "f4"))
    source, gradient = feed(x), feed(np.full_like(x, 3))
    one, two, out = (source.out,), (source.out, gradient.out), like(source.out)
    sigmoid, shifted = np.exp(-np.logaddexp(0, -np.float64(x))), np.float64(x + bias)
    decay = np.exp(rate * np.logaddexp(0, shifted))
    for op, expected in [
        (Elementwise(one, out, SIGMOID), sigmoid),
        (Elementwise(two, out, SIGMOID.slopes[0]), 3 * sigmoid * np.exp(-np.logaddexp(0, 1.0 * x))),
        (Decay(one, out, rate, bias), decay),
        (Decay(two, out, rate, bias), 3 * decay * rate * np.exp(-np.logaddexp(0, -shifted))),
    ]:  # An exponent of 60 is rounded by 4e-6, which is the result's relative error.
        np.testing.assert_allclose(run([source, gradient, op], [0]), expected, 1e-5, 1e-35)


@pytest.mark.parametrize(("n_rows", "n_taps", "width"), [(1, 4, 5), (2, 4, 32), (9, 3, 531)])
def test_a_convolution_is_one_chain_over_its_taps(n_rows, n_taps, width):
    rng = np.random.default_rng(width)
    taps = against_a_guard_page(rng.standard_normal((n_taps, width), "f4"))
    x = rng.standard_normal((n_rows, width), "f4")

    def convolved(rows):
        padded, total = np.pad(rows, [(n_taps - 1, 0), (0, 0)]), np.zeros_like(rows)
        for j, tap in enumerate(taps):
            total = fma(tap, padded[j : j + n_rows], total)
        return total

    source = feed(x)
    forward = Convolve((source.out,), flat(width), taps, carries=Recurrence(n_taps - 1, 1, width))
    assert_same_bits(run([source, forward], range(n_rows)), convolved(x))
    backward = ConvolveGradient((source.out,), flat(width), taps)
    assert_same_bits(run([source, forward, backward], range(n_rows)), convolved(x[::-1])[::-1])


def delta_rule(n_rows, n_keys, n_heads, size):
    """Its inputs, the op that feeds them, and the op."""
    rng = np.random.default_rng(size)
    x = rng.standard_normal((n_rows, (2 * n_keys + n_heads) * size + 2 * n_heads), "f4")
    x[:, : 2 * n_keys * size] /= size**0.5
    x[:, -2 * n_heads :] = rng.uniform(0.1, 1, (n_rows, 2 * n_heads))
    source, state = feed(x), Recurrence(n_heads, size, size)
    return x, source, DeltaRule((source.out,), flat(n_heads * size), n_keys, size, carries=state)


SIZES = [(1, 1, 1, 3), (11, 2, 6, 37), (5, 1, 2, 128)]


@pytest.mark.parametrize(("n_rows", "n_keys", "n_heads", "size"), SIZES)
def test_the_delta_rule_has_the_written_sums(n_rows, n_keys, n_heads, size):
    x, source, rule = delta_rule(n_rows, n_keys, n_heads, size)
    state, expected = np.zeros((n_heads, size, size), "f4"), []

    def read(vectors):
        total = np.zeros((n_heads, size), "f4")
        for i in range(size):
            total = fma(vectors[:, i, None], state[:, i], total)
        return total

    for row in x:
        q, k = row[: 2 * n_keys * size].reshape(2, n_keys, size)[:, np.arange(n_heads) % n_keys]
        v = row[2 * n_keys * size : -2 * n_heads].reshape(n_heads, size)
        beta, decay = row[-2 * n_heads :].reshape(2, n_heads, 1)
        change = beta * fma(-decay, read(k), v)
        state = fma(decay[..., None], state, k[..., None] * change[:, None])
        expected.append(read(q).ravel())
    assert_same_bits(run([source, rule], range(n_rows)), np.array(expected))


@pytest.mark.parametrize(("n_rows", "n_keys", "n_heads", "size"), SIZES)
def test_the_delta_rules_gradient_is_its_slope(n_rows, n_keys, n_heads, size):
    x, source, rule = delta_rule(n_rows, n_keys, n_heads, size)
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((n_rows, rule.out.width), "f4")
    gradient = feed(weights)
    back = DeltaRuleGradient((source.out, gradient.out), like(source.out), rule)
    found = run([source, gradient, rule, back], range(n_rows))

    def metric(inputs):
        states = {0: np.zeros(rule.carries.shape)}
        return (rule.reference(one_sequence(n_rows), inputs, states) * weights).sum()

    ends = np.cumsum([0, n_keys * size, n_keys * size, n_heads * size, n_heads, n_heads])
    for first, last in pairwise(ends):  # Queries, keys, values, betas, decays.
        step = np.zeros(x.shape)
        step[:, first:last] = 1e-6 * rng.standard_normal((n_rows, last - first))
        slope = (metric(x + step) - metric(x - step)) / 2
        terms = found * step
        assert terms.sum() == pytest.approx(slope, abs=1e-5 * np.linalg.norm(terms) + 1e-14)

import math

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor

from ember.plan.ops.along import Along, Vectors
from ember.plan.ops.columns import Columns
from ember.plan.ops.elementwise import FORMULAS, Elementwise
from ember.plan.ops.embed import Embed
from ember.plan.ops.norm import Norm
from ember.plan.ops.rope import Angles, Rope
from ember.plan.ops.site import AtSite
from ember.plan.sites import Site
from ember.plan.values import flat

# Through both ends of exp's range and down to tiny values, in rows with a ragged end.
X = np.concatenate([np.linspace(-100, 100, 2001), np.geomspace(1e-20, 1, 58)]).astype("f4")
X = X.reshape(29, 71)


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def elementwise(formula, x, constant=0.0):
    source = feed(x)
    op = Elementwise((source.out,), flat(x.shape[1]), FORMULAS[formula], constant)
    return run([source, op], range(len(x)))


def test_silu_is_within_a_few_rounding_errors():
    expected = X * sigmoid(X.astype(np.float64))
    np.testing.assert_allclose(elementwise("silu", X), expected, rtol=3e-7, atol=1e-36)


def test_gelu_is_the_tanh_form():
    x = X.astype(np.float64)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(elementwise("gelu", X), expected, rtol=3e-7, atol=5e-8)


def test_exact_gelu():
    expected = X / 2 * np.vectorize(math.erfc)(-X.astype(np.float64) / math.sqrt(2))
    np.testing.assert_allclose(elementwise("exact_gelu", X), expected, rtol=3e-7, atol=3e-7)


@pytest.mark.parametrize("cap", [2.0, 30.0])
def test_softcap_keeps_relative_accuracy_near_zero(cap):
    expected = cap * np.tanh(X.astype(np.float64) / cap)
    np.testing.assert_allclose(elementwise("softcap", X, cap), expected, rtol=4e-7)


@pytest.mark.parametrize("formula", ["silu", "gelu", "exact_gelu", "softcap", "scale"])
def test_nan_survives(formula):
    assert np.isnan(elementwise(formula, np.full((1, 9), np.nan, np.float32), 2.0)).all()


@pytest.mark.parametrize(("group", "groups"), [(1, 1), (5, 3), (16, 2), (27, 1), (1000, 1)])
@pytest.mark.parametrize("centered", [False, True])
def test_norms(group, groups, centered):
    rng, groups = np.random.default_rng(group), 1 if centered else groups
    x = rng.normal(3, 2, (4, groups, group)).astype(np.float32)
    weight, bias = map(against_a_guard_page, rng.standard_normal((2, group), np.float32))
    source = feed(x.reshape(4, -1))
    op = Norm((source.out,), flat(groups * group), group, 0.01, centered, weight, bias)
    z = x.astype(np.float64) - centered * x.mean(axis=2, keepdims=True, dtype=np.float64)
    expected = z / np.sqrt(np.mean(z**2, axis=2, keepdims=True) + 0.01) * weight + bias
    np.testing.assert_allclose(run([source, op], range(4)), expected.reshape(4, -1), atol=3e-6)


def test_angles_are_rounded_from_float64_even_far_out():
    positions, radians = [0, 1, 2, 3, 1000, 131_071], 1e6 ** -np.linspace(0, 1, 24)
    result = run([Angles((), flat(48), radians / (np.pi / 2))], [0] * 6, positions)
    angles = np.outer(positions, radians)
    np.testing.assert_allclose(
        result, np.hstack([np.cos(angles), np.sin(angles)]), atol=2**-24.9, rtol=0
    )


def test_angles_are_stretched_by_the_length_of_their_period():
    positions, lengths = [0, 4, 5, 14, 15, 9000], against_a_guard_page(np.float32([1, 1.5, 0.3]))
    result = run([Angles((), flat(2), np.array([2 / np.pi]), lengths, 5)], [0] * 6, positions)
    expected = lengths[[0, 0, 1, 2, 2, 2]] * np.exp(1j * np.array(positions))
    np.testing.assert_allclose(result[:, 0] + 1j * result[:, 1], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
@pytest.mark.parametrize(("head_dim", "in_place"), [(10, True), (26, True), (26, False)])
def test_rope_multiplies_pairs_as_complex_numbers(pairing, head_dim, in_place):
    x, radians = (
        np.random.default_rng(0).standard_normal((9, 3, head_dim), "f4"),
        0.5 ** np.arange(5),
    )
    source, angles = feed(x.reshape(9, -1)), Angles((), flat(10), radians / (np.pi / 2))
    rope = Rope((source.out, angles.out), flat(3 * head_dim), pairing, head_dim)
    # A tap keeps its value to the end of the pass, so that RoPE cannot write over it.
    tap = [] if in_place else [AtSite((source.out,), flat(3 * head_dim), Site("input"))]
    result = run([source, *tap, angles, rope], range(9)).reshape(x.shape)
    assert_same_bits(result[..., 10:], x[..., 10:])
    result, x = result[..., :10], x[..., :10]

    def pairs(v):
        return (
            v[..., ::2] + 1j * v[..., 1::2]
            if pairing == "adjacent"
            else v[..., :5] + 1j * v[..., 5:]
        )

    turn = np.exp(1j * np.outer(range(9), radians))[:, None]
    np.testing.assert_allclose(pairs(result), pairs(x) * turn, atol=1e-6)


@pytest.mark.parametrize(("name", "function"), [("add", np.add), ("multiply", np.multiply)])
def test_sums_and_products_are_rounded_once(name, function):
    x, y = feed(X), feed(X[::-1])
    op = Elementwise((x.out, y.out), flat(X.shape[1]), FORMULAS[name])
    assert_same_bits(run([x, y, op], range(len(X))), function(X, X[::-1]))


@pytest.mark.parametrize(("start", "width"), [(0, 71), (3, 1), (17, 33), (70, 1)])
def test_columns(start, width):
    source = feed(X)
    result = run([source, Columns((source.out,), flat(width), start)], range(len(X)))
    assert_same_bits(result, X[:, start : start + width])


def test_an_embedding_by_position_ignores_the_token():
    op = Embed((), flat(X.shape[1]), tensor(X), "position")
    assert_same_bits(run([op], [0, 0, 0], [4, 5, 6]), X[4:7])


@pytest.mark.parametrize("width", [1, 16, 21, 100])
def test_along_multiplies_each_row_with_its_own_positions_vectors(width):
    rng, counts = np.random.default_rng(width), [3, 0, 37, 16, 1]
    starts, positions = np.cumsum([0, *counts], dtype=np.int32), rng.integers(0, 5, 43)
    x, rows = (rng.standard_normal((n, width), np.float32) for n in (43, starts[-1]))
    positions[-1] = 4  # A sequence's last row has its highest position.
    source, vectors = feed(x), Vectors(against_a_guard_page(rows), against_a_guard_page(starts))
    found = run([source, Along((source.out,), flat(37), vectors)], range(43), positions)
    for row, own, at in zip(found, x.astype(np.float64), positions, strict=True):
        np.testing.assert_allclose(
            row[: counts[at]], rows[starts[at] : starts[at + 1]] @ own, atol=1e-5
        )
        assert not row[counts[at] :].any()

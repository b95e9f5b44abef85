"""The kernels that bound a head's length and a neuron's factors, against their formulas."""

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import feed, run

from ember.plan.ops.bounds import Shorten, ShortenGradient, capped, capped_silu
from ember.plan.ops.elementwise import Elementwise
from ember.plan.values import flat, like

X = np.r_[np.linspace(-60, 60, 500), np.geomspace(1e-42, 1, 17), 0].astype("f4").reshape(14, 37)
GRADIENT = np.random.default_rng(0).standard_normal(X.shape, "f4")
FUNCTIONS = {
    capped: lambda x: 4 * np.tanh(x / 4),
    capped_silu: lambda x: 4 * np.tanh(x / 4) / (1 + np.exp(-x)),
}


def apply(formula, *arrays):
    sources = [feed(each) for each in arrays]
    op = Elementwise(tuple(each.out for each in sources), flat(X.shape[1]), formula)
    return run([*sources, op], range(len(X)))


@pytest.mark.parametrize("make", FUNCTIONS)
def test_the_activations(make):
    expected = FUNCTIONS[make](X.astype("f8"))
    np.testing.assert_allclose(apply(make(4), X), expected, rtol=6e-7, atol=1e-37)


@pytest.mark.cpu_only
@pytest.mark.parametrize("make", FUNCTIONS)
def test_their_slopes_and_ratios(make):
    function, (slope, ratio) = FUNCTIONS[make], make(4).slopes
    x = np.where(X == 0, 1e-50, X.astype("f8"))
    exact = function(x + 1e-20j).imag / 1e-20
    np.testing.assert_allclose(apply(slope, X, GRADIENT), GRADIENT * exact, atol=2e-6)
    np.testing.assert_allclose(apply(ratio, X, GRADIENT), GRADIENT * function(x) / x, rtol=1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("size", [1, 5, 37])
def test_only_heads_past_the_limit_are_shortened(size):
    rng, limit, eps = np.random.default_rng(size), size**0.5, 0.01
    x, gradient = rng.standard_normal((2, 9, 3, size), "f4")
    x[0, 0] = 0

    def factor(heads):
        scale = limit / (np.sqrt((heads**2).sum(axis=-1, keepdims=True)) + eps)
        return np.where(scale.real < 1, scale, 1)

    source, given = feed(x.reshape(9, -1)), feed(gradient.reshape(9, -1))
    op = Shorten((source.out,), like(source.out), size, limit, eps)
    found, scale = run([source, op], range(9)).reshape(x.shape), factor(x.astype("f8"))
    np.testing.assert_allclose(found, x * scale, rtol=1e-6)
    is_short = scale[..., 0] == 1
    assert 1 < is_short.sum() < is_short.size
    assert_same_bits(found[is_short], x[is_short])

    moved = x[..., None, :] + 1e-20j * np.eye(size)
    exact = np.einsum("rhij,rhj->rhi", (moved * factor(moved)).imag / 1e-20, gradient)
    for frozen, expected in ((False, exact), (True, gradient * scale)):
        back = ShortenGradient((source.out, given.out), like(source.out), op, frozen)
        found = run([source, given, back], range(9)).reshape(x.shape)
        np.testing.assert_allclose(found, expected, atol=1e-6)

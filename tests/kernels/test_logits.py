"""The kernels that read whole rows of logits, at every level, against the bits of NumPy."""

import decimal

import in_numpy
import numpy as np
import pytest
from helpers import LEVELS
from kernel_bench import against_a_guard_page

import ember
from ember.backends.cpu.kernels import load_kernels
from ember.levels import compiled
from ember.text import probabilities, sampler_steps
from ember.text.probabilities import Softmax, divergences
from ember.text.sampler_steps import Draw, draw_tokens
from ember.text.sampling import describe_chain

CHAIN = ember.SamplerChain(0)


@pytest.fixture(params=LEVELS)
def team(request, monkeypatch):
    monkeypatch.setattr(probabilities, "_kernels", lambda name: compiled(name, request.param))
    monkeypatch.setattr(sampler_steps, "_kernels", lambda: compiled("sampler", request.param))
    return load_kernels(request.param).team(3, None)


def some_rows(width):
    """Flat, usual and steep ones, one with many ties, and one with tokens ruled out."""
    rng = np.random.default_rng(width)
    rows = rng.standard_normal((5, width), np.float32) * np.float32([[0.01], [3], [400], [2], [5]])
    rows[3] = np.round(rows[3])
    rows[4, 1::3] = -np.inf
    return list(map(against_a_guard_page, rows))


def assert_same_doubles(found, expected):
    assert np.asarray(found, np.float64).tobytes() == np.asarray(expected, np.float64).tobytes()


@pytest.mark.parametrize("width", [1, 7, 9, 129, 1003, 8192 + 4099])
def test_probabilities(team, width):
    rows, tokens = some_rows(width), np.arange(5) * 41 % width
    logs = np.array(list(map(in_numpy.log_softmax, rows)))
    shares, order = in_numpy.exp_below_zero(logs), np.argsort(-np.array(rows), kind="stable")
    for own_team in (team, None):
        softmax = Softmax(rows, own_team, tokens)
        assert_same_doubles(softmax.logs, logs[range(5), tokens])
        assert_same_doubles(softmax.probabilities(), shares)
        assert softmax.ranks.tolist() == (np.argmax(order == tokens[:, None], axis=1) + 1).tolist()
    for count in (0, 1, 5, 200):
        ids, of_best = softmax.best(count)
        assert ids.tolist() == order[:, :count].tolist()
        assert_same_doubles(of_best, np.take_along_axis(logs, ids, 1))
    slopes, expected = against_a_guard_page(np.empty((5, width), "f4")), -shares
    Softmax(rows, team, tokens).write_slopes(-3, list(slopes))
    expected[range(5), tokens] += 1
    assert slopes.tobytes() == (expected / -3).astype("f4").tobytes()
    pairs = [(p, q) for p in rows for q in rows]
    found = divergences(*zip(*pairs, strict=True), team)
    assert_same_doubles(found, [in_numpy.kl(*pair) for pair in pairs])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 40, 66])
def test_a_row_that_is_not_finite_shows_and_spoils_no_other(team, bad, at):
    rows = np.zeros((2, 67), np.float32)
    rows[0, at] = bad
    softmax = Softmax(rows, team, [1, 1])
    np.testing.assert_array_equal(softmax.tops, [bad, 0])
    np.testing.assert_allclose(softmax.logs, [np.nan, -np.log(67)], rtol=1e-15)
    assert softmax.best(2)[0][1].tolist() == [0, 1]
    assert np.isnan(divergences(rows, rows[::-1], team)).all()
    assert draw_tokens([Draw(row, None, [], 0.0) for row in rows], team) == [None, 0]


def test_exp_and_log_are_the_decimal_modules():
    """Some of so many lie so near a tie that a long double cannot settle them."""
    x = np.concatenate([np.random.default_rng(0).uniform(-30, 0, 1500), [0, -1e-300, -744, -800]])
    exact = [in_numpy.DIGITS.exp(decimal.Decimal(each)) for each in x]
    assert_same_doubles(probabilities.exp(x), list(map(float, exact)))
    rows = np.stack([np.zeros_like(x), x], axis=1).astype(np.float32)[:500]
    expected = [in_numpy.log_softmax(row)[0] for row in rows]
    assert_same_doubles(Softmax(rows, None, [0] * 500).logs, expected)


@pytest.mark.parametrize("width", [1, 70, 5003])
def test_draws(team, width):
    """The uniforms include those at which one candidate's share ends, so any other sum shows."""
    rng, biases = np.random.default_rng(0), {0: 4.5, width + 1: 1.0, 1: -np.inf}
    chains = [
        CHAIN,
        CHAIN.temperature(0.8).top_p(0.95),
        CHAIN.top_k(40).top_p(0.5, 3).temperature(1.7).min_p(0.2, 2),
        CHAIN.logit_bias(biases).penalties(9, 1.3, 0.2, 0.1).top_k(width // 3 + 1).min_p(1e-3),
        CHAIN.top_k(9).penalties(64, 0.5).top_p(1e-9).temperature(0),
    ]
    for row in some_rows(width):
        history = [*in_numpy.best(row, 6).tolist(), *rng.integers(0, width, 3).tolist()] * 2
        for chain in chains:
            ids, logits = in_numpy.filtered(row, describe_chain(chain), history)
            ends = in_numpy.weights(logits, logits.max()).cumsum(dtype=float)
            ends = rng.choice(ends / ends[-1], 4) * rng.uniform(1 - 1e-7, 1 + 1e-7, 4)
            uniforms = [0, 1 - 2**-53, rng.random(), *ends[ends < 1]]
            filters = [step.filter(history) for step in chain._steps]
            found = draw_tokens([Draw(row, None, filters, each) for each in uniforms], team)
            assert found == [in_numpy.draw(ids, logits, each) for each in uniforms]
        assert draw_tokens([Draw(row, None, None, 0)], team) == [row.argmax()]

from collections import Counter

import numpy as np
import pytest

import ember
from ember.text.sampler_steps import Draw, draw_tokens
from ember.text.sampling import Sampler

P = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
CHAIN = ember.SamplerChain(seed=1)


def shares(chain, logits, history=(), draws=3000):
    sampler = Sampler(chain)
    counts = Counter(sampler.choose(np.array(logits, np.float32), history) for _ in range(draws))
    return np.array([counts[token] for token in range(len(logits))]) / draws


@pytest.mark.parametrize(
    ("chain", "weights"),
    [
        (CHAIN, P),
        (CHAIN.temperature(0.5), P**2),
        (CHAIN.temperature(0), P == 0.4),
        (CHAIN.temperature(1e-320), P == 0.4),
        (CHAIN.top_k(2), P * (P >= 0.3)),
        (CHAIN.top_k(99).top_p(1).min_p(0), P),
        (CHAIN.top_p(0.69), P * (P >= 0.3)),
        (CHAIN.top_p(0.71), P * (P >= 0.15)),
        (CHAIN.top_p(0.1, min_keep=2), P * (P >= 0.3)),
        (CHAIN.min_p(0.9, min_keep=2), P * (P >= 0.3)),
        (CHAIN.top_k(4).logit_bias({0: np.log(3), 1: -np.inf, 2: 9}), P * [3, 0, 0, 1, 1]),
        (CHAIN.min_p(0.3), P * (P >= 0.15)),
        (CHAIN.top_p(0.8).temperature(0.5), P**2 * (P >= 0.15)),
        (CHAIN.temperature(0.5).top_p(0.8), P**2 * (P >= 0.3)),
    ],
)
def test_draws_follow_the_definitions(chain, weights):
    drawn = shares(chain, np.log(P))
    np.testing.assert_array_equal(drawn > 0, weights > 0)
    np.testing.assert_allclose(drawn, weights / weights.sum(), atol=0.035)  # 4 standard errors


def test_penalties():
    drawn = shares(CHAIN.penalties(3, 2.0, 0.25, 0.5), [3, -0.25, 0.5, 0], history=[2, 0, 1, 0])
    weights = np.exp([3 / 2 - 0.5 - 0.5, -0.25 * 2 - 0.25 - 0.5, 0.5, 0])
    np.testing.assert_allclose(drawn, weights / weights.sum(), atol=0.035)


@pytest.mark.parametrize("chain", [None, CHAIN.temperature(0), CHAIN.top_k(1)])
def test_the_lowest_id_wins_a_tie(chain):
    assert shares(chain, [0, 2, 2, 1], draws=20).tolist() == [0, 1, 0, 0]


def test_minus_infinity_rules_a_token_out():
    assert shares(CHAIN.temperature(5), [-np.inf, 0, -np.inf], draws=50).tolist() == [0, 1, 0]


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 1], [-np.inf] * 2, [[1, 2]], []], ids=str)
def test_logits_that_allow_no_choice(logits):
    with pytest.raises(ember.EmberError, match="logit"):
        CHAIN.sampler().choose(logits)


@pytest.mark.parametrize("logits", ["abc", ["a", "b"], [[1], [2, 3]], {0: 1.0}, [1j, 2]], ids=str)
def test_logits_that_are_not_numbers(logits):
    with pytest.raises(ember.EmberError, match="logits must be real numbers"):
        CHAIN.sampler().choose(logits)


def test_a_bias_that_leaves_nothing():
    with pytest.raises(ember.EmberError, match="rules out every token"):
        shares(CHAIN.top_k(1).logit_bias({1: -np.inf}), [0, 1])


@pytest.mark.parametrize("seed", range(6))
def test_the_shortcuts_for_large_vocabularies_equal_the_plain_definitions(seed):
    rng = np.random.default_rng(seed)
    logits = np.round(rng.standard_normal(30_011) * (1 + seed), 1).astype(np.float32)  # Many ties.
    exact = np.exp(logits.astype(np.float64) - logits.max())
    ranked = np.argsort(-logits, kind="stable")
    size = np.searchsorted(np.cumsum(exact[ranked]), 0.9 * exact.sum()) + 1
    for chain, count in (*((CHAIN.top_k(k), k) for k in (1, 40, 5000)), (CHAIN.top_p(0.9), size)):
        # At this temperature the kept tokens are equally likely, so each gets one of the draws.
        filters = [step.filter(()) for step in chain.temperature(1e30)._steps]
        places = np.unique(np.linspace(0, count - 1, 200).astype(int))
        draws = [Draw(logits, None, filters, (place + 0.5) / count) for place in places]
        assert draw_tokens(draws) == np.sort(ranked[:count])[places].tolist()
    running = np.cumsum(exact) / exact.sum()
    for uniform in (0, *rng.random(50), 1 - 2**-53):
        [token] = draw_tokens([Draw(logits, None, [], uniform)])
        assert (
            running[token] - exact[token] / exact.sum() - 1e-6 <= uniform <= running[token] + 1e-6
        )


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("temperature", [-1]),
        ("temperature", [float("nan")]),
        ("temperature", ["hot"]),
        ("top_k", [0]),
        ("top_k", [1.5]),
        ("top_p", [0]),
        ("top_p", [1.01]),
        ("min_p", [2]),
        ("logit_bias", [{1: float("inf")}]),
        ("logit_bias", [{"a": 1}]),
        ("logit_bias", [5]),
        ("penalties", [64, 0]),
    ],
)
def test_nonsensical_values(method, arguments):
    with pytest.raises(ember.EmberError, match="must be"):
        getattr(CHAIN, method)(*arguments)


def test_a_logit_bias_that_names_a_token_twice_is_refused():
    with pytest.raises(ember.EmberError, match="names token 5 twice"):
        CHAIN.logit_bias([(5, 1), (5, 2)])

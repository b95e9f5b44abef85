from collections import Counter

import numpy as np
import pytest

import ember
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


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 1], [-np.inf, -np.inf]])
def test_logits_that_allow_no_choice(logits):
    with pytest.raises(ember.EmberError, match="cannot choose"):
        shares(None, logits)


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
        ("penalties", [64, 0]),
    ],
)
def test_nonsensical_values(method, arguments):
    with pytest.raises(ember.EmberError, match="must be"):
        getattr(CHAIN, method)(*arguments)

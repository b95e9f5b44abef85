import numpy as np
import pytest
import tiny
from helpers import Probe, log_softmax

import ember
from ember.experiments import ZeroLayerOutput

IDS = tiny.IDS * 3


@pytest.mark.parametrize("experiment", [None, ZeroLayerOutput("1:attention")])
def test_scores_are_the_log_softmax_of_the_logits(model, experiment):
    logits = model.run(IDS[:-1], logits="all", experiment=experiment).logits
    expected = log_softmax(logits)[range(len(logits)), IDS[1:]]
    score = model.score(IDS, experiment)
    np.testing.assert_allclose(score.logprobs, expected, rtol=1e-12)
    order = np.argsort(-logits, kind="stable").tolist()
    assert score.ranks.tolist() == [row.index(t) + 1 for row, t in zip(order, IDS[1:], strict=True)]
    assert (score.total, score.perplexity) == pytest.approx(
        (expected.sum(), np.exp(-expected.mean()))
    )
    tail = model.score(IDS[:99], experiment, continuation=IDS[99:])
    assert (tail.start, tail.logprobs.tolist()) == (99, score.logprobs[98:].tolist())


def test_a_long_texts_logits_are_never_all_held(model):
    probe = Probe(["after_logits"])
    model.score(IDS * 3, probe)
    assert [len(values) for _, values in probe.seen] == [64] * 9 + [53]


def test_a_token_that_spans_the_join_is_the_continuations(model):
    score = model.score("in t", continuation="he rain")
    assert score.tokens == model.tokenize("in the rain")
    assert model.detokenize(score.tokens[score.start :]) == " the rain"


@pytest.mark.parametrize(("window", "stride"), [(7, 7), (7, None), (7, 3), (5, 1), (99, 50)])
def test_each_token_is_scored_once_in_the_first_window_that_reaches_it(model, window, stride):
    ids, step = IDS[:24], stride or window
    firsts = [min(s for s in range(0, 24, step) if i <= s + window) for i in range(1, 24)]
    expected = [model.score(ids[first : i + 1]).logprobs[-1] for i, first in enumerate(firsts, 1)]
    assert model.score(ids, window=window, stride=stride).logprobs.tolist() == expected
    tail = model.score(ids[:17], continuation=ids[17:], window=window, stride=stride)
    assert tail.logprobs.tolist() == expected[16:]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "nothing to score"),
        ([5], {}, "nothing to score"),
        ("a b", {"continuation": ""}, "nothing to score"),
        ("h", {"continuation": "e b"}, "very first token belongs"),
        ([5, 999], {}, "outside the vocabulary"),
        ([5] * 702, {}, "702 tokens do not fit: give a window"),
        ([5] * 9, {"stride": 2}, "give a window"),
        ([5] * 9, {"window": 2, "stride": 3}, "must not exceed"),
        ([5] * 9, {"window": 701}, "must not exceed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(model, prompt, options, cause):
    with pytest.raises(ember.EmberError, match=cause):
        model.score(prompt, **options)

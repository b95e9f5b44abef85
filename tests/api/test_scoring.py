import numpy as np
import pytest
import samples
import tiny
from helpers import Probe, log_softmax

import ember
from ember.api.scoring import Scored
from ember.experiments import Noise, Patch, Zero, ZeroLayerOutput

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


def test_a_hook_sees_a_long_text_once_and_few_logits_are_held(model, monkeypatch):
    def last_row(event, values):
        values[-1] = 0

    logits = model.run(IDS[:-1], (), "all", Zero("0:after_mlp", positions=-1)).logits
    expected = log_softmax(logits)[range(len(logits)), IDS[1:]]
    sizes, add = [], Scored.add
    monkeypatch.setattr(
        Scored, "add", lambda self, rows, team: sizes.append(len(rows)) or add(self, rows, team)
    )
    for experiment in (Zero("0:after_mlp", positions=-2), ember.hook("0:after_mlp", last_row)):
        np.testing.assert_allclose(model.score(IDS, experiment).logprobs, expected, rtol=1e-12)
    assert sizes == [64, 64, 64, 17] * 2
    model.score(IDS, probe := Probe(["after_logits"]))
    assert [len(values) for _, values in probe.seen] == [209]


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


def test_later_windows_begin_with_the_texts_bos(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    [bos], rest = model.tokenize(""), IDS[10:20]
    score = model.score([bos, *rest], window=4, capture=["1:after_layer"])
    windows = [
        model.score([bos, *rest[:4]]),
        model.score([bos, *rest[3:7]]),
        model.score([bos, *rest[6:]]),
    ]
    expected = [*windows[0].logprobs, *windows[1].logprobs[1:], *windows[2].logprobs[1:]]
    assert score.logprobs.tolist() == expected and len(score["1:after_layer"]) == 10


@pytest.mark.parametrize("first", [[], [1]], ids=["no BOS", "BOS"])
def test_positions_count_in_the_whole_text(tiny_file, first):
    model = ember.load(tiny_file("gemma4"))
    ids, site = (first + IDS[10:30])[:20], "0:before_layer"
    other = model.run(IDS[30:50], site)
    for edit in (
        Zero(site, positions=[0, 3, -3]),
        Noise(site, 1.0),
        Patch(site, other),
        ember.hook(site, lambda event, values: values * (event.positions != 9)[:, None]),
    ):
        cut = model.score(ids, edit, window=8, stride=5, capture=site)
        assert (cut[site] == model.run(ids, site, experiment=edit)[site][:-1]).all()
    model.score(ids, Zero("0:pattern", heads=1), window=8)
    with pytest.raises(ember.EmberError, match="each window has other keys"):
        model.score(ids, Probe(["0:scores"]), window=8)


def test_an_images_rows_are_not_scored(seeing):
    prompt = ["a b", ember.Image(samples.noise_picture(20, 20)), "c d"]
    score, run = seeing.score(prompt), seeing.run(prompt, logits="all")
    is_text = [type(token) is int for token in run.tokens[1:]]
    expected = log_softmax(run.logits)[range(len(is_text)), run.tokens[1:]][is_text]
    assert (
        (score.ranks > 0).tolist()
        == (~np.isnan(score.logprobs)).tolist()
        == is_text
        != [True] * len(is_text)
    )
    assert (score.total, score.perplexity) == pytest.approx(
        (expected.sum(), np.exp(-expected.mean()))
    )
    with pytest.raises(ember.EmberError, match="without an image"):
        seeing.context().decode(np.array(run.tokens))


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "nothing to score"),
        ([5], {}, "nothing to score"),
        ("a b", {"continuation": ""}, "nothing to score"),
        ([5, 999], {}, "outside the vocabulary"),
        ([5] * 702, {}, "702 tokens do not fit: give a window"),
        ([5] * 9, {"stride": 2}, "give a window"),
        ([5] * 9, {"window": 2, "stride": 3}, "must not exceed"),
        ([5] * 9, {"window": 4, "capture": "0:heads"}, "attention sink.*stride=2"),
        ([5] * 9, {"window": 701}, "must not exceed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(model, prompt, options, cause):
    with pytest.raises(ember.EmberError, match=cause):
        model.score(prompt, **options)

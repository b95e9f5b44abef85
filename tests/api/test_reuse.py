"""A context that is used again gives what a fresh one gives, and reads no more than it must."""

from pathlib import Path

import pytest
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember import research
from ember.experiments import ActivationStats, Add, Edits, Scale, Zero, ZeroLayerOutput

SITE = "0:after_mlp"
HALVE = ember.hook(SITE, lambda event, values: values / 2)
STEER = Add(SITE, 1.0)


def assert_as_fresh(model, context, prompt, experiment, n_reused):
    options = {"logprobs": 0, "experiment": experiment}
    list(stream := model.stream(prompt, 3, context=context, **options))
    done, fresh = stream.completion, model.complete(prompt, 3, **options)
    assert (done.tokens, done.logprobs.tolist()) == (fresh.tokens, fresh.logprobs.tolist())
    assert done.timings.prefill_tokens == len(prompt) - n_reused
    return done


@pytest.mark.parametrize("family", ["llama", "qwen35"])
@pytest.mark.parametrize(
    ("first", "second", "n_reused"),
    [
        (None, None, 10),
        (STEER, None, 0),
        (None, STEER, 0),
        (STEER, Add(SITE, 1.0), 10),
        (STEER, Add(SITE, 2.0), 0),
        ([STEER, Scale(SITE, 2)], [Scale(SITE, 2), STEER], 0),
        (Zero(SITE, positions=3), None, 3),
        (*[Zero(SITE, positions=3)] * 2, 10),
        (*[Zero(SITE, positions=-1)] * 2, 7),
        (*[Zero(SITE, phase="decode")] * 2, 8),
        (*[Zero(SITE, phase="prefill")] * 2, 8),
        (*[ZeroLayerOutput("0:mlp")] * 2, 10),
        (ZeroLayerOutput("0:mlp"), ZeroLayerOutput("1:mlp"), 0),
        (Scale("after_logits", 2), ember.hook("after_logits", lambda _, values: -values), 10),
        (HALVE, HALVE, 0),
        (ActivationStats(), None, 10),
        (None, ActivationStats(), 0),
    ],
)
def test_a_second_turn(tiny_file, family, first, second, n_reused):
    model = ember.load(tiny_file(family))
    done = assert_as_fresh(model, context := model.context(), IDS[:8], first, 0)
    assert_as_fresh(model, context, IDS[:8] + done.tokens + IDS[8:12], second, n_reused)


def test_an_edit_that_is_changed_in_place_is_another_edit(model):
    context, edit = model.context(), Scale(SITE, 2)
    context.decode(IDS[:8], experiment=edit)
    edit.factor = 3.0
    assert_as_fresh(model, context, IDS[:12], edit, 0)


def test_edits_are_counted_in_reused_rows_too(model):
    context, edits = model.context(), Edits([Zero(SITE, positions=1), STEER])
    context.decode(IDS[:8], experiment=edits)
    list(model.stream(IDS[:12], 3, experiment=edits, context=context))
    assert edits.firings == [1, 3]


@pytest.mark.parametrize(("experiment", "n_reused"), [(None, 5), (Zero(SITE, positions=5), 8)])
def test_forks_and_saved_caches_know_their_edits(model, tmp_path, experiment, n_reused):
    context, other = model.context(), model.context()
    context.decode(IDS[:8], experiment=Zero(SITE, positions=5))
    context.save(tmp_path / "cache", context.fork())
    other.load(tmp_path / "cache")
    assert_as_fresh(model, other, IDS[:12], experiment, n_reused)


def test_an_older_saved_cache_may_hold_any_edit():
    pinned = Path(__file__).parents[1] / "pinned"
    model = ember.load(pinned / "qwen35moe.gguf")
    (context := model.context()).load(pinned / "qwen35moe.cache")
    assert_as_fresh(model, context, [5, 6, 7, 8], None, 0)


def test_captures_and_manifests_have_the_whole_prompt(model):
    (context := model.context()).decode(IDS[:8])
    list(stream := model.stream(IDS[:12], 1, context=context, capture=[SITE]))
    assert_same_bits(stream.completion[SITE], model.run(IDS[:12], [SITE])[SITE])
    list(stream := model.stream(IDS[:12], 2, context=context, record=True))
    assert research.replay(stream.completion.manifest, model).causes == []


def test_streams_take_turns_in_a_context(model):
    context, prompts = model.context(), [IDS[:8], IDS[8:16]]
    for prompt, stream in [(each, model.stream(each, 3, context=context)) for each in prompts]:
        assert "".join(stream) == model.complete(prompt, 3).text
    for meddle in (lambda: context.decode([5]), context.clear):
        next(stream := model.stream(prompts[0], 30, context=context))
        meddle()
        with pytest.raises(ember.EmberError, match="changed in the meantime"):
            list(stream)

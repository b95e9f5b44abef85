"""Captures while generating and scoring, conversations as prompts, and finding text."""

import pickle

import numpy as np
import pytest
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember import research
from ember.experiments import PerPrompt, Zero

SITES = ["0:scores", "1:pattern", "1:after_mlp"]
MESSAGES = [{"role": "user", "content": "Hi"}]


def assert_rows_of_a_run(model, result, tokens):
    run = model.run(tokens, SITES)
    for site in SITES:
        assert_same_bits(result[site], run[site])


def test_generating_captures_every_position_that_was_read(model, chat_model):
    done = model.complete(IDS, 5, capture=[*SITES, "after_logits"], speculate=True)
    assert_rows_of_a_run(model, done, IDS + done.tokens[:-1])
    assert done["after_logits"].argmax(axis=1).tolist() == done.tokens
    reply = chat_model.chat(MESSAGES, 3, capture=SITES)
    assert_rows_of_a_run(chat_model, reply, reply.prompt_tokens + reply.tokens[:-1])
    assert model.complete(IDS, 0, capture=SITES)["1:after_mlp"].shape == (0, 96)


def test_scoring_captures_each_position_once(model):
    long = IDS * 5
    assert_rows_of_a_run(model, model.score(long, capture=SITES), long[:-1])
    assert_rows_of_a_run(model, model.score_batch([IDS[:4], long], capture=SITES)[1], long[:-1])
    found = model.score(long, window=40, stride=25, capture="1:after_mlp")["1:after_mlp"]
    assert len(found) == len(long) - 1
    assert_same_bits(found[40:65], model.run(long[25:65], "1:after_mlp")["1:after_mlp"][15:])
    with pytest.raises(ember.EmberError, match="several windows"):
        model.score(long, window=40, capture=SITES)


@pytest.mark.parametrize("logits", ["none", "last", "all"])
@pytest.mark.parametrize("experiment", [None, Zero("0:heads", heads=0)])
@pytest.mark.parametrize("sites", [SITES, [*SITES, "before_logits"]])
def test_positions_choose_the_rows_of_captures(model, logits, experiment, sites):
    prompts, positions = [IDS, IDS[:6]], [[7, 2, -3], [1]]
    runs = model.run_batch(prompts, sites, logits, experiment, positions=PerPrompt(positions))
    for prompt, own, run in zip(prompts, positions, runs, strict=True):
        whole = model.run(prompt, sites, "all", experiment)
        assert run.captured_positions == [at % len(prompt) for at in own]
        assert_same_bits(run.logits, model.run(prompt, (), logits, experiment).logits)
        for site in sites:
            assert_same_bits(run[site], whole[site][own])


def test_a_conversation_is_a_prompt(chat_model):
    model, answered = chat_model, [*MESSAGES, {"role": "assistant", "content": "Yo"}]
    ids = model.tokenize_chat(MESSAGES)
    assert model.run(MESSAGES).tokens == ids
    assert model.detokenize(model.encode_batch([answered])[0]).endswith("Yo")
    score = model.score(MESSAGES, continuation="Yo")
    assert (score.start, model.detokenize(score.tokens[score.start :])) == (len(ids), "Yo")
    for prompts in (MESSAGES, [MESSAGES]):
        sweep = research.sweep(model, prompts, [None], research.log_probability("Yo"))
        assert sweep.baseline.tolist() == [score.total]
    with pytest.raises(ember.EmberError, match="not one prompt"):
        model.run_batch(MESSAGES)


def test_finding_text(model):
    text = "he saw the é, and he left"
    labels, bytes_before = model.token_labels(text), len(model.encode(text)) - len(text.encode())
    assert "".join(labels).endswith(", and he left")

    def spelled(*arguments):
        return model.detokenize(model.encode(text)[at] for at in model.find(text, *arguments))

    assert (spelled("he"), spelled(" the é"), spelled("he", -1)) == ("hehe", " the é", "he")
    assert model.find(model.encode(text), "he", 1)[0] <= max(bytes_before, 0)
    assert model.find(text, "he", 2) == model.find(text, "he", -1) != model.find(text, "he", 1)
    for arguments, message in ((("she",), "is not in the prompt"), (("he", 3), "occurs 2 time")):
        with pytest.raises(ember.EmberError, match=message):
            model.find(text, *arguments)


@pytest.mark.real
def test_finding_text_among_gpt2s_tokens(real_file):
    model, text = (
        ember.load(real_file("openai-community/gpt2")),
        "When John and Mary went, John ran",
    )
    assert model.token_labels(text)[:4] == ["When", " John", " and", " Mary"]
    assert (model.find(text, " Mary"), model.find(text, "John")) == ([3], [1, 6])
    assert model.find(text, "ary", word_parts=True) == [3]


def test_a_run_pickles_without_its_model(model):
    run = model.run(IDS, "1:heads")
    twin = pickle.loads(pickle.dumps(run))
    assert (run.model, twin.model) == (model, None)
    np.testing.assert_array_equal(twin["-1:heads"], run["1:heads"])

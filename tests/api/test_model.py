import numpy as np
import pytest
from helpers import assert_same_bits

import ember


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("logits", "rows"), [("last", 1), ("all", 3), ("none", 0)])
def test_which_rows_get_logits(tiny_file, backend, logits, rows):
    model = ember.load(tiny_file(), backend=backend)
    assert model.run([1, 2, 3], logits=logits).logits.shape == (rows, 307)
    assert model.context().decode([1, 2, 3], logits=logits).shape == (rows, 307)


def test_text_lists_and_arrays_are_the_same_prompt(model):
    ids = model.tokenize("in the rain")
    for prompt in ("in the rain", tuple(ids), np.array(ids, np.uint16), iter(ids)):
        run = model.run(prompt)
        assert run.tokens == ids
        assert_same_bits(run.logits, model.run(ids).logits)
    assert model.run_batch([]) == []


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([307], "id 307 is outside"),
        ([-1], "id -1 is outside"),
        ([2**40], "outside"),
        ([1.0], "whole number"),
        ([1.5], "whole number"),
        (np.ones((2, 2), int), "flat list"),
        (b"bytes", "decode it"),
        (5, "flat list"),
        ([1] * 701, "701 tokens do not fit the context of 700"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_prompts(model, prompt, cause):
    with pytest.raises(ember.EmberError, match=cause):
        model.run(prompt)


def test_a_context_holds_what_it_was_made_for(model):
    context = model.context(n_ctx=4)
    context.decode([1, 2, 3])
    with pytest.raises(ember.EmberError, match="context of 4 after the 3"):
        context.decode([4, 5])
    assert_same_bits(context.decode([4]), model.run([1, 2, 3, 4]).logits)
    assert model.context(n_ctx=2048).n_ctx == model.context().n_ctx == 700


@pytest.mark.parametrize(
    "arguments",
    [
        {"threads": 0},
        {"threads": 10**6},
        {"threads": "2"},
        {"precision": "low"},
        {"backend": "gpu"},
    ],
    ids=str,
)
def test_bad_load_arguments(tiny_file, arguments):
    with pytest.raises(ember.EmberError, match=next(iter(arguments))):
        ember.load(tiny_file(), **arguments)


def test_requests_that_cannot_be_honoured(model):
    with pytest.raises(ember.EmberError, match="logits must be one of"):
        model.run([1], logits=True)
    with pytest.raises(ember.EmberError, match="no row reaches it"):
        model.run([1], capture=["before_logits"], logits="none")
    with pytest.raises(ember.EmberError, match="not captured; this run has 0:key"):
        model.run([1], capture=["0:key"])["1:key"]
    with pytest.raises(ember.EmberError, match="list of prompts"):
        model.run_batch("one text")

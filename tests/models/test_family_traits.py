"""What follows from a parallel residual, a norm over all heads, and LongRoPE's two sets."""

import json
import pickle

import numpy as np
import pytest
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember.experiments import Add, Zero
from ember.research import logit_difference, replay, sweep


def test_a_parallel_layer_has_no_mid_layer_and_says_why(tiny_file):
    model = ember.load(tiny_file("gptneox"))
    for given in ({"capture": ["*:mid_layer"]}, {"experiment": Zero("0:mid_layer")}):
        with pytest.raises(ember.EmberError, match="attention and the MLP run in parallel"):
            model.run(IDS, **given)
    edits = None, Zero("0:after_attention")
    assert_same_bits(*(model.run(IDS, ["0:after_mlp"], experiment=e)["0:after_mlp"] for e in edits))


@pytest.mark.parametrize(
    ("site", "stream"), [("attention_input", "before_layer"), ("mlp_input", "mid_layer")]
)
def test_a_branch_without_a_norm_still_has_an_input_of_its_own(tiny_file, site, stream):
    model, shift = ember.load(tiny_file("olmo3")), np.full(42, 0.5, np.float32)
    run = model.run(IDS, model.sites, experiment=Add(f"1:{site}", shift))
    assert_same_bits(run[f"1:{site}"], run[f"1:{stream}"] + shift)
    assert_same_bits(run["1:mid_layer"], run["1:before_layer"] + run["1:after_attention"])
    assert_same_bits(run["1:after_layer"], run["1:mid_layer"] + run["1:after_mlp"])


@pytest.mark.parametrize("name", ["olmo3", "gptneox", "mistral3"])
def test_one_head_of_a_piece_is_that_head_of_the_whole(tiny_file, name):
    model, sites, at = ember.load(tiny_file(name)), ["1:before_layer", "1:query"], range(len(IDS))
    x, queries = model.run(IDS, sites).captures.values()
    one, seed = model.piece(*sites, head=1), np.zeros_like(queries)
    assert_same_bits(one(x, at), queries[:, 1])
    seed[:, 1] = queries[:, 0]
    expected = model.piece(*sites).gradient(x, at, seed)
    np.testing.assert_array_equal(one.gradient(x, at, seed[:, 1]), expected)


@pytest.fixture(scope="module")
def short(tiny_file):
    return ember.load(tiny_file("phi3_long"))


@pytest.fixture(scope="module")
def long(tiny_file):
    return ember.load(tiny_file("phi3_long"), long_rope=True)


def test_the_short_factors_serve_only_the_original_context(short, long, tiny_file):
    assert (short.info.context_length, long.info.context_length) == (32, 700)
    with pytest.raises(ember.EmberError, match=r"context of 32.*long_rope"):
        short.run(IDS[:33])
    # Unlike transformers', a value does not depend on how many tokens follow it.
    assert_same_bits(long.run(IDS[:9]).logits[0], long.run(IDS, logits="all").logits[8])
    with pytest.raises(ember.EmberError, match="needs LongRoPE"):
        ember.load(tiny_file(), long_rope=True)


def test_long_rope_is_recorded_and_replayed(short, long, cli, tmp_path):
    flags = "--long-rope", "-p", "the rain", "-n", 2, "--write-run-manifest", "run.json"
    assert cli(*flags, prefix=("-m", long.path))[0] == 0
    assert json.loads((path := tmp_path / "run.json").read_text())["runtime"]["long_rope"]
    assert replay(path).causes == []
    assert any("runtime.long_rope" in cause for cause in replay(path, short).causes)
    assert "long_rope" not in short.describe()["runtime"]
    assert_same_bits(pickle.loads(pickle.dumps(long)).run(IDS).logits, long.run(IDS).logits)


def test_what_one_set_of_factors_stored_is_refused_by_the_other(short, long, tmp_path):
    for saver, loader in ((short, long), (long, short)):
        context = saver.context()
        context.decode(IDS[:5])
        context.save(tmp_path / "cache")
        with pytest.raises(ember.EmberError, match="saved with long_rope"):
            loader.context().load(tmp_path / "cache")
    job = [IDS[:5]], [Zero("0:heads")], logit_difference(3, 4)
    sweep(short, *job, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(ember.EmberError, match="checkpoint"):
        sweep(long, *job, checkpoint=tmp_path / "checkpoint")

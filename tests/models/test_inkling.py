"""Inkling-2-Mini's loop, files and sites. test_against_transformers.py checks its numbers."""

import numpy as np
import pytest
import tiny
from helpers import LEVELS, assert_same_bits, load_at, rewrite

import ember
from ember import research
from ember.experiments import Patch, Zero

# Longer than the window and the table of distances. Layers 2, 6 and 10 each begin a pass.
IDS = tiny.IDS[:22]


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("inkling"))


@pytest.mark.parametrize("level", LEVELS)
def test_decode_has_the_bits_of_prefill(model, level):
    context = load_at(level, model.path, threads=2).context()
    pieces = IDS[:1], IDS[1:2], IDS[2:19], IDS[19:20], IDS[20:]
    steps = [context.decode(piece, logits="all") for piece in pieces]
    assert_same_bits(np.concatenate(steps), model.run(IDS, logits="all").logits)


def test_each_pass_starts_from_the_streams_before_the_loop(model):
    starts = ["2:before_layer", "6:before_layer", "10:before_layer"]
    run = model.run(IDS, ["1:after_layer", *starts], experiment=Zero("1:after_layer", streams=0))
    for site in starts:
        assert_same_bits(run[site], run["1:after_layer"])
    later = model.run(IDS, starts, experiment=Zero(starts[0]))
    assert_same_bits(later[starts[1]], model.run(IDS, "1:after_layer")["1:after_layer"])


def test_a_pass_hears_only_the_streams_that_the_last_one_made(model):
    plain = model.run(IDS).logits
    assert_same_bits(model.run(IDS, experiment=Zero("5:after_layer", streams=[0, 1])).logits, plain)
    assert (model.run(IDS, experiment=Zero("5:after_layer", streams=2)).logits != plain).all()


@pytest.mark.parametrize(("over", "stage"), [("mlp", "after_mlp"), ("values", "value")])
def test_a_sweep_that_resumes_in_the_loop_has_the_values_of_whole_runs(model, over, stage):
    clean, corrupt, metric = IDS[:6], [*IDS[:2], *IDS[8:12]], research.logit_difference(3, 7)
    layers = [1, 3, 7]
    swept = research.patch_sweep(model, clean, corrupt, over, metric=metric, layers=layers)
    donor = model.run(clean, f"*:{stage}")
    for layer, found in zip(layers, swept.values[0], strict=True):
        where = {"heads": [0]} if over == "values" else {"positions": [2]}
        edit = Patch(f"{layer}:{stage}", donor, **where)
        assert found[0 if over == "values" else 2] == metric(model, corrupt, edit)


def test_a_piece_of_one_head_has_that_heads_gain(model):
    run = model.run(IDS, ["7:query_input", "7:query"])
    piece = model.piece("7:query_input", "7:query", head=2)
    assert_same_bits(piece(run["7:query_input"], range(len(IDS))), run["7:query"][:, 2])


def test_the_passes_share_their_matrices(model):
    """Or a device, and `packed`, would hold a copy for each."""
    first, *others = (
        op for op in model._plan.ops if op.name == "attn_q" and op.layer in (2, 6, 10)
    )
    assert [op.weight is first.weight for op in others] == [True, True]


def test_a_file_may_ask_for_one_pass_and_have_a_head_count_for_each_layer(model, tmp_path):
    keys = {"inkling2_loop.loop.count": 1, "inkling2_loop.attention.head_count": [4] * 7}
    once = ember.load(rewrite(model.path, tmp_path / "m.gguf", keys))
    assert (model.info.n_layers, once.info.n_layers) == (15, 7)
    assert_same_bits(*(each.run(IDS, "5:after_layer")["5:after_layer"] for each in (once, model)))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("loop.start", 1, "not multiples of 2"),
        ("loop.end", 8, "must be from 3 to 7"),
        ("loop.count", 300, "limit is 1024 layers"),
        ("attention.head_count", [4, 2, 4, 4, 4, 4, 4], "differs between layers"),
        ("vocab_size_unpadded", 321, "has 320 rows"),
        ("rope.dimension_count", 8, "has no RoPE"),
    ],
)
def test_keys_that_do_not_fit_are_refused(model, tmp_path, key, value, message):
    with pytest.raises(ember.EmberError, match=f"{key} .*{message}"):
        ember.load(rewrite(model.path, tmp_path / "m.gguf", {f"inkling2_loop.{key}": value}))


def test_what_the_model_lacks_is_refused_with_the_reason(model):
    with pytest.raises(ember.EmberError, match="use query_input, key_input, value_input"):
        model.run(IDS, "3:attention_input")
    with pytest.raises(ember.EmberError, match="more than a matrix and norms"):
        model.head(0, 0, fold_norms=False)
    with pytest.raises(ember.EmberError, match="307"):
        model.run([tiny.VOCAB_SIZE])  # Its row of the embedding is padding.

"""Qwen4's files, indexer and n-gram table. test_against_transformers.py checks its numbers."""

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert
from ember.experiments import Knockout, Patch, Scale
from ember.research import logit_difference, sweep

IDS = tiny.IDS[:24]
CONFIG = tiny.VARIANTS["qwen4_exp"]
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("qwen4_exp"))


def assert_same_model(path, model):
    assert_same_bits(*(x.run(IDS, logits="all").logits for x in (ember.load(path), model)))


def changed(model, folder, keys=(), tensors=()):
    keys = {f"qwen4exp.{key}": value for key, value in dict(keys).items()}
    return rewrite(model.path, folder / "m.gguf", keys, tensors)


def test_down_and_inject_may_be_one_matrix(model, tmp_path):
    stored, tensors = {each.name: each for each in gguf.GGUFReader(model.path).tensors}, {}
    for name in ("blk.0.hc_attn", "blk.2.hc_ffn"):
        apart = [stored[f"{name}_{part}.weight"] for part in ("down", "inject")]
        tensors |= dict.fromkeys(each.name for each in apart)
        rows = np.concatenate([each.data for each in apart])
        tensors[f"{name}_down_inject.weight"] = rows, apart[0].tensor_type
    assert_same_model(changed(model, tmp_path, tensors=tensors), model)


def test_a_file_that_lost_its_block_sizes_ends_before_a_key_could_be_dropped(model, tmp_path):
    assert model.info.context_length == 700
    lost = ember.load(changed(model, tmp_path, {"attention.compress_ratios": [0, 0, 0]}))
    assert_same_bits(*(x.run(IDS[:16], logits="all").logits for x in (lost, model)))
    with pytest.raises(ember.EmberError, match=r"17 tokens do not fit .*compress_ratios are all 0"):
        lost.run(IDS[:17])


def test_a_dropped_key_has_no_score_and_no_weight(model):
    run = model.run(tiny.IDS, ["2:scores", "2:pattern"])
    kept, n_keys = run["2:scores"] > -np.inf, np.arange(1, 71)[:, None]
    assert (kept.sum(axis=2) == np.minimum(n_keys, 16 + n_keys % 4)).all()
    assert ((run["2:pattern"] > 0) == kept).all()

    own, dropped = (np.flatnonzero(kept[-1, 0] == x).tolist() for x in (True, False))
    assert_same_bits(model.run(tiny.IDS, experiment=Knockout(2, -1, dropped)).logits, run.logits)
    for edit, left in ((Knockout(2, -1, own[1:]), own[:1]), (Scale("2:scores", 0), own)):
        pattern = model.run(tiny.IDS, ["2:pattern"], experiment=edit)["2:pattern"]
        np.testing.assert_allclose(pattern[-1, :, left], 1 / len(left), rtol=1e-6)
    with pytest.raises(ember.EmberError, match="bans every key"):
        model.run(tiny.IDS, experiment=Knockout(2, -1, own))


def test_patched_scores_bring_their_choice_of_blocks(model):
    other = model.run(tiny.IDS[::-1], ["2:scores", "2:pattern"])
    patched = model.run(tiny.IDS, ["2:pattern"], experiment=Patch("2:scores", other))
    assert_same_bits(patched["2:pattern"], other["2:pattern"])


def test_a_sweep_may_resume_within_a_block(model):
    sites = ["1:after_layer", "2:attention_input", "2:key", "2:scores"]
    other, metric = model.run(tiny.IDS[::-1], sites), logit_difference(5, 6)
    edits = [Patch(site, other, positions=slice(at, None)) for site in sites for at in (62, 67)]
    expected = [metric(model, tiny.IDS, edit) for edit in edits]
    assert sweep(model, tiny.IDS, edits, metric).values.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hyper_connection.count", 1, "from 2"),
        ("ssm.output_gate", "tanh", "sigmoid or silu"),
        ("ple.layers", [0, 1], "one of 3 layers"),
        ("ple.conv_kernel", 7, "spans 19 positions"),
        ("ple.eos_token_id", 307, "vocabulary of 307"),
        ("ple.layer_multipliers", [3, 2**62, 5], r"below 2\^63"),
        ("ple.head_offsets", [0, 41, 84, 250], "table's 256 rows"),
        ("attention.compress_ratios", [0, 0, 1], "2 to 16 keys"),
        ("attention.indexer.top_k", 18, "no multiple"),
        ("attention.indexer.head_count", 25, "limit is 24"),
        ("attention.indexer.key_length", 6, "RoPE turns 8"),
        ("attention.indexer.kpool", 2, "does not implement"),
    ],
)
def test_keys_that_do_not_fit_are_refused(model, tmp_path, key, value, message):
    with pytest.raises(ember.EmberError, match=f"{key} .*{message}"):
        ember.load(changed(model, tmp_path, {key: value}))


def test_a_token_is_its_embedding_and_its_ngrams(model):
    other = model.run([*IDS[:5], 7, *IDS[6:]], ["0:before_layer", "1:ngrams"])
    edits = [Patch("0:before_layer", other, positions=5)]
    alone = Patch("0:before_layer", other, positions=5, streams="all")
    assert (model.run(IDS, experiment=alone).logits != other.logits).any()
    edits.append(Patch("1:ngrams", other, positions=[5, 6, 7]))
    assert_same_bits(model.run(IDS, experiment=edits).logits, other.logits)
    with pytest.raises(ember.EmberError, match="n-gram table reads token ids"):
        model.run([IDS, np.zeros((1, 32), np.float32)])


def test_the_last_ids_and_keys_go_with_forks_truncation_and_saved_caches(model, tmp_path):
    expected, context = model.run(IDS, logits="all").logits, model.context()
    context.decode([*IDS[:20], 3, 4])
    context.truncate(20)
    context.decode(IDS[20:21])  # The EOS.
    context.save(tmp_path / "cache")
    context.load(tmp_path / "cache", 1)
    for position in (21, 22, 23):
        sequences = [0, 1, context.fork(0, position)]
        found = context.decode(ember.Batch([IDS[position]] * 3, None, sequences))
        assert_same_bits(found, expected[[position] * 3])


def published(folder, change=dict):
    """With an outer config, a vision tower, and the table in shards."""
    text = CONFIG | {"model_type": "qwen4_moe_text"}
    config = {"model_type": "qwen4_moe", "text_config": text, "eos_token_id": 1}
    path = tiny.write_checkpoint("qwen4_exp", folder, config) / "model.safetensors"
    weights = safetensors.numpy.load_file(path)
    for number, shard in enumerate(np.split(weights.pop(f"{TABLE}.weight"), [3, 100, 101])):
        weights[f"{TABLE}.shard_{number}.weight"] = shard
    weights = {x.replace("model.", "model.language_model."): w for x, w in change(weights).items()}
    weights["model.visual.patch_embed.proj.weight"] = np.ones(32, np.float32)
    safetensors.numpy.save_file(weights, path)
    convert(find_checkpoint(str(folder)), folder / "m.gguf", "q8_0")
    return folder / "m.gguf"


def test_a_published_checkpoint_has_its_shards_joined(model, tmp_path):
    assert_same_model(published(tmp_path), model)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("shard_1", "no tensor .*shard_1"), ("shard_3", "3 of .* 4 shards"), ("multi", "multipliers")],
)
def test_a_checkpoint_without_a_part_of_the_table_is_refused(tmp_path, lost, message):
    with pytest.raises(ember.EmberError, match=message):
        published(tmp_path, lambda weights: {x: w for x, w in weights.items() if lost not in x})

"""Qwen4's files and its n-gram table. test_against_transformers.py checks its numbers."""

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember import research
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert
from ember.experiments import Noise, Patch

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


def test_the_context_ends_where_the_indexer_would_drop_a_key(tiny_file, tmp_path):
    model = ember.load(tiny_file("qwen4"))
    assert model.info.context_length == 68 + 3
    with pytest.raises(ember.EmberError, match=r"72 tokens do not fit .* indexer"):
        model.run([5] * 72)
    lost = changed(model, tmp_path, {"attention.compress_ratios": [0, 0]})
    assert ember.load(lost).info.context_length == 68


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
        ("attention.indexer.kpool", 2, "does not implement"),
    ],
)
def test_keys_that_do_not_fit_are_refused(model, tmp_path, key, value, message):
    with pytest.raises(ember.EmberError, match=f"{key} .*{message}"):
        ember.load(changed(model, tmp_path, {key: value}))


def test_a_token_is_its_embedding_and_its_ngrams(model):
    other = model.run([*IDS[:5], 7, *IDS[6:]], ["0:before_layer", "1:ngrams"])
    edits = [Patch("0:before_layer", other, positions=5)]
    for edit in (*edits, Noise("*:before_layer", 1)):
        with pytest.raises(ember.EmberError, match="Edit 1:ngrams too"):
            model.run(IDS, experiment=edit)
    alone = Patch("0:before_layer", other, positions=5, streams="all")
    assert (model.run(IDS, experiment=alone).logits != other.logits).any()
    edits.append(Patch("1:ngrams", other, positions=[5, 6, 7]))
    assert_same_bits(model.run(IDS, experiment=edits).logits, other.logits)
    with pytest.raises(ember.EmberError, match="n-gram table reads token ids"):
        model.run([IDS, np.zeros((1, 32), np.float32)])


def test_saliency_gives_each_token_its_share_of_the_ngrams(model):
    """IDS[20] is the EOS. The heads of bigrams come first, and then those of trigrams."""
    ids, sites, metric = IDS[18:23], ["0:before_layer", "1:ngrams"], research.logit_difference(3, 7)
    found = model.gradients(ids, metric, at=sites, capture=sites)
    own, grams = (found[at] * found.activations[at] for at in sites)
    expected, grams = own.sum(axis=(1, 2)), grams.reshape(5, 2, -1).sum(axis=2)
    for order, firsts in enumerate([(0, 0, 1, 2, 3), (0, 0, 0, 2, 2)]):
        for at, first in enumerate(firsts):
            expected[first : at + 1] += grams[at, order] / (at + 1 - first)
    np.testing.assert_allclose(research.saliency(model, ids, metric).scores, expected, atol=1e-4)


def test_integrated_gradients_reach_the_baseline_even_in_an_answers_ngrams(model, tmp_path):
    model = ember.load(changed(model, tmp_path, {"expert_used_count": 5}))  # So that none swaps.
    ids, base, metric = [3, 4, 5, 6], [3, 9, 5, 8], research.log_probability([[4, 5, 6]])
    found = research.integrated_gradients(model, ids, metric, base)
    assert found.baseline_value == metric(model, base)
    assert (found.scores == 0).tolist() == [True, False, True, False]


def test_a_sweep_of_the_embeddings_changes_a_positions_ngrams_too(model):
    clean, corrupt, metric = [3, 4, 5, 6], [3, 4, 5, 8], research.logit_difference(3, 7)
    where = {"over": "residual", "metric": metric, "layers": [0, 1], "positions": [-1]}
    swept = research.patch_sweep(model, clean, corrupt, **where)
    assert swept.values[0, 0] == metric(model, clean) != swept.values[0, 1]
    means = research.ablation_sweep(model, [clean, corrupt], ablation="position_mean", **where)
    assert means.values[0, 0] == means.values[1, 0]
    edits = research.mean_ablation(model, [clean, corrupt], "0:before_layer", positions=-1)
    assert metric(model, clean, edits) == metric(model, corrupt, edits)
    sites = ["0:before_layer", "1:ngrams"]
    found, donor = model.gradients(corrupt, metric, sites, capture=sites), model.run(clean, sites)
    change = sum(((donor[at] - found.activations[at]) * found[at]).sum() for at in sites)
    estimate = research.attribution_patching(model, clean, corrupt, rule="exact", verify=0, **where)
    assert estimate.values[0, 0, 0] == pytest.approx(found.value + change, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "blamed"),
    [
        ("per_layer_token_embd", ["n-gram table"]),
        (
            "blk.1.ple_value",
            [f"layer 1 {x}attention, or n-gram branch" for x in ("", "gates after ")],
        ),
        ("blk.0.hc_attn_inject", ["layer 0 gates after attention"]),
    ],
)
def test_a_comparison_blames_the_part_that_differs(model, tmp_path, name, blamed):
    [tensor] = (x for x in gguf.GGUFReader(model.path).tensors if x.name == f"{name}.weight")
    turned = {tensor.name: (tensor.data[::-1].copy(), tensor.tensor_type)}
    other = ember.load(changed(model, tmp_path, tensors=turned))
    parts = research.compare(model, other, IDS[:4], [], attribute=True).parts
    assert sorted(each.part for each in parts if each.own_error) == blamed


def test_the_last_ids_go_with_forks_truncation_and_saved_caches(model, tmp_path):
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

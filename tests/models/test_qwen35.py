"""Qwen3.5's files and sites. test_against_transformers.py checks its numbers."""

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember import research
from ember.cli.main import main
from ember.experiments import Replace, Zero

IDS = tiny.IDS[:20]


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("qwen35"))


def assert_same_model(path, model):
    other = ember.load(path)
    assert other.sites == model.sites
    assert_same_bits(other.run(IDS, logits="all").logits, model.run(IDS, logits="all").logits)


def test_merged_matrices_give_the_same_bits(model, tmp_path):
    stored, tensors = {each.name: each for each in gguf.GGUFReader(model.path).tensors}, {}
    for merged, parts in {
        "0.attn_qkv_gate": ("0.attn_qkv", "0.attn_gate"),
        "0.ssm_beta_alpha": ("0.ssm_beta", "0.ssm_alpha"),
        "1.attn_qkv": ("1.attn_q", "1.attn_k", "1.attn_v"),
    }.items():
        apart = [stored[f"blk.{part}.weight"] for part in parts]
        tensors |= dict.fromkeys(each.name for each in apart)
        rows = np.concatenate([each.data for each in apart])
        tensors[f"blk.{merged}.weight"] = rows, apart[0].tensor_type
    assert_same_model(rewrite(model.path, tmp_path / "m.gguf", tensors=tensors), model)


def test_the_shared_experts_gate_may_be_a_vector(tiny_file, tmp_path):
    model, name = ember.load(tiny_file("qwen35moe")), "blk.0.ffn_gate_inp_shexp.weight"
    [vector] = model.weights[name]
    assert_same_model(rewrite(model.path, tmp_path / "m.gguf", tensors={name: vector}), model)


@pytest.mark.parametrize(
    "kinds",
    [
        {"qwen35.attention.recurrent_layers": None},
        {
            "qwen35.attention.recurrent_layers": [True, False, True, False],
            "qwen35.full_attention_interval": 4,
        },
    ],
    ids=["interval", "list"],
)
def test_a_draft_layer_is_skipped(model, tmp_path, kinds):
    keys = kinds | {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    names = "blk.3.attn_norm.weight", "blk.3.nextn.enorm.weight"
    tensors = dict.fromkeys(names, np.ones(96, np.float32))
    assert_same_model(rewrite(model.path, tmp_path / "m.gguf", keys, tensors), model)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ssm.conv_kernel", 17, "must be from 2 to 16"),
        ("ssm.group_count", 4, "6 heads cannot share"),
        ("ssm.inner_size", 192, "keys and values of different sizes"),
        ("attention.recurrent_layers", [True, False], "should have 3"),
        ("nextn_predict_layers", 3, "leaves no layer"),
    ],
)
def test_keys_that_do_not_fit_are_refused(model, tmp_path, key, value, message):
    with pytest.raises(ember.EmberError, match=f"{key} .*{message}"):
        ember.load(rewrite(model.path, tmp_path / "m.gguf", {f"qwen35.{key}": value}))


def test_a_published_checkpoint_loses_its_vision_tower_and_draft_layer(model, tmp_path):
    config = {"model_type": "qwen3_5", "text_config": tiny.CONFIGS["qwen35"], "vision_config": {}}
    path = tiny.write_checkpoint("qwen35", tmp_path, config) / "model.safetensors"
    weights = safetensors.numpy.load_file(path).items()
    weights = {name.replace("model.", "model.language_model."): each for name, each in weights}
    for name in ("model.visual.patch_embed.proj.weight", "mtp.layers.0.input_layernorm.weight"):
        weights[name] = np.ones(96, np.float32)
    safetensors.numpy.save_file(weights, path)
    assert (
        main(["convert", str(tmp_path), "--type", "q8_0", "--output", str(tmp_path / "m.gguf")])
        == 0
    )
    assert_same_model(tmp_path / "m.gguf", model)


def test_a_site_that_a_layer_lacks_is_an_error_that_says_why(model):
    assert model.expand_sites(["*:pattern", "*:decay"]) == ["0:decay", "1:pattern", "2:decay"]
    with pytest.raises(ember.EmberError, match=r"only layers 1 have .* a recurrent layer reads a"):
        research.attention_patterns(model, IDS, [0])
    with pytest.raises(ember.EmberError, match=r"only layers 0, 2 have .* no recurrent state"):
        model.run(IDS, experiment=Zero("1:beta"))
    with pytest.raises(ember.EmberError, match="also reads other positions"):
        model.piece("0:attention_input", "0:query")
    with pytest.raises(ember.EmberError, match="through its gates"):
        research.find_circuit(model, IDS, IDS[::-1], metric=research.logit_difference(3, 7))
    scores = research.head_scores(model, 5, samples=1).induction
    assert np.isnan(scores).all(axis=1).tolist() == [True, False, True]


def test_a_head_with_a_decay_of_zero_forgets(model):
    """Past the convolution's four taps, only the state knows of the first tokens."""
    forget = Replace("0:decay", 0.0, heads=[4], positions=[10])
    first, second = (
        model.run([token, *IDS[1:]], ["0:heads"], experiment=forget)["0:heads"] for token in (1, 2)
    )
    assert_same_bits(first[10:, 4], second[10:, 4])
    assert (first[9, 4] != second[9, 4]).any()
    assert (first[10:] != second[10:]).any(axis=(0, 2)).tolist() == [h != 4 for h in range(6)]


@pytest.mark.parametrize("site", ["1:query", "0:decay", "0:beta"])
def test_a_piece_of_one_head(model, site):
    start = f"{site[0]}:attention_input"
    run = model.run(IDS, [start, site])
    assert_same_bits(model.piece(start, site, head=3)(run[start], range(20)), run[site][:, 3])

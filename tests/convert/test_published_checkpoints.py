"""A converted checkpoint computes what transformers does, or is refused by name."""

import json
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import published
import pytest
import tiny
from helpers import PYTHIA, assert_same_bits, rewrite
from published import edit_json
from safetensors.numpy import load_file, save_file

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.projector import convert_projector
from ember.convert.writer import convert
from ember.research import logit_difference


def converted(folder):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", "f32")
    return ember.load(folder / "out.gguf")


@pytest.mark.parametrize("case", published.CHECKPOINTS)
def test_logits_are_those_of_transformers(tmp_path, case):
    folder, has_extras = published.write_checkpoint(case, tmp_path), case.startswith("unused")
    if has_extras:
        with pytest.raises(ember.EmberError, match=r"no place for the stored.*--ignore-extras"):
            ember.load(folder)
    model = converted(folder) if has_extras else ember.load(folder)
    logits = published.some_logits(model.run(published.IDS).logits)
    np.testing.assert_allclose(logits, published.expected(case), atol=2e-4)  # Both are float32.


def test_the_text_model_of_gemma4_unified(tmp_path):
    text = json.loads(
        (published.write_checkpoint("gemma4_unified", tmp_path) / "config.json").read_text()
    )
    outer = {"model_type": "gemma4_unified", "text_config": text, "head_dim": 4}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    path = tmp_path / "model.safetensors"
    weights = {k.replace("model.", "model.language_model."): v for k, v in load_file(path).items()}
    save_file(weights | {"model.vision_embedder.pos_embedding": np.ones((2, 2, 2), "f4")}, path)
    logits = published.some_logits(converted(tmp_path).run(published.IDS).logits)
    np.testing.assert_allclose(logits, published.expected("gemma4_unified"), atol=2e-4)


def test_mistrals_default_window_is_the_context_limit(tmp_path):
    model = converted(published.write_checkpoint("mistral_defaults", tmp_path))
    assert model.info.context_length == 4096


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "kinds of layer"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 6}, "chunked_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types has 1"),
        ("gemma3", {"rope_parameters": {"rope_theta": 9}}, "by kind of layer"),
        ("gemma4_k_is_v", {"attention_k_eq_v": False}, "no tensor for blk.2.attn_v"),
    ],
)
def test_settings_that_change_the_model_are_never_dropped(tmp_path, name, change, cause):
    with pytest.raises(ember.EmberError, match=cause):
        converted(tiny.write_checkpoint(name, tmp_path, tiny.CONFIGS[name] | change))


def test_weights_that_are_not_one_model_are_refused(tiny_file, tmp_path):
    path = published.write_checkpoint("ema", tmp_path) / "model.safetensors"
    path = path.rename(tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(ember.EmberError, match="not one model's parts"):
        converted(tmp_path)
    other = (tmp_path / "model_ema.safetensors").rename(
        tmp_path / "model-00002-of-00002.safetensors"
    )
    with pytest.raises(ember.EmberError, match="two tensors for"):
        converted(tmp_path)
    other.unlink()
    original = ember.load(tiny_file("llama", "f32"))
    assert_same_bits(converted(tmp_path).run([5]).logits, original.run([5]).logits)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("adapter_config.json", {}, "adapter"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
    ],
)
def test_a_folder_that_holds_a_second_model(tiny_file, cli, tmp_path, file, change, cause):
    edit_json(tiny.write_checkpoint("llama", tmp_path / "llama") / file, change)
    with pytest.raises(ember.EmberError, match=f"{cause}.*--ignore-extras"):
        ember.load("llama")
    assert cli("convert", "llama", "-o", "base.gguf", prefix=())[0] == 1
    assert cli("convert", "llama", "-o", "base.gguf", "--ignore-extras", prefix=())[0] == 0
    assert (tmp_path / "base.gguf").read_bytes() == tiny_file("llama", "f32").read_bytes()


def test_extras_that_change_nothing_are_no_second_model(tiny_file, tmp_path):
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    edit_json(tiny.write_checkpoint("phi3", tmp_path) / "config.json", code)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(weights | {"model.layers.0.self_attn.o_proj.bias": np.zeros(96, "f")}, path)
    original = ember.load(tiny_file("phi3", "f32"))
    assert_same_bits(ember.load(tmp_path).run([5]).logits, original.run([5]).logits)


@pytest.mark.parametrize(
    ("change", "expected"),
    [  # The tokens are those of transformers 5.
        ({"legacy": False}, "<s> \u2581 he </s> he"),
        ({"add_prefix_space": False}, "<s> he </s> he"),
        ({"legacy": True}, "<s> \u2581 he </s> \u2581 he"),
    ],
)
def test_a_llama_tokenizers_settings_overrule_tokenizer_json(tmp_path, change, expected):
    path = tiny.write_checkpoint("llama2_linear", tmp_path) / "tokenizer_config.json"
    edit_json(path, change | {"tokenizer_class": "LlamaTokenizer"})
    ids = map(tiny.make_tokenizer("llama2_linear")[0].token_to_id, expected.split())
    assert converted(tmp_path).tokenize("he</s>he") == list(ids)


def test_a_byte_level_tokenizers_settings_are_applied_or_refused(tmp_path):
    path = tiny.write_checkpoint("gpt2", tmp_path) / "tokenizer_config.json"
    edit_json(path, {"add_bos_token": True})
    model, own = converted(tmp_path), tiny.make_tokenizer("gpt2")[0].encode("the").ids
    assert model.tokenize("the") == [model.tokenizer.bos_id, *own]
    edit_json(path, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    with pytest.raises(ember.EmberError, match="add_prefix_space"):
        converted(tmp_path)


def test_a_processor_without_tiles_shows_the_model_each_picture_whole(seeing_files, tmp_path):
    vision = {"image_size": 24, "patch_size": 4, "hidden_size": 18, "intermediate_size": 40}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 3}
    config = {"vision_config": vision, "text_config": tiny.CONFIGS["llama"]}
    edit_json(tmp_path / "config.json", config | {"model_type": "idefics3"})
    edit_json(tmp_path / "preprocessor_config.json", {"do_image_splitting": False})
    save_file({"unrelated": np.zeros(1, "f")}, tmp_path / "model.safetensors")
    convert_projector(find_checkpoint(str(tmp_path)), tmp_path / "keys.gguf", "f32")
    key = "clip.vision.image_splitting"
    keys = {key: gguf.GGUFReader(tmp_path / "keys.gguf").fields[key].contents()}
    whole = ember.load(seeing_files[0], mmproj=rewrite(seeing_files[1], tmp_path / "p.gguf", keys))
    tiled = ember.load(seeing_files[0], mmproj=seeing_files[1])
    picture = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    expected = tiled.run([ember.Image(picture, tiles=False)]).logits
    assert_same_bits(whole.run([ember.Image(picture)]).logits, expected)


@pytest.mark.parametrize("change", [{"do_normalize": False}, {"resample": 3}])
@pytest.mark.parametrize("nested", [False, True])
def test_images_that_are_prepared_otherwise_are_refused(tmp_path, change, nested):
    edit_json(tmp_path / "config.json", {"model_type": "idefics3", "text_config": {}})
    edit_json(tmp_path / "preprocessor_config.json", {} if nested else change)
    edit_json(tmp_path / "processor_config.json", {"image_processor": change if nested else None})
    with pytest.raises(ember.EmberError, match=next(iter(change))):
        convert_projector(find_checkpoint(str(tmp_path)), tmp_path / "out.gguf", "f32")


_TERMINATED_MIDWAY = """
import os, signal, sys
import gguf
from ember.cli.main import main
gguf.quants.quantize = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main(["convert", sys.argv[1], "-o", sys.argv[2]])
"""


def test_sigterm_leaves_no_part_file(tmp_path):
    source = tiny.write_checkpoint("llama", tmp_path / "source")
    command = [sys.executable, "-c", _TERMINATED_MIDWAY, source, tmp_path / "out.gguf"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_output_never_replaces_a_file_of_the_checkpoint(cli, tmp_path, file, link):
    path = output = tiny.write_checkpoint("llama", tmp_path / "source") / file
    if link:
        link(path, output := tmp_path / "out.gguf")
    before = path.read_bytes()
    assert cli("convert", "source", "-o", output, prefix=())[0] != 0
    assert path.read_bytes() == output.read_bytes() == before


def test_signals_are_left_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    converted(tiny.write_checkpoint("llama", tmp_path))
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.real
def test_pythia_as_published_has_the_logit_difference_of_transformers(real_file):
    """At Q8_0 it is -0.02."""
    model = ember.load(real_file(PYTHIA, "auto"))
    prompt = "When John and Mary went to the shops, John gave the bag to"
    difference = logit_difference(" Mary", " John")(model, prompt)
    assert difference == pytest.approx(-0.269, abs=0.01)  # Its logits are near 1,000.

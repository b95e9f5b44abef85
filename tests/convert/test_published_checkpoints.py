"""A converted checkpoint computes what transformers does, or is refused by name."""

import json
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import published
import pytest
import tiny
from helpers import assert_same_bits
from published import edit_json
from safetensors.numpy import load_file, save_file

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.projector import convert_projector
from ember.convert.writer import convert


def converted(folder):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", "f32")
    return ember.load(folder / "out.gguf")


@pytest.mark.parametrize("case", published.CHECKPOINTS)
def test_logits_are_those_of_transformers(tmp_path, case):
    drops_tensors = case.startswith("unused")
    with pytest.warns(UserWarning, match="left out") if drops_tensors else nullcontext():
        model = converted(published.write_checkpoint(case, tmp_path))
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
def test_a_folder_that_holds_a_second_model(tmp_path, file, change, cause):
    edit_json(tiny.write_checkpoint("llama", tmp_path) / file, change)
    with pytest.warns(UserWarning, match=cause):
        converted(tmp_path)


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


def test_signals_are_left_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    converted(tiny.write_checkpoint("llama", tmp_path))
    assert signal.getsignal(signal.SIGTERM) == before

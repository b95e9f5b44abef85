"""GGUF files from other converters: they give their publisher's model, or say that they may not."""

import gguf
import numpy as np
import pytest
import tiny
from helpers import rewrite

import ember
from ember.formats.control_vectors import read_control_vector

ONES = np.ones(96, np.float32)
OLLAMAS_GEMMA3 = {
    "gemma3.rope.freq_base": None,
    "gemma3.rope.freq_base_swa": None,
    "gemma3.rope.global.freq_base": 1e6,
    "gemma3.rope.local.freq_base": 300.0,
    "gemma3.attention.sliding_window_pattern": None,
    "tokenizer.ggml.add_space_prefix": None,
}
UNSCALED = {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}


def assert_as_in_transformers(path, name):
    model = ember.load(path)
    expected = tiny.frozen(name)["last_logits"]
    np.testing.assert_allclose(model.run(tiny.IDS).logits[0], expected, atol=2e-4)  # Both float32.
    assert model.tokenize("the rain") == tiny.make_tokenizer(name)[0].encode("the rain").ids


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({}, {}),
        ({"gemma3.final_logit_softcapping": 30.0}, {}),
        (
            UNSCALED | {"gemma3.context_length": 131_072, "gemma3.rope.global.freq_base": None},
            {"v.post_layernorm.weight": ONES, "mm.mm_soft_emb_norm.weight": ONES},
        ),
    ],
)
def test_ollamas_gemma3(tiny_file, tmp_path, keys, tensors):
    path = rewrite(tiny_file("gemma3", "f32"), tmp_path / "m.gguf", OLLAMAS_GEMMA3 | keys, tensors)
    assert_as_in_transformers(path, "gemma3")


def test_ollamas_gemma4(tiny_file, tmp_path):
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.scores": [float(i) for i in range(tiny.VOCAB_SIZE)],
        "tokenizer.ggml.add_space_prefix": None,
        "tokenizer.ggml.add_bos_token": False,
        "gemma4.vision.block_count": 16,
    }
    path = rewrite(tiny_file("gemma4", "f32"), tmp_path / "m.gguf", keys, {"a.conv.weight": ONES})
    assert_as_in_transformers(path, "gemma4")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "llama.attention.scale", 0.5),
        ("llama", "llama.final_logit_softcapping", 30.0),
        ("llama", "llama.attention.sliding_window", 16),
        ("gpt2", "gpt2.rope.freq_base", 1e4),
        ("gemma3", "gemma3.something.new", [1, 2]),
    ],
)
def test_a_key_that_the_family_does_not_read(tiny_file, tmp_path, name, key, value):
    with pytest.warns(UserWarning, match=f"{key} is .* as if it were absent"):
        ember.load(rewrite(tiny_file(name), tmp_path / "m.gguf", {key: value}))


def test_keys_that_change_nothing_give_no_warning(tiny_file, tmp_path):
    keys = {
        "llama.attention.sliding_window": 700,
        "llama.expert_used_count": 0,
        "llama.rope.scaling.original_context_length": 4096,
        "llama.tensor_data_layout": "Meta AI original pth",
        "general.something": 1,
    }
    ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", keys))


def test_a_key_that_a_projector_does_not_read(seeing_files, tmp_path):
    path = rewrite(seeing_files[1], tmp_path / "m.gguf", {"clip.vision.feature_layer": [1]})
    with pytest.warns(UserWarning, match="feature_layer"):
        ember.load(seeing_files[0], mmproj=path)


def test_a_control_vectors_directions_for_one_layer_are_added(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "controlvector")
    for name, value in (("3.0", 1), ("3.1", 2), ("30", 4)):
        writer.add_tensor(f"direction.{name}", value * ONES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    directions, _ = read_control_vector(tmp_path / "v.gguf")
    assert {layer: set(values) for layer, values in directions.items()} == {3: {3}, 30: {4}}

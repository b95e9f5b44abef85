"""GGUF files from other converters: they give their publisher's model, or are refused."""

import math

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember.formats.control_vectors import read_control_vector
from ember.formats.metadata import Metadata
from ember.models.corrections import corrected
from ember.readings import as_recorded

ONES = np.ones(96, np.float32)
WINDOW = "attention.sliding_window"


def assert_as_in_transformers(path, name):
    model = ember.load(path)
    expected = tiny.frozen(name)["last_logits"]
    np.testing.assert_allclose(model.run(tiny.IDS).logits[0], expected, atol=2e-4)  # Both float32.
    assert model.tokenize("the rain") == tiny.make_tokenizer(name)[0].encode("the rain").ids


def with_keys(source, tmp_path, keys):
    """`keys` are those under the family's name."""
    family = ember.load(source).info.architecture
    return rewrite(source, tmp_path / "m.gguf", {f"{family}.{key}": keys[key] for key in keys})


def test_a_llama_files_window(tiny_file, tmp_path):
    model = ember.load(with_keys(tiny_file("llama", "f32"), tmp_path, {WINDOW: 16}))
    # From transformers' MistralForCausalLM, on the same weights.
    expected = [-0.17948, 1.47099, 0.60621, -1.18940]
    np.testing.assert_allclose(model.run(tiny.IDS).logits[0, :4], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("keys", "n_seen"),
    [({WINDOW: None}, 2047), ({WINDOW: 0}, 2050), ({WINDOW: None, "context_length": 8192}, 2050)],
)
def test_phi_3s_4k_files_imply_their_window(tiny_file, tmp_path, keys, n_seen):
    keys = {"context_length": 4096, "rope.scaling.original_context_length": 8192} | keys
    model = ember.load(with_keys(tiny_file("phi3", "f32"), tmp_path, keys))
    [run] = model.run_batch([[5] * 2050], ["0:pattern"], "none", positions=[-1])
    assert np.count_nonzero(run["0:pattern"][0, 0]) == n_seen


@pytest.mark.parametrize(
    ("own", "window"),
    [
        ({}, 4096),
        ({"rope.freq_base": 1e6}, None),  # v0.2 and v0.3
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}, None),  # Yarn-Mistral-7b-64k
    ],
)
def test_only_the_first_mistral_7b_implies_a_window(own, window):
    sizes = {"embedding_length": 4096, "feed_forward_length": 14_336, "context_length": 32_768}
    keys, _ = corrected(Metadata(sizes | {"rope.freq_base": 1e4} | own, "file"), "llama")
    assert keys.get(WINDOW) == window


def test_olmo_3s_attention_factor_is_the_whole_one(tiny_file, tmp_path):
    ollamas = {"rope.scaling.attn_factor": 1.3, "rope.scaling.yarn_truncate": None}
    ollamas |= {"rope.scaling.yarn_beta_fast": None, "rope.scaling.yarn_beta_slow": None}
    assert_as_in_transformers(with_keys(tiny_file("olmo3", "f32"), tmp_path, ollamas), "olmo3")


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.scaling.attn_factor": 1 + 0.1 * math.log(6)},
        {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 3.0},
    ],
)
def test_yarn_as_ollama_writes_it(tiny_file, tmp_path, keys):
    path = with_keys(tiny_file("qwen3_yarn", "f32"), tmp_path, keys)
    assert_as_in_transformers(path, "qwen3_yarn")


def test_nothing_is_reused_under_another_reading_of_a_key(tiny_file, tmp_path):
    path = with_keys(tiny_file(), tmp_path, {WINDOW: 2})
    with as_recorded({}):
        old = ember.load(path)
    context, model = old.context(), ember.load(path)
    context.decode([5, 6, 7])
    context.save(tmp_path / "cache")
    assert ember.load(tiny_file()).arithmetic == old.arithmetic != model.arithmetic
    with pytest.raises(ember.EmberError, match=WINDOW):
        model.context().load(tmp_path / "cache")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"attention.scale": 0.5}),
        ("llama", {"final_logit_softcapping": 30.0}),
        ("llama", {WINDOW: 16, f"{WINDOW}_pattern": 2}),
        ("llama", {"attention.rope_pattern": [True, False]}),
        ("qwen3", {WINDOW: 16}),
        ("qwen3_yarn", {"rope.scaling.yarn_ext_factor": 0.5}),
        ("qwen3moe", {"norm_top_k_prob": False}),
        ("olmoe", {"expert_weights_norm": True}),
        ("gpt2", {"rope.freq_base": 1e4}),
        ("gemma3", {"something.new": [1, 2]}),
    ],
)
def test_a_key_that_the_family_does_not_read(tiny_file, tmp_path, name, keys):
    with pytest.raises(ember.EmberError, match=f"{[*keys][-1]} is .* as if that key were absent"):
        ember.load(with_keys(tiny_file(name), tmp_path, keys))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {WINDOW: 700, "expert_used_count": 0, "attention.head_dim": 32}),
        ("llama", {"rope.scaling.original_context_length": 4096, "tensor_data_layout": "Meta"}),
        ("qwen3", {WINDOW: 700, "rope.mrope_section": [8, 4, 4], "image_token_id": 9}),
        ("qwen3", {"rope.scaling.yarn_beta_fast": 3.0, "attention.rope_pattern": [True, True]}),
        ("qwen3moe", {"norm_top_k_prob": True, "expert_group_count": 1}),
        ("qwen35", {"decision.type": "openjev", "classifier_free_guidance": True}),
    ],
)
def test_keys_that_change_nothing(tiny_file, tmp_path, name, keys):
    plain, model = map(ember.load, (tiny_file(name), with_keys(tiny_file(name), tmp_path, keys)))
    assert_same_bits(model.run(tiny.IDS).logits, plain.run(tiny.IDS).logits)
    assert model.arithmetic == plain.arithmetic


def test_a_key_that_a_projector_does_not_read(seeing_files, tmp_path):
    path = rewrite(seeing_files[1], tmp_path / "m.gguf", {"clip.vision.feature_layer": [1]})
    with pytest.raises(ember.EmberError, match="feature_layer"):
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

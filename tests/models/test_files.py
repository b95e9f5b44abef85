"""Variants of real files that must work, and features that must be refused by name."""

import itertools
import math

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite
from shapes import random_matrix

import ember
from ember.formats.tensors import TENSOR_TYPES

ONES = np.ones(96, np.float32)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "cause"),
    [
        ("llama", {"general.architecture": "mamba"}, {}, "unsupported architecture 'mamba'"),
        ("qwen3", {"qwen3.expert_count": 8}, {}, "mixture of experts"),
        ("gemma4", {"gemma4.expert_count": 128}, {}, "ffn_gate_inp.scale' is missing"),
        ("qwen3", {"qwen3.rope.scaling.type": "yarn"}, {}, "scaling.factor is missing"),
        ("qwen3_yarn", {"qwen3.rope.freq_base": 1.0}, {}, "YaRN needs more than 1"),
        ("gemma3", {"gemma3.attn_logit_softcapping": 50.0}, {}, "soft-capped attention"),
        ("gptneox", {"gptneox.rope.dimension_count": 5}, {}, "even and at most 24"),
        ("gptneox", {"gptneox.hidden_activation": "relu"}, {}, "is 'relu'"),
        ("phi3", {}, {"rope_factors_short.weight": None}, "'rope_factors_long.weight' belongs"),
        ("phi3", {"phi3.rope.scaling.original_context_length": None}, {}, "length is missing"),
        ("mistral3", {"mistral3.context_length": 2**30}, {}, "below 1/4096 of the context"),
        ("qwen2", {"qwen2.rope.scaling.type": "longrope"}, {}, "longrope"),
        ("qwen3", {"qwen3.attention.causal": False}, {}, "only causal"),
        ("llama", {"llama.rope.dimension_count": 8}, {}, "partial RoPE"),
        ("llama", {"llama.attention.value_length": 8}, {}, "different sizes"),
        ("llama", {"llama.block_count": None}, {}, "llama.block_count is missing"),
        ("llama", {"llama.block_count": "two"}, {}, "block_count is 'two'"),
        ("llama", {"llama.block_count": 1000}, {}, "'blk.2.attn_norm.weight' is missing"),
        ("llama", {"llama.block_count": 1}, {}, "'blk.1.attn_k.weight' belongs to a feature"),
        ("llama", {"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ("llama", {"llama.feed_forward_length": 32}, {}, r"shape \(160, 96\).*\(32, 96\)"),
        ("llama", {"llama.rope.freq_base": -1.0}, {}, "freq_base is -1"),
        ("llama", {}, {"blk.0.attn_sinks.weight": ONES}, "attn_sinks"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "'blk.1.ffn_up.weight' is missing"),
        ("llama", {}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "positive numbers"),
        ("llama", {}, {"token_embd.weight": None}, "holds no model"),
        ("gpt2", {"gpt2.context_length": 9000}, {}, "position_embd.weight' has shape"),
        ("gpt2", {"gpt2.attention.head_count": 5}, {}, "do not divide"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 4}, {}, "no layer of its kind"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": [True]}, {}, "has 1 entries"),
    ],
)
def test_refused_by_name(tiny_file, tmp_path, name, keys, tensors, cause):
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(rewrite(tiny_file(name), tmp_path / "m.gguf", keys, tensors))


def assert_same_model(path, original):
    assert_same_bits(*(ember.load(each).run(tiny.IDS).logits for each in (path, original)))


def test_gemma4_shared_layers_may_carry_unused_keys_and_values(tiny_file, tmp_path):
    unused = {}
    for layer, size in ((3, 16), (4, 16), (5, 48)):
        unused[f"blk.{layer}.attn_k_norm.weight"] = np.ones(size, np.float32)
        for name in ("attn_k", "attn_v"):
            unused[f"blk.{layer}.{name}.weight"] = np.ones((size, 96), np.float32)
    original = tiny_file("gemma4")
    assert_same_model(rewrite(original, tmp_path / "m.gguf", tensors=unused), original)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", {"gemma3.attention.sliding_window_pattern": None}),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": 6}),
        ("llama", {"llama.attention.key_length": None, "llama.rope.dimension_count": None}),
        ("llama", {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
        ("llama", {"llama.feed_forward_length": [160, 160], "llama.expert_count": 0}),
        (
            "gemma2",
            {"gemma2.attention.sliding_window_pattern": None, "gemma2.rope.freq_base": None},
        ),
        ("gptneox", {"gptneox.hidden_activation": None}),
        ("smollm3", {"smollm3.attention.rope_pattern": None}),
        ("olmo3", {"olmo2.rope.freq_base_swa": None, "olmo2.rope.scaling.yarn_truncate": None}),
        ("mistral3", {"mistral3.rope.scaling.attn_factor": None}),
        ("llama2_linear", {"llama.rope.scaling.type": None, "llama.rope.freq_base": None}),
        ("llama2_linear", {"llama.rope.scaling.factor": None, "llama.rope.scale_linear": 3.0}),
    ],
)
def test_other_ways_to_say_the_same(tiny_file, tmp_path, name, keys):
    assert_same_model(rewrite(tiny_file(name), tmp_path / "m.gguf", keys), tiny_file(name))


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma4", "gemma4_k_is_v", "olmo3"])
def test_queries_keys_and_values_may_be_one_matrix(tiny_file, tmp_path, name):
    stored, tensors = {t.name: t for t in gguf.GGUFReader(tiny_file(name)).tensors}, {}
    for value in (key for key in stored if ".attn_v." in key):
        parts = [value.replace("attn_v", f"attn_{letter}") for letter in "qkv"]
        fused = np.concatenate([stored[part].data for part in parts]), stored[value].tensor_type
        tensors |= dict.fromkeys(parts) | {value.replace("attn_v", "attn_qkv"): fused}
    assert tensors
    path = rewrite(tiny_file(name), tmp_path / "m.gguf", tensors=tensors)
    assert_same_model(path, tiny_file(name))


def test_a_gemma_2_of_46_layers_has_the_27bs_scale(tiny_file, tmp_path):
    first = [t for t in gguf.GGUFReader(tiny_file("gemma2", "f32")).tensors if "blk.0" in t.name]
    layers = {t.name.replace(".0.", f".{i}."): t.data for t in first for i in range(46)}
    keys = {"gemma2.block_count": 46, "gemma2.attention.sliding_window_pattern": None}
    implied, stated = (
        rewrite(
            tiny_file("gemma2", "f32"),
            tmp_path / f"{scale}.gguf",
            keys | {"gemma2.attention.scale": scale},
            layers,
        )
        for scale in (None, (42 / 6) ** -0.5)
    )
    assert_same_model(implied, stated)


def test_a_yarn_factor_with_two_meanings_is_refused(tiny_file, tmp_path):
    original, key = tiny_file("qwen3_yarn"), "qwen3.rope.scaling.yarn_attn_factor"
    usual, as_first_published = 1 + 0.1 * math.log(6), {"qwen3.rope.scaling.yarn_ext_factor": 1.0}
    for i, keys in enumerate([{key: usual}, {key: 1 / usual}, {key: 1.0} | as_first_published]):
        assert_same_model(rewrite(original, tmp_path / f"{i}.gguf", keys), original)
    with pytest.raises(ember.EmberError, match="attention_factor or its attn_factor"):
        ember.load(rewrite(original, tmp_path / "m.gguf", {key: 1.0}))


def test_a_model_in_a_mix_of_every_quantized_type(tiny_file, tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    kinds = itertools.cycle(kind.name for kind in TENSOR_TYPES.values() if kind.quantized)
    for tensor in gguf.GGUFReader(tiny_file()).tensors:
        shape = [{96: 256, 160: 512, 32: 128}.get(int(n), int(n)) for n in tensor.shape[::-1]]
        tensors[tensor.name] = np.ones(shape, np.float32)
        if len(shape) == 2:
            kind = gguf.GGMLQuantizationType[next(kinds)]
            tensors[tensor.name] = random_matrix(rng, kind, *shape, shape[1] ** -0.5), kind
    sizes = {"embedding_length": 256, "feed_forward_length": 512, "attention.head_count": 16}
    keys = {f"llama.{key}": n for key, n in (sizes | {"attention.head_count_kv": 8}).items()}
    path = rewrite(tiny_file(), tmp_path / "m.gguf", keys, tensors)

    logits = ember.load(path).run(tiny.IDS, logits="all").logits
    reference = ember.load(path, backend="reference").run(tiny.IDS, logits="all").logits
    np.testing.assert_allclose(logits, reference, atol=1e-3)
    context = ember.load(path, threads=3).context()
    assert_same_bits(np.concatenate([context.decode([token]) for token in tiny.IDS]), logits)

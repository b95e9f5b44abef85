import json
import os

import gguf
import numpy as np
import pytest
import safetensors
import tiny
from helpers import assert_same_bits
from safetensors.numpy import load_file, save_file

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert


def converted(folder, kind="f32"):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", kind)
    return folder / "out.gguf"


def assert_same_model(path, original, **options):
    assert_same_bits(
        *(ember.load(each, **options).run(tiny.IDS).logits for each in (path, original))
    )


@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_config_as_transformers_saves_it_today(tiny_file, tmp_path, name):
    tiny.write_checkpoint(name, tmp_path, tiny.layout(name)["config"])
    assert_same_model(converted(tmp_path), tiny_file(name, "f32"), **tiny.load_options(name))


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_tensor_types_are_those_that_llama_cpp_expects(tiny_file, kind):
    tensors = {t.name: t for t in gguf.GGUFReader(tiny_file("gpt2", kind)).tensors}
    for name, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2 and name != "position_embd.weight"
        assert tensor.tensor_type.name == (kind.upper() if is_matrix else "F32")
    up = tensors["blk.1.ffn_up.weight"]
    stored = tiny.weight("transformer.h.1.mlp.c_fc.weight", (96, 384))
    assert up.data.tobytes() == gguf.quants.quantize(stored.T.copy(), up.tensor_type).tobytes()


def test_rows_that_are_not_whole_blocks_become_f16(tiny_file):
    types = {t.tensor_type.name for t in gguf.GGUFReader(tiny_file("qwen3", "q8_0")).tensors}
    assert types == {"F16", "F32"}


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3"])
def test_the_text_model_of_a_sharded_multimodal_checkpoint(tiny_file, tmp_path, name):
    config = {"model_type": name, "text_config": tiny.ALL_CONFIGS[name]}
    tiny.write_checkpoint(name, tmp_path, config)
    prefix = "model.language_model." if name == "gemma4" else "language_model.model."
    weights = {
        k.replace("model.", prefix, 1): v
        for k, v in load_file(tmp_path / "model.safetensors").items()
    }
    weights["model.vision_tower.patch.weight"] = np.ones((2, 2, 2, 2), np.float32)
    shard_of = {key: f"part-{i % 3}.safetensors" for i, key in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in weights.items() if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same_model(converted(tmp_path), tiny_file(name, "f32"))


def test_bfloat16_checkpoints_lose_nothing(tmp_path):
    path = tiny.write_checkpoint("qwen2", tmp_path) / "model.safetensors"
    halves = {k: (v.view(np.uint32) >> 16).astype(np.uint16) for k, v in load_file(path).items()}
    save_file(halves, path)
    path.write_bytes(path.read_bytes().replace(b'"dtype":"U16"', b'"dtype":"BF16"'))
    header_size = int.from_bytes((data := path.read_bytes())[:8], "little") + len(halves)
    path.write_bytes(header_size.to_bytes(8, "little") + data[8:])
    assert safetensors.safe_open(path, "numpy").get_slice("lm_head.weight").get_dtype() == "BF16"
    tensors = {t.name: t for t in gguf.GGUFReader(converted(tmp_path, "auto")).tensors}
    assert tensors["output.weight"].data.tobytes() == halves["lm_head.weight"].tobytes()


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_a_checkpoint_of_mixed_types_loses_nothing(tmp_path, name):
    path = tiny.write_checkpoint(name, tmp_path) / "model.safetensors"
    stored, narrow = load_file(path), ("k_proj", "gate_proj", "experts.1.up_proj", "embed_tokens")
    halves = {k: v.astype("f2") for k, v in stored.items() if any(each in k for each in narrow)}
    save_file(stored | halves, path)
    mixed = ember.load(converted(tmp_path, "auto"))
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(mixed.path).tensors}
    assert (types["blk.0.attn_k.weight"], types["blk.0.attn_q.weight"]) == ("F16", "F32")
    wide = ember.load(converted(tmp_path, "f32"))
    for key, values in wide.weights.items():
        assert_same_bits(mixed.weights[key], values)
    np.testing.assert_allclose(mixed.run(tiny.IDS).logits, wide.run(tiny.IDS).logits, atol=1e-5)


def test_a_checkpoint_that_is_saved_over_in_mid_conversion(tmp_path, monkeypatch):
    path, quantize = tiny.write_checkpoint("llama", tmp_path) / "model.safetensors", gguf.quantize
    monkeypatch.setattr(gguf.quants, "quantize", lambda *x: os.truncate(path, 0) or quantize(*x))
    with pytest.raises(ember.EmberError, match=r"model\.safetensors was changed"):
        converted(tmp_path)
    assert not (tmp_path / "out.gguf").exists()


def test_a_config_saved_by_a_windows_editor(tiny_file, tmp_path):
    tiny.write_checkpoint("llama", tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert_same_model(converted(tmp_path), tiny_file("llama", "f32"))


def test_without_a_tokenizer_the_file_takes_ids(tmp_path, capsys):
    (tiny.write_checkpoint("llama", tmp_path) / "tokenizer.json").unlink()
    model = ember.load(converted(tmp_path))
    assert "ids only" in capsys.readouterr().err
    done = model.complete([1, 2], 2)
    assert done.text == "<{}><{}>".format(*done.tokens)
    with pytest.raises(ember.EmberError, match="no vocabulary"):
        model.run("text")


def test_a_mistral_window_becomes_the_context_limit(tmp_path):
    config = tiny.CONFIGS["llama"] | {"model_type": "mistral", "sliding_window": 9}
    model = ember.load(converted(tiny.write_checkpoint("llama", tmp_path, config)))
    assert model.info.context_length == 9


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "unsupported model_type 'mamba'"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial RoPE"),
        ("llama", {"hidden_size": "96"}, "hidden_size is '96'"),
        ("llama", {"num_hidden_layers": 3}, "no tensor for blk.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.* has no place"),
        ("llama", {"tie_word_embeddings": False}, "no tensor for output.weight"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic RoPE"),
        ("gptneox", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("gptneox", {"rotary_pct": 0.3}, "RoPE on 7 of a head's 24"),
        ("olmo3", {"rope_theta": 1e4}, "whether sliding layers use it"),
        ("phi3", {"partial_rotary_factor": 1}, "long_factor must be a list of 6"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers has 2"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_refused_by_name(tmp_path, name, change, cause):
    tiny.write_checkpoint(name, tmp_path, tiny.ALL_CONFIGS[name] | change)
    with pytest.raises(ember.EmberError, match=cause):
        converted(tmp_path)
    assert not (tmp_path / "out.gguf").exists()


def test_smollm3_may_name_its_layers_without_rope(tmp_path):
    config = tiny.VARIANTS["smollm3"] | {"no_rope_layers": [0, 1, 1, 1]}
    model = ember.load(converted(tiny.write_checkpoint("smollm3", tmp_path, config)))
    keys = model.run([7, 7], ["0:key", "3:key"])
    assert_same_bits(*keys["0:key"])
    assert np.abs(np.subtract(*keys["3:key"])).max() > 0.1


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_file_is_named(tmp_path, file):
    path = tiny.write_checkpoint("llama", tmp_path) / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ember.EmberError, match=file):
        converted(tmp_path)


def test_an_unknown_pre_tokenizer_is_refused(tmp_path):
    path = tiny.write_checkpoint("qwen3", tmp_path) / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"'ll|", b""))
    with pytest.raises(ember.EmberError, match="unknown pre-tokenizer"):
        converted(tmp_path)


def test_a_failure_midway_keeps_the_earlier_file_and_leaves_nothing_else(tmp_path):
    path = tiny.write_checkpoint("llama", tmp_path) / "model.safetensors"
    earlier, files = converted(tmp_path).read_bytes(), set(tmp_path.iterdir())
    weights = load_file(path)
    save_file(weights | {"model.layers.1.mlp.up_proj.weight": np.full((160, 96), 1e5, "f4")}, path)
    with pytest.raises(ember.EmberError, match="too large for f16"):
        converted(tmp_path, "f16")
    assert (tmp_path / "out.gguf").read_bytes() == earlier
    assert set(tmp_path.iterdir()) == files

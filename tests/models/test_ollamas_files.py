"""A file as Ollama's converter writes it has the bits and the tokens of llama.cpp's form."""

import pickle
import re
import struct

import gguf
import lora_cases
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember import research
from ember.text.tokenizer import by_rules, describe_tokenizer, vocabulary_of

ONES = np.ones(96, np.float32)
ENCODERS = dict.fromkeys(("v.ln.weight", "a.conv.weight", "mm.norm.weight", "mtp.fc.weight"), ONES)
PRE, SCORES = "tokenizer.ggml.pre", {"tokenizer.ggml.scores": [0.0] * tiny.VOCAB_SIZE}
GEMMA3 = {
    ".rope.freq_base": None,
    ".rope.freq_base_swa": None,
    ".rope.global.freq_base": 1e6,
    ".rope.local.freq_base": 300.0,
    ".attention.sliding_window_pattern": None,
    "tokenizer.ggml.add_space_prefix": None,
}
UNSCALED = {".rope.scaling.type": None, ".rope.scaling.factor": None, ".context_length": 131_072}
GEMMA4 = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.scores": [float(i) for i in range(tiny.VOCAB_SIZE)],
    "tokenizer.ggml.add_space_prefix": None,
    "tokenizer.ggml.add_bos_token": False,
    ".vision.block_count": 16,
}
QWEN35 = {
    ".mrope_sections": [2, 1, 1],
    ".rope.mrope_section": [2, 1, 1],
    ".rope.dimension_sections": [2, 1, 1],
    ".rope.mrope_interleaved": True,
    ".ssm.v_head_reordered": True,
    ".image_token_id": 9,
}
MISTRAL3 = {
    ".rope.scaling.yarn_log_multiplier": None,
    ".rope.scaling.mscale": 1.0,
    ".rope.scaling.mscale_all_dim": 1.0,
    ".attention.temperature_scale": None,
    ".rope.scaling_beta": 0.3,
}
GPTOSS = {"general.architecture": "gptoss", ".expert_feed_forward_length": None}
GPTOSS |= {".rope.scaling.type": None, ".rope.scaling.yarn_truncate": None}
GPTOSS_NAMES = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
LFM2_NAMES = {"token_embd_norm": "output_norm"}
# The tiny model, the keys that Ollama writes otherwise, and its parts of tensors' names.
CASES = {
    "gemma3": ("gemma3", GEMMA3, {}),
    "gemma3_capped": ("gemma3", GEMMA3 | {".final_logit_softcapping": 30.0}, {}),
    "gemma3_large": ("gemma3", GEMMA3 | UNSCALED | {".rope.global.freq_base": None}, {}),
    "gemma4": ("gemma4", GEMMA4, {}),
    "gemma4_moe": ("gemma4_moe", GEMMA4, {"down_exps.scale": "gate_inp.per_expert_scale"}),
    "qwen35": ("qwen35", QWEN35, {"ssm_dt.bias": "ssm_dt"}),
    "qwen35moe": ("qwen35moe", QWEN35 | {".feed_forward_length": 0}, {"ssm_dt.bias": "ssm_dt"}),
    "mistral3": ("mistral3", MISTRAL3, {}),
    "gptoss": ("gpt_oss", GPTOSS, GPTOSS_NAMES),
    "lfm2": ("lfm2", {".feed_forward_length": 90, PRE: "default"}, LFM2_NAMES),
    "lfm2moe": ("lfm2moe", {}, LFM2_NAMES | {"exp_probs_b.bias": "exp_probs_b"}),
    "olmo3": ("olmo3", {"general.architecture": "olmo3"}, {}),
}


def as_ollamas(source, path, keys, names=(), tensors=()):
    """A key that starts with a dot is under the architecture's name."""
    reader, moved = gguf.GGUFReader(source), {}
    old = reader.fields["general.architecture"].contents()
    new = keys.get("general.architecture", old)
    own = {key: x.contents() for key, x in reader.fields.items() if key.startswith(f"{old}.")}
    changes = dict.fromkeys(own) | {new + key.removeprefix(old): own[key] for key in own}
    changes |= {new + key if key[0] == "." else key: value for key, value in keys.items()}
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if old.startswith("qwen35"):
        heads = f"{old}.attention.head_count_kv"
        layers = range(own[f"{old}.block_count"])
        changes[heads] = [own[heads] * (f"blk.{i}.attn_k.weight" in stored) for i in layers]
    for part, theirs in dict(names).items():
        found = [name for name in stored if part in name]
        assert found
        moved |= dict.fromkeys(found) | {x.replace(part, theirs): stored[x] for x in found}
    return rewrite(source, path, changes, moved | ENCODERS | dict(tensors))


def logits(model):
    return model.run(tiny.IDS, logits="all").logits


@pytest.mark.parametrize("case", CASES)
def test_the_same_model(tiny_file, tmp_path, case):
    name, keys, names = CASES[case]
    usual = ember.load(tiny_file(name, "f32"))
    model = ember.load(as_ollamas(usual.path, tmp_path / "m.gguf", keys, names))
    assert_same_bits(logits(model), logits(usual))
    assert model.info.architecture == usual.info.architecture
    assert set(model.weights) == set(usual.weights)
    assert model.tokenize("the rain") == tiny.make_tokenizer(name)[0].encode("the rain").ids


def test_an_adapter_finds_a_renamed_matrix_and_the_run_replays(tiny_file, tmp_path):
    usual, folder = ember.load(tiny_file("gpt_oss", "f32")), tmp_path / "lora"
    model = ember.load(as_ollamas(usual.path, tmp_path / "m.gguf", GPTOSS, GPTOSS_NAMES))
    lora_cases.write_case("gpt_oss", folder)
    tuned, expected = model.with_adapter(folder), usual.with_adapter(folder)
    assert_same_bits(logits(tuned), logits(expected))
    name = "blk.0.attn_output.weight"
    assert_same_bits(tuned.weights[name], expected.weights[name])
    assert research.replay(tuned.run(tiny.IDS, record=True).manifest).ok


def test_a_mistral_without_yarn(tiny_file, tmp_path):
    keys = {f".rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")}
    source = tiny_file("mistral3", "f32")
    model = as_ollamas(source, tmp_path / "m.gguf", keys | {".rope.scaling.type": "default"})
    usual = rewrite(source, tmp_path / "u.gguf", {"mistral3.rope.scaling.type": "none"})
    assert_same_bits(logits(ember.load(model)), logits(ember.load(usual)))


def test_what_has_no_standard_form_is_refused_by_name(tiny_file, tmp_path):
    path, keys = tmp_path / "m.gguf", MISTRAL3 | {".rope.scaling.mscale": 0.7}
    with pytest.raises(ember.EmberError, match=r"rope\.scaling\.mscale is 0\.69"):
        ember.load(as_ollamas(tiny_file("mistral3", "f32"), path, keys))
    source, fused = tiny_file("gpt_oss", "f32"), {"gate_exps": "gate_up_exps"}
    with pytest.raises(ember.EmberError, match=r"first gptoss files.*gate_up_exps.* interleaved"):
        ember.load(as_ollamas(source, tmp_path / "fused.gguf", GPTOSS, fused))
    content = as_ollamas(source, tmp_path / "early.gguf", GPTOSS).read_bytes()
    record = rb"(?s)(?<=blk\.0\.ffn_down_exps\.weight.{28}).{4}"  # Its rank and shape come first.
    (early := tmp_path / "4.gguf").write_bytes(re.sub(record, struct.pack("<I", 4), content))
    with pytest.raises(ember.EmberError, match=r"first gptoss files.*down_exps.* early MXFP4"):
        ember.load(early)


@pytest.mark.parametrize(
    ("architecture", "keys", "meant", "adds_bos"),
    [
        ("gptoss", {PRE: "default"}, "gpt-4o", False),
        ("mistral3", {PRE: "default"}, "tekken", True),
        ("mistral3", {PRE: None}, "tekken", True),
        ("olmo3", {PRE: "llama-bpe"}, "dbrx", False),
        ("olmo2", {PRE: "llama-bpe"} | SCORES, "dbrx", False),
        ("olmo2", {PRE: "llama-bpe"}, "llama-bpe", True),  # As other converters write it.
    ],
)
def test_a_misnamed_pre_tokenizer(tiny_file, tmp_path, architecture, keys, meant, adds_bos):
    keys = keys | {"general.architecture": architecture, "tokenizer.ggml.add_bos_token": None}
    found = ember.Tokenizer.from_gguf(rewrite(tiny_file("llama3"), tmp_path / "m.gguf", keys))
    assert vocabulary_of(found).pre == meant
    assert (found.encode("a", add_bos=None)[0] == found.bos_id) == adds_bos
    assert describe_tokenizer(found)["rules_version"] == (3 if meant == keys[PRE] else 4)
    earlier = pickle.loads(pickle.dumps(by_rules(found, 3)))  # As a replay's workers get it.
    assert vocabulary_of(earlier).pre == (keys[PRE] or "")


def test_gemma_3_gets_googles_template(tiny_file, tmp_path):
    model = ember.load(as_ollamas(tiny_file("gemma3", "f32"), tmp_path / "m.gguf", GEMMA3))
    said = {"system": "Be brief.", "user": " Hi ", "assistant": "Yes?"}
    chat = [{"role": role, "content": said[role]} for role in (*said, "user")]
    assert model.tokenize_chat(chat) == model.tokenize(
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>"
        "\n<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    )
    parts = [{"type": "text", "text": text} for text in ("the ", " rain")]
    assert model.tokenize_chat([{"role": "user", "content": parts}]) == model.tokenize(
        "<start_of_turn>user\ntherain<end_of_turn>\n<start_of_turn>model\n"
    )
    with pytest.raises(ember.EmberError, match="take turns"):
        model.tokenize_chat([chat[1], chat[1]])


def test_gemma_3_has_a_token_for_images_with_no_embedding(tiny_file, tmp_path):
    usual, keys = ember.load(tiny_file("gemma3", "f32")), dict(GEMMA3)
    fields = gguf.GGUFReader(usual.path).fields
    for name, last in (("tokens", "<image_soft_token>"), ("scores", 0.0), ("token_type", 3)):
        keys[f"tokenizer.ggml.{name}"] = [*fields[f"tokenizer.ggml.{name}"].contents(), last]
    model = ember.load(as_ollamas(usual.path, tmp_path / "m.gguf", keys))
    assert model.complete("the rain", 3).text == usual.complete("the rain", 3).text
    research.logit_lens(model, "the rain").save(tmp_path / "lens.json")
    assert research.replay(tmp_path / "lens.json").ok

"""Tiny checkpoints with the quirks of published ones. Imports no ember or torch.

frozen/published.npz has what transformers makes of each.
"""

import json
import random

import numpy as np
import tiny
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, normalizers, pre_tokenizers

N_TOKENIZERS = 36
IDS = tiny.IDS[:24]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<sep> {% endfor %}<sep>he"
_PIECES = [" the", "he", "THE", " ", "  ", "\n", "1234", "a", " in", "ine", "'ll", ".", "é", "🙂"]
_PIECES += ["e\u0301", "\ufb01", "<sep>", "<sep> ", "rain", " rain", "<more>", "</s>", "<|im_end|>"]


def expected(name):
    return json.loads(tiny.frozen("published")[name].item())


def edit_json(path, changes):
    """None removes a key."""
    merged = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def texts(seed):
    rng = random.Random(seed)
    return ["", *("".join(rng.choices(_PIECES, k=rng.randint(1, 8))) for _ in range(20))]


def chat(seed):
    """No message spells a control token, which ember keeps as text and transformers does not."""
    rng, plain = random.Random(seed), [piece for piece in _PIECES if "<" not in piece]
    return [{"role": "user", "content": "".join(rng.choices(plain, k=3))} for _ in range(3)]


def write_tokenizer(seed, folder):
    """A checkpoint whose tokenizer has a seeded choice of quirks."""
    rng = random.Random(seed)
    name = ["gpt2", "llama", "llama3", "qwen3", "llama2_linear", "gemma3"][seed % 6]
    tokenizer, settings = tiny.make_tokenizer(name)

    def sometimes():
        return rng.random() < 0.25

    def flags():
        return {flag: sometimes() for flag in ("lstrip", "rstrip", "single_word", "normalized")}

    if name in ("llama2_linear", "gemma3") and rng.random() < 0.6:
        tokenizer.normalizer = None
        scheme = rng.choice(["first", "first", "always", "never"])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=sometimes())
    if sometimes():
        step = rng.choice([normalizers.NFC, normalizers.NFKC, normalizers.Lowercase])()
        tokenizer.normalizer = normalizers.Sequence(
            [step, tokenizer.normalizer] if tokenizer.normalizer else [step]
        )
    tokenizer.add_special_tokens([AddedToken("<sep>", special=True, **flags())])
    if sometimes():
        tokenizer.add_tokens([AddedToken("rain", **flags())])
    if sometimes():
        more = {"content": "<more>", "special": True, **flags()}
        settings["added_tokens_decoder"] = {tokenizer.get_vocab_size(): more}
    elif sometimes():
        settings["additional_special_tokens"] = ["<more>"]
    spec = json.loads(tokenizer.to_str())
    if sometimes():
        del spec["model"]["merges"][rng.randrange(12)]
    if sometimes():
        spec["model"]["ignore_merges"] = not spec["model"]["ignore_merges"]
    settings["eos_token"] = "</s>" if name == "llama2_linear" else tokenizer.id_to_token(0)
    settings["chat_template"] = TEMPLATE
    tiny.write_checkpoint(name, folder)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def _other_weights(folder, name="model_ema.safetensors"):
    weights = load_file(folder / "model.safetensors")
    save_file({key: -values for key, values in weights.items()}, folder / name, {"format": "pt"})
    return weights


def _stale_index(folder):
    shard = "model-00001-of-00001.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(_other_weights(folder, shard), shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _only_the_head(folder):
    embedding = "model.embed_tokens.weight"
    _weights(folder, lambda w: {k.replace(embedding, "lm_head.weight"): v for k, v in w.items()})


def _unused_values(folder):
    name = "model.layers.2.self_attn.v_proj.weight"
    _weights(folder, lambda weights: weights | {name: tiny.weight(name, (48, 42))})


_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = {"original_max_position_embeddings": 48}
_UNIFIED = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": None}
_S = "sliding_attention"

# The tiny model, the changes to its config.json, and what else is done to its folder.
CHECKPOINTS = {
    "ema": ("llama", {}, _other_weights),
    "stale_index": ("llama", {}, _stale_index),
    "named_weights": ("llama", {"transformers_weights": "model_ema.safetensors"}, _other_weights),
    "only_the_head": ("llama", {}, _only_the_head),
    "llama3_as_type": ("llama3", {"rope_scaling": {"type": "llama3"} | _LLAMA3 | _TRAINED}, None),
    "llama3_trained_length": ("llama3", {"rope_scaling": {"rope_type": "llama3"} | _LLAMA3}, None),
    "llama_defaults": ("llama", {"max_position_embeddings": None, "rms_norm_eps": None}, None),
    "mistral_defaults": ("llama", {"model_type": "mistral", "max_position_embeddings": None}, None),
    "qwen3_defaults": ("qwen3", {"max_position_embeddings": None}, None),
    "gpt2_defaults": ("gpt2", {"n_head": None}, None),
    "gpt2_aliases": ("gpt2", {"n_head": None, "num_attention_heads": 6}, None),
    "gemma3_defaults": ("gemma3", {"sliding_window": None, "query_pre_attn_scalar": None}, None),
    "gemma4_defaults": ("gemma4", {"sliding_window": None}, None),
    "gemma4_last_layer": ("gemma4_k_is_v", {"layer_types": [_S, _S, _S]}, None),
    "gemma4_unified": ("gemma4_k_is_v", _UNIFIED, None),
    "unused_biases": ("llama2_linear", {"attention_bias": False}, None),
    "unused_values": ("gemma4_k_is_v", {}, _unused_values),
}


def write_checkpoint(case, folder):
    name, changes, finish = CHECKPOINTS[case]
    edit_json(tiny.write_checkpoint(name, folder) / "config.json", changes)
    if finish:
        finish(folder)
    return folder


def some_logits(logits):
    return np.asarray(logits)[-1, ::10].tolist()

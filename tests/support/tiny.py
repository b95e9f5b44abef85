"""Tiny random transformers checkpoints, the same on every machine. Imports no ember or torch."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

FROZEN = Path(__file__).parents[1] / "frozen"
VOCAB_SIZE = 307
# Longer than the sliding windows, a block of keys and a page of the cache.
IDS = np.random.RandomState(0).randint(0, VOCAB_SIZE, 70).tolist()

_COMMON = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 700, "num_hidden_layers": 2}
_AWKWARD = _COMMON | {
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "rms_norm_eps": 1e-5,
}
_BLOCKS = _AWKWARD | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
_GEMMA4 = _BLOCKS | {
    "model_type": "gemma4_text",
    "sliding_window": 5,
    "global_head_dim": 48,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_S, _F = "sliding_attention", "full_attention"
_NO_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 6.0, "original_max_position_embeddings": 30}
_NEOX = _COMMON | {
    "model_type": "gpt_neox",
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
}
# Three value heads to a key head, so that their order shows.
_DELTA = {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
}
_LFM = _COMMON | {
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "norm_eps": 1e-4,
}
# The indexer keeps 4 of the 17 blocks of IDS. With two heads, a quarter of them tie at 0.
_QWEN4 = (
    _BLOCKS
    | _DELTA
    | {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "full_attention_interval": 2,
        "rope_parameters": _DELTA["rope_parameters"] | {"mrope_section": [2, 1, 1]},
        "hc_count": 3,
        "hc_lowrank": 32,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    }
)
_PHI = (
    _COMMON
    | _NO_IDS
    | {
        "model_type": "phi3",
        "hidden_size": 72,
        "intermediate_size": 53,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1, 1.1, 1.6],
            "long_factor": [1.2, 3, 9],
        },
    }
)

# Written as published config.json files are. frozen/ also has them as transformers saves them.
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCAB_SIZE,
        "n_positions": 700,
        "n_embd": 96,
        "n_head": 4,
        "n_layer": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "llama": _BLOCKS | {"model_type": "llama", "rope_theta": 1e5, "tie_word_embeddings": True},
    "llama3": _AWKWARD
    | {
        "model_type": "llama",
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        },
    },
    "llama2_linear": _AWKWARD
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 6,
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "qwen2": _AWKWARD | {"model_type": "qwen2", "hidden_size": 60, "rope_theta": 1e6},
    "qwen3": _AWKWARD | {"model_type": "qwen3", "head_dim": 18, "tie_word_embeddings": True},
    "gemma3": _AWKWARD
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window": 19,
        "query_pre_attn_scalar": 10,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3_scaled": _AWKWARD
    | {
        "model_type": "gemma3_text",
        "layer_types": [_F, _S],
        "sliding_window": 3,
        "query_pre_attn_scalar": 40,
        "final_logit_softcapping": 2.0,
    },
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [_S, _S, _F, _S, _S, _F],
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_k_is_v": _GEMMA4
    | {
        "hidden_size": 42,
        "intermediate_size": 53,
        "num_hidden_layers": 3,
        "layer_types": [_S, _S, _F],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    # These two also give the research jobs a new shape of layer.
    "gptneox": _NEOX | {"rotary_pct": 0.25, "rotary_emb_base": 300},
    "olmo3": _AWKWARD
    | {
        "model_type": "olmo3",
        "layer_types": [_S, _F],
        "sliding_window": 7,
        "rope_theta": 500_000,
        "rope_scaling": _YARN | {"attention_factor": 1.3},
        "eos_token_id": 0,
    },
    # As in the first LFM2 checkpoints, the MLP's width has to be worked out: it is 96.
    "lfm2": _LFM
    | {
        "model_type": "lfm2",
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 3,
        "norm_eps": 1e-5,
        "full_attn_idxs": [1],
        "block_ff_dim": 90,
        "block_ffn_dim_multiplier": 1.2,
        "block_multiple_of": 32,
    },
    "qwen3moe": _BLOCKS
    | {
        "model_type": "qwen3_moe",
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "gpt_oss": _AWKWARD
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 7,
        "rope_theta": 50.0,
        "rope_scaling": _YARN | {"beta_fast": 3.0, "beta_slow": 0.7, "truncate": False},
    },
    "gemma4_moe": _GEMMA4
    | {
        "hidden_size": 42,
        "intermediate_size": 53,
        "layer_types": [_S, _F],
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 9,
        "top_k_experts": 2,
        "moe_intermediate_size": 19,
    },
    "qwen35": _BLOCKS
    | _DELTA
    | {"num_hidden_layers": 3, "num_attention_heads": 4, "full_attention_interval": 2},
}
# Only their arithmetic is new, so they are only converted and compared with transformers.
VARIANTS = {
    "gptneox_serial": _NEOX
    | {
        "hidden_size": 42,
        "num_attention_heads": 3,
        "rotary_pct": 0.75,
        "use_parallel_residual": False,
        "hidden_act": "gelu_fast",
    },
    "gemma2": _AWKWARD
    | {
        "model_type": "gemma2",
        "sliding_window": 19,
        "query_pre_attn_scalar": 14,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
    },
    "olmo2": _AWKWARD | {"model_type": "olmo2", "rope_theta": 900.0, "eos_token_id": 0},
    "olmoe": _AWKWARD
    | {
        "model_type": "olmoe",
        "hidden_size": 60,
        "num_key_value_heads": 6,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "eos_token_id": 0,
    },
    "phi3": _PHI | {"sliding_window": 11, "original_max_position_embeddings": 100},
    # The 70 tokens are past the original context, so transformers takes the long factors.
    "phi3_long": _PHI | {"original_max_position_embeddings": 32},
    "mistral3": _AWKWARD
    | {
        "model_type": "ministral3",
        "rope_parameters": _YARN
        | {"rope_theta": 200.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": _AWKWARD | _NO_IDS | {"model_type": "smollm3", "num_hidden_layers": 4},
    # A head's state is a whole strip of columns and a part of one.
    "qwen35_awkward": _AWKWARD
    | _DELTA
    | {
        "layer_types": [_F, "linear_attention"],
        "head_dim": 12,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 37,
        "linear_value_head_dim": 37,
        "linear_conv_kernel_dim": 3,
        "tie_word_embeddings": True,
    },
    "qwen35moe": _BLOCKS
    | _DELTA
    | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 32,
        "num_attention_heads": 2,
        "full_attention_interval": 2,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 19,
    },
    "lfm2moe": _LFM
    | {
        "model_type": "lfm2_moe",
        "layer_types": [_F, "conv"],
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "routed_scaling_factor": 2.5,
        "rope_theta": 300.0,
    },
    "lfm3": _LFM
    | {
        "model_type": "lfm3",
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "num_hidden_layers": 3,
        "layer_types": ["conv", _S, _F],
        "head_dim": 12,
        "sliding_window": 7,
    },
    "mixtral": _AWKWARD | {"model_type": "mixtral", "num_local_experts": 5},
    # Three passes through two streams' layers. The full layers see past their table of distances.
    "inkling": _COMMON
    | {
        "model_type": "inkling2_loop_text",
        "vocab_size": VOCAB_SIZE + 13,
        "unpadded_vocab_size": VOCAB_SIZE,
        "eos_token_id": 0,
        "hidden_size": 32,
        "num_hidden_layers": 7,
        "layer_types": ["hybrid" if i in (1, 3) else "hybrid_sliding" for i in range(7)],
        "n_layers_per_attn_res_block": 2,
        "loop_config": {
            "core_start": 2,
            "core_end": 6,
            "num_passes": 3,
            "gate_rank": 5,
            "is_varloop": False,
        },
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": 8,
        "sliding_window_size": 7,
        "d_rel": 3,
        "rel_extent": 19,
        "log_scaling_n_floor": 9,
        "log_scaling_alpha": 0.4,
        "qk_l2_clip_threshold": 1.3,
        "rel_l2_clip_threshold": 0.9,
        "rms_norm_eps": 1e-3,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 19,
        "route_scale": 0.7,
        "mlp_gate_softcap": 1.5,
        "mlp_up_softcap": 2.0,
        "final_logit_softcapping": 3.0,
    },
    # IDS has the EOS, and it is the first of two.
    "qwen4_exp": _QWEN4
    | {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", _F],
        "output_gate_type": "sigmoid",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 19,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 40,
        "seed": 104,  # No gate of the table is then near 0, where its slope magnifies rounding.
        "split_ngram_parts": 4,
        "eos_token_id": [IDS[20], IDS[30]],
    },
    "qwen4": _QWEN4
    | {"model_type": "qwen4_text", "hidden_size": 42, "hc_count": 2, "hc_lowrank": 5}
    | {"indexer_head_dim": 10, "indexer_budget": 27, "indexer_compress_ratio": 3},
    "qwen3_yarn": _AWKWARD
    | {
        "model_type": "qwen3",
        "head_dim": 18,
        "rope_theta": 50.0,
        "rope_scaling": _YARN | {"beta_fast": 3.0, "beta_slow": 0.7, "truncate": False},
    },
}
ALL_CONFIGS = CONFIGS | VARIANTS
WITH_STREAMS = "qwen4_exp", "qwen4", "inkling"


def load_options(name):
    """What `ember.load` needs to run this model as transformers runs IDS."""
    return {"long_rope": name == "phi3_long"}


# Leans on what real templates do: block trimming, loop controls, filters and extra variables.
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message.content | trim }} {{ mood | default('calm') | tojson }}
        {% continue %}
    {% elif message.role not in ('user', 'assistant') %}
        {{ raise_exception('no such role') }}
    {% endif %}
{{ message.role }}:{% generation %}{{ message.content }}{% endgeneration %}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
CHATS = [
    [{"role": "user", "content": "What is 12 + 34?"}],
    [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "\n\n in {{ the }} <b>rain</b> é🙂  "},
        {"role": "assistant", "content": "he"},
        {"role": "user", "content": ""},
    ],
]


def weight(name, shape):
    """Norm weights, biases and scalars are random too, so that dropping one shows."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("gate_up_proj_bias"):  # So that gpt-oss clips some of each kind.
        noise = np.where(np.abs(noise) > 1.7, 7 * np.sign(noise), noise)
    elif len(shape) > 1:
        noise /= np.sqrt(shape[-1])
    elif name.endswith("router.scale"):  # Or Gemma 4's logits would be nearly tied.
        noise = 6 + noise
    elif name.endswith("A_log"):  # Some heads forget in a few tokens, and some in hundreds.
        noise = 1.5 * noise - 2.5
    elif name.endswith("bias"):
        noise *= 0.2
    else:  # Gemma 4 does not scale its scores, so its query norm has to.
        noise = (1 + 0.2 * noise) * (0.4 if "q_norm" in name else 1)
    return noise.astype(np.float32)


_LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MERGES = "_ t,h e,_t he,_ a,i n,e r,o n,1 2,12 3,3 4,_ _,in e"


def _bpe(alphabet, space, **options):
    merges = [tuple(merge.replace("_", space).split()) for merge in _MERGES.split(",")]
    tokens = [*alphabet, *map("".join, merges)]
    return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def _start_with(tokenizer, bos):
    special = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=special)


def make_tokenizer(name):
    """A tokenizer built as the family's real one is, and its tokenizer_config.json."""
    as_llama2, as_llama3 = (
        name.startswith(("llama2", "mixtral")),
        name.startswith(("llama3", "lfm")),
    )
    if as_llama2 or name.startswith("gemma"):
        bos, eos = ("<s>", "</s>") if as_llama2 else ("<bos>", "<eos>")
        alphabet = ["<unk>", bos, eos, *(f"<0x{b:02X}>" for b in range(256)), *"▁theainro1234"]
        tokenizer = _bpe(alphabet, "▁", byte_fallback=True, unk_token="<unk>")
        tokenizer.add_special_tokens(["<unk>", bos, eos, "<end_of_turn>"])
        prefix = [normalizers.Prepend("▁")] if as_llama2 else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        _start_with(tokenizer, bos)
        return tokenizer, {"bos_token": bos, "eos_token": {"content": eos}}

    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = _bpe(alphabet, "Ġ", ignore_merges=as_llama3)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    steps = [pre_tokenizers.Digits(individual_digits=True)] if name == "llama" else []
    if split := as_llama3 or name.startswith("qwen"):
        pattern = _LLAMA_3_SPLIT if as_llama3 else _LLAMA_3_SPLIT.replace("{1,3}", "")
        pattern = QWEN_35_SPLIT if name.startswith(("qwen35", "qwen4")) else pattern
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if as_llama3:
        _start_with(tokenizer, "<|im_start|>")
    return tokenizer, {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}


def frozen(name):
    with np.load(FROZEN / f"{name}.npz") as file:
        return dict(file)


def layout(name):
    """The tensor shapes and the config.json that transformers itself gives this model."""
    return json.loads(frozen(name)["layout"].item())


def write_checkpoint(name, folder, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {key: weight(key, shape) for key, shape in layout(name)["shapes"].items()}
    weights |= {key: np.array(each) for key, each in layout(name).get("integers", {}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config or ALL_CONFIGS[name]))
    tokenizer, settings = make_tokenizer(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def sample(site, values, count):
    """Seeded picks from a site, then its RMS and largest size: what frozen/ keeps of it."""
    flat = np.asarray(values, np.float64).reshape(-1)
    picks = np.random.RandomState(zlib.crc32(site.encode())).randint(0, flat.size, count)
    seen = flat[flat != -np.inf]  # The scores of unseen keys can be picked, but have no size.
    return np.array([*flat[picks], np.sqrt(np.mean(seen**2)), np.abs(seen).max()], np.float32)

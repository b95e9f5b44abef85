"""GGUF files with the shapes of real models and random weights, made on demand and cached."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from installed import info

from ember.formats.output import whole_file


@dataclass
class Shape:
    architecture: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    keys: dict = field(default_factory=dict)


_E2B = {
    "feed_forward_length": [6144] * 15 + [12288] * 20,
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [i % 5 != 4 for i in range(35)],
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "rope.dimension_count_swa": 256,
    "rope.freq_base_swa": 1e4,
    "attention.shared_kv_layers": 20,
    "embedding_length_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
}
_DELTA = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
}
_LFM2 = {
    "attention.head_count_kv": [8 if i in (2, 5, 8, 10, 12, 14) else 0 for i in range(16)],
    "shortconv.l_cache": 3,
}
SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "Qwen3-0.6B": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Qwen3.5-0.8B": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, _DELTA),
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "LFM2-1.2B": Shape("lfm2", 16, 2048, 8192, 32, 8, 64, 65536, _LFM2),
    "Gemma-4-E2B": Shape("gemma4", 35, 1536, 6144, 8, 1, 512, 262144, _E2B),
}
LARGE_SHAPES = {"Qwen3-8B": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936)}  # For scale only.
_EXPERTS = {"expert_count": 64, "expert_used_count": 8}
MIXTURES = {"OLMoE-1B-7B": Shape("olmoe", 16, 2048, 1024, 16, 16, 128, 50304, _EXPERTS)}
# Each is large in only one way, so that jobs that need much memory still run in seconds.
LOPSIDED = {
    "many-logits": Shape("llama", 2, 64, 128, 2, 2, 32, 128000),
    "many-neurons": Shape("llama", 32, 64, 14336, 2, 2, 32, 1000),
    "many-edges": Shape("llama", 32, 64, 64, 32, 32, 32, 1000),
    "ten-times-the-edges": Shape("llama", 101, 64, 64, 32, 32, 32, 1000),
    "GPT-2-stream": Shape("llama", 12, 768, 64, 1, 1, 64, 1000),
}
MIXES = ("Q8_0", "Q4_K_M")


def tensor_shapes(s):
    gemma = s.architecture == "gemma4"
    yield "token_embd", (s.vocab, s.hidden)
    yield "token_embd_norm" if s.architecture == "lfm2" else "output_norm", (s.hidden,)
    if s.architecture == "olmoe":
        yield "output", (s.vocab, s.hidden)
    if gemma:
        yield "rope_freqs", (s.head_dim // 2,)
        yield "per_layer_token_embd", (s.vocab, s.layers * 256)
        yield "per_layer_model_proj", (s.layers * 256, s.hidden)
        yield "per_layer_proj_norm", (256,)
    for i in range(s.layers):
        d = 256 if gemma and _E2B["attention.sliding_window_pattern"][i] else s.head_dim
        ffn = _E2B["feed_forward_length"][i] if gemma else s.ffn
        layer = {
            "attn_norm": (s.hidden,),
            "attn_q": (s.heads * d, s.hidden),
            "attn_k": (s.kv_heads * d, s.hidden),
            "attn_v": (s.kv_heads * d, s.hidden),
            "attn_output": (s.hidden, s.heads * d),
            "ffn_norm": (s.hidden,),
            "ffn_gate": (ffn, s.hidden),
            "ffn_up": (ffn, s.hidden),
            "ffn_down": (s.hidden, ffn),
        }
        if s.architecture != "llama":
            layer |= {"attn_q_norm": (d,), "attn_k_norm": (d,)}
        if s.architecture == "olmoe":
            n = s.keys["expert_count"]
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (s.hidden,))
            layer["ffn_gate_inp"] = (n, s.hidden)
            for name in ("ffn_gate", "ffn_up", "ffn_down"):
                layer[f"{name}_exps"] = (n, *layer.pop(name))
        if gemma:
            layer |= dict.fromkeys(
                ("post_attention_norm", "post_ffw_norm", "post_norm"), (s.hidden,)
            )
            layer |= {
                "inp_gate": (256, s.hidden),
                "proj": (s.hidden, 256),
                "layer_output_scale": (1,),
            }
        if s.architecture == "qwen35":
            layer = _as_qwen35(layer, s, is_recurrent=i % 4 != 3)
        if s.architecture == "lfm2" and not s.keys["attention.head_count_kv"][i]:
            layer = _without_attention(layer) | {
                "shortconv.in_proj": (3 * s.hidden, s.hidden),
                "shortconv.conv": (s.hidden, s.keys["shortconv.l_cache"]),
                "shortconv.out_proj": (s.hidden, s.hidden),
            }
        yield from ((f"blk.{i}.{name}", shape) for name, shape in layer.items())


def _without_attention(layer):
    return {k: shape for k, shape in layer.items() if k == "attn_norm" or k[:5] != "attn_"}


def _as_qwen35(layer, s, is_recurrent):
    """With the merged matrices that llama.cpp's converter writes."""
    layer["post_attention_norm"] = layer.pop("ffn_norm")
    if not is_recurrent:
        return layer | {"attn_q": (2 * s.heads * s.head_dim, s.hidden)}
    n_heads, size, inner = (
        s.keys[f"ssm.{k}"] for k in ("time_step_rank", "state_size", "inner_size")
    )
    channels = 2 * s.keys["ssm.group_count"] * size + inner
    return _without_attention(layer) | {
        "attn_qkv_gate": (channels + inner, s.hidden),
        "ssm_beta_alpha": (2 * n_heads, s.hidden),
        "ssm_conv1d": (channels, s.keys["ssm.conv_kernel"]),
        "ssm_dt": (n_heads,),
        "ssm_a": (n_heads,),
        "ssm_norm": (size,),
        "ssm_out": (s.hidden, inner),
    }


def tensor_type(name, shape, mix, n_layers):
    """The types of published files. Q4_K_M is llama-quantize's mix, and the IQ are near its."""
    if len(shape) == 1 or name.endswith((".inp_gate", ".proj", ".ffn_gate_inp")):
        return Type.F32
    if name.endswith((".ssm_conv1d", ".shortconv.conv")):
        return Type.F32
    if name == "per_layer_model_proj":
        return Type.BF16
    if mix == "IQ4_XS":
        return Type.Q6_K if name == "token_embd" else Type.Q5_K if "attn_v" in name else Type[mix]
    if mix.startswith(("IQ1", "IQ2", "IQ3")) and name == "token_embd":
        return Type.Q6_K if mix == "IQ3_S" else Type.Q5_K
    if mix != "Q4_K_M":
        return Type[mix]
    if name == "per_layer_token_embd":
        return Type.Q5_K
    finer = name in ("token_embd", "output")
    if name.endswith((".attn_v", ".ffn_down", ".ffn_down_exps")):
        i, eighth = int(name.split(".")[1]), n_layers // 8
        finer = i < eighth or i >= 7 * n_layers // 8 or (i - eighth) % 3 == 2
    if shape[-1] % 256:
        return Type.Q8_0 if finer else Type.Q5_0
    return Type.Q6_K if finer else Type.Q4_K


# Where a block keeps its float16 scale, the RMS of the integers that it multiplies, and the
# minimum, in scales, that centres them.
_BLOCKS = {
    Type.Q8_0: (0, 74, None),
    Type.Q4_0: (0, 4.6, None),
    Type.Q4_1: (0, 4.6, -7.5),
    Type.Q5_0: (0, 9.2, None),
    Type.Q5_1: (0, 9.2, -15.5),
    Type.Q4_K: (0, 260, 7.5),
    Type.Q5_K: (0, 530, 15.5),
    Type.Q6_K: (208, 1370, None),
    Type.Q2_K: (80, 15, 1.5),
    Type.Q3_K: (108, 43, None),
    Type.IQ4_NL: (0, 67, None),
    Type.IQ4_XS: (0, 1240, None),
    Type.MXFP4: (0, 5.9, None),
    Type.IQ3_S: (0, 145, None),
    Type.IQ3_XXS: (0, 145, None),
    Type.IQ2_S: (0, 53, None),
    Type.IQ2_XS: (0, 53, None),
    Type.IQ2_XXS: (0, 53, None),
    Type.IQ1_S: (0, 7.5, None),
    Type.IQ1_M: (48, 7.5, None),
    Type.NVFP4: (0, 2.9, None),
}


def random_matrix(rng, kind, n_rows, n_columns, rms):
    """Any type as bytes, [rows, bytes of a row]. In quantized blocks every bit pattern occurs."""
    if kind not in _BLOCKS:
        values = rms * rng.standard_normal((n_rows, n_columns), np.float32)
        return gguf.quants.quantize(values, kind).view(np.uint8)
    at, spread, minimum = _BLOCKS[kind]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (n_rows * n_columns // block_values, block_bytes), np.uint8)
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rms / spread
    if kind == Type.MXFP4:  # Its scale is one byte, an exponent.
        blocks[:, :1] = np.rint(np.log2(scales)) + 128
        return blocks.reshape(n_rows, -1)
    if kind == Type.NVFP4:
        four = scales * rng.uniform(0.7, 1.3, (len(blocks), 4))
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(four)
        return blocks.reshape(n_rows, -1)
    if kind == Type.IQ1_M:  # Its scale is the top nibbles of four numbers.
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, at + 1 :: 2] = blocks[:, at + 1 :: 2] & 15 | nibbles << 4
        return blocks.reshape(n_rows, -1)
    halves = np.hstack([scales] if minimum is None else [scales, scales * minimum]).astype("<f2")
    blocks[:, at : at + halves[0].nbytes] = halves.view(np.uint8)
    return blocks.reshape(n_rows, -1)


def _add_vocabulary(writer, size):
    """As many tokens and merges as Gemma 4 has, which is what makes its header slow to read."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "\n"]
    words = (
        "".join(w)
        for n in range(1, 5)
        for w in itertools.product("▁abcdefghijklmnopqrstuv", repeat=n)
    )
    words = list(itertools.islice(words, size - len(tokens)))
    merges = (f"{word[:at]} {word[at:]}" for word in words for at in range(1, len(word)))
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(tokens + words)
    writer.add_token_types([3] * len(special) + [6] * 256 + [1] * (len(words) + 1))
    writer.add_token_merges(list(itertools.islice(merges, 514_906)))
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)


def model_file(name, mix):
    path = Path(info()["model cache"]) / "benchmarks" / f"{name}-{mix}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as draft:
            _write(draft, (SHAPES | LARGE_SHAPES | MIXTURES | LOPSIDED)[name], mix)
    return path


def _write(path, s, mix):
    writer = gguf.GGUFWriter(path, s.architecture)
    keys = {
        "block_count": s.layers,
        "context_length": 8192,
        "embedding_length": s.hidden,
        "feed_forward_length": s.ffn,
        "vocab_size": s.vocab,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": s.head_dim,
        "rope.freq_base": 1e6,
    }
    for key, value in (keys | s.keys).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{s.architecture}.{key}", value, kind)
    if s.architecture == "gemma4":
        _add_vocabulary(writer, s.vocab)
    else:
        writer.add_tokenizer_model("none")

    tensors = [(n, shape, tensor_type(n, shape, mix, s.layers)) for n, shape in tensor_shapes(s)]
    for name, shape, kind in tensors:
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        writer.add_tensor_info(name + suffix, size, np.dtype(np.uint8), math.prod(size), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, shape, kind in tensors:
        if name.endswith(".ssm_a"):  # Some heads forget at once, and some hardly ever.
            writer.write_tensor_data(-np.geomspace(1e-3, 16, shape[0], dtype=np.float32))
        elif len(shape) == 1:  # Gemma 4's query norm stands in for the usual scale of the scores.
            small = s.architecture == "gemma4" and name.endswith("attn_q_norm")
            writer.write_tensor_data(np.full(shape, 0.06 if small else 1, np.float32))
        else:
            n_rows, width = math.prod(shape[:-1]), shape[-1]
            # With small embeddings, random attention makes all tokens alike, and they would share
            # 20 of the 64 experts. Real mixtures are trained to use all of them.
            rms = 8 if name == "token_embd" and "expert_count" in s.keys else width**-0.5
            rows = random_matrix(rng, kind, min(n_rows, 4096), width, rms)
            writer.write_tensor_data(np.resize(rows, (n_rows, rows.shape[1])))
    writer.close()

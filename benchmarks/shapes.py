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
SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "Qwen3-0.6B": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "Gemma-4-E2B": Shape("gemma4", 35, 1536, 6144, 8, 1, 512, 262144, _E2B),
}
LARGE_SHAPES = {"Qwen3-8B": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936)}  # For scale only.
MIXES = ("Q8_0", "Q4_K_M")


def tensor_shapes(s):
    gemma = s.architecture == "gemma4"
    yield "token_embd", (s.vocab, s.hidden)
    yield "output_norm", (s.hidden,)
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
        if gemma:
            layer |= dict.fromkeys(
                ("post_attention_norm", "post_ffw_norm", "post_norm"), (s.hidden,)
            )
            layer |= {
                "inp_gate": (256, s.hidden),
                "proj": (s.hidden, 256),
                "layer_output_scale": (1,),
            }
        yield from ((f"blk.{i}.{name}", shape) for name, shape in layer.items())


def tensor_type(name, shape, mix, n_layers):
    """The types of published files. Q4_K_M is llama-quantize's mix, and IQ4_XS is near its."""
    if len(shape) == 1 or name.endswith((".inp_gate", ".proj")):
        return Type.F32
    if name == "per_layer_model_proj":
        return Type.BF16
    if mix == "IQ4_XS":
        return Type.Q6_K if name == "token_embd" else Type.Q5_K if "attn_v" in name else Type[mix]
    if mix != "Q4_K_M":
        return Type[mix]
    if name == "per_layer_token_embd":
        return Type.Q5_K
    finer = name == "token_embd"
    if name.endswith((".attn_v", ".ffn_down")):
        i, eighth = int(name.split(".")[1]), n_layers // 8
        finer = i < eighth or i >= 7 * n_layers // 8 or (i - eighth) % 3 == 2
    if shape[1] % 256:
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
            _write(draft, (SHAPES | LARGE_SHAPES)[name], mix)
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
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.uint8), math.prod(size), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, shape, kind in tensors:
        if len(shape) == 1:  # Gemma 4's query norm stands in for the usual scale of the scores.
            small = s.architecture == "gemma4" and name.endswith("attn_q_norm")
            writer.write_tensor_data(np.full(shape, 0.06 if small else 1, np.float32))
        else:
            rows = random_matrix(rng, kind, min(shape[0], 4096), shape[1], shape[1] ** -0.5)
            writer.write_tensor_data(np.resize(rows, (shape[0], rows.shape[1])))
    writer.close()

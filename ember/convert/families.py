"""The families that can be converted. Gemma's two have a file of their own."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.convert.family import Family, Floats, Keys, rope_kind, text_settings
from ember.convert.gemma import Gemma3, Gemma4, Gemma4Unified
from ember.convert.mixtures import Olmoe, Qwen3Moe
from ember.errors import EmberError
from ember.formats.json_files import Json


class Gpt2(Family):
    architecture = "gpt2"
    defaults: ClassVar[Json] = {
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "n_layer": 12,
        "n_positions": 1024,
        "n_embd": 768,
        "n_head": 12,
    }
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def __init__(self, config: Json) -> None:
        aliases = {
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        }
        super().__init__(
            config | {own: config[key] for key, own in aliases.items() if key in config}
        )

    def has_weight(self, name: str) -> bool:
        return name != "output.bias"

    def read_keys(self) -> Keys:
        return {
            "block_count": self.size("n_layer"),
            "context_length": self.size("n_positions"),
            "embedding_length": self.size("n_embd"),
            "feed_forward_length": self.size("n_inner", 4 * self.size("n_embd")),
            "attention.head_count": self.size("n_head"),
            "attention.layer_norm_epsilon": float(self.config["layer_norm_epsilon"]),
        }

    def source_name(self, name: str) -> str | None:
        is_causal_mask = name.endswith((".attn.bias", ".attn.masked_bias"))
        return None if is_causal_mask else name.removeprefix("transformer.")

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.T if name.startswith("blk.") else stored  # Conv1D stores (in, out).


class Llama(Family):
    architecture = "llama"
    defaults: ClassVar[Json] = Family.defaults | {
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
    }

    def has_weight(self, name: str) -> bool:
        if name.endswith(("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")):
            return bool(self.config.get("mlp_bias"))
        return super().has_weight(name)

    def read_keys(self) -> Keys:
        keys = self.shape_keys() | self.rope_keys(self.rope, "llama3")
        # Mistral: this architecture has no window in GGUF, so stop where it would start to matter.
        length = self.size("max_position_embeddings")
        keys["context_length"] = min(length, self.size("sliding_window", length))
        return keys

    def make_extra_tensors(self) -> dict[str, Floats]:
        """Llama 3 slows its long wavelengths, keeps its short ones, and blends between."""
        rope = self.rope
        if rope_kind(rope) != "llama3":
            return {}
        exponents = np.arange(0, self.head_dim, 2) / self.head_dim
        key = "original_max_position_embeddings"
        trained = self.config.get(key, rope.get(key, self.size("max_position_embeddings")))
        turns = trained / (math.tau * rope["rope_theta"] ** exponents)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """Within a query or key head, row i + s * head_dim / 2 becomes row 2i + s."""
        if ".attn_q." not in name and ".attn_k." not in name:
            return stored
        if len(stored) % self.head_dim or self.head_dim % 2:
            raise EmberError(f"{name} has {len(stored)} rows, not whole heads of {self.head_dim}")
        return stored[np.arange(len(stored)).reshape(-1, 2, self.head_dim // 2).mT.reshape(-1)]


class Mistral(Llama):
    defaults: ClassVar[Json] = Family.defaults | {
        "intermediate_size": 14_336,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def has_weight(self, name: str) -> bool:
        return not name.endswith(".bias")


class Idefics3(Llama):
    """SmolVLM's text side. projector.py has the other."""

    model_types = ("idefics3", "smolvlm")

    def __init__(self, config: Json) -> None:
        text = config.get("text_config")
        if not isinstance(text, dict) or text.get("model_type", "llama") != "llama":
            raise self.unsupported("a text model other than llama")
        super().__init__(
            text_settings(
                config | {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
            )
        )

    @staticmethod
    def is_vision(name: str) -> bool:
        return name.startswith(("model.vision_model.", "model.connector."))

    def source_name(self, name: str) -> str | None:
        return (
            None if self.is_vision(name) else super().source_name(name.replace("text_model.", ""))
        )


class Qwen(Family):
    defaults: ClassVar[Json] = Family.defaults | {
        "intermediate_size": 22_016,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
    }

    def read_keys(self) -> Keys:
        if others := set(self.config.get("layer_types") or ()) - {"full_attention"}:
            raise self.unsupported(f"layer_types with {min(others)}")
        return super().read_keys()


class Qwen2(Qwen):
    architecture = "qwen2"

    def has_weight(self, name: str) -> bool:
        return name.endswith((".weight", ".attn_q.bias", ".attn_k.bias", ".attn_v.bias"))


class Qwen3(Qwen):
    architecture = "qwen3"
    defaults: ClassVar[Json] = Qwen.defaults | {"head_dim": 128}


# By config.json's `model_type`.
_FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    **dict.fromkeys(Idefics3.model_types, Idefics3),
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "olmoe": Olmoe,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
}


def family_of(config: Json) -> Family:
    kind = str(config.get("model_type"))
    if kind not in _FAMILIES:
        raise EmberError(
            f"config.json has the unsupported model_type {kind!r} "
            f"(ember converts {', '.join(_FAMILIES)})"
        )
    return _FAMILIES[kind](config)

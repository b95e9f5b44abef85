"""The families that can be converted. Llama's kin and Gemma's have files of their own."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.convert.family import Family, Fixed, Keys, rope_kind
from ember.convert.gemma import Gemma2, Gemma3, Gemma4, Gemma4Unified
from ember.convert.inkling import Inkling2Loop
from ember.convert.lfm import Lfm2, Lfm2Moe, Lfm3
from ember.convert.llama import Idefics3, Llama, Ministral3, Mistral, SmolLM3, mistral3
from ember.convert.mixtures import GptOss, Mixtral, Olmoe, Qwen3Moe
from ember.convert.qwen4 import Qwen4, Qwen4Moe
from ember.convert.qwen35 import Qwen35, Qwen35Moe
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.plan.values import Floats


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
    fixed: ClassVar[Fixed] = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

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


class GptNeox(Family):
    architecture = "gptneox"
    partial_rope = True
    defaults: ClassVar[Json] = {
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "hidden_size": 6144,
        "intermediate_size": 24_576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "attention_bias": True,
        "use_parallel_residual": True,
    }
    fixed: ClassVar[Fixed] = {
        "hidden_act": ("gelu", *Gpt2.fixed["activation_function"]),
        "per_layer_config": ({},),
    }

    @property
    def rope(self) -> Json:
        own = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        base, share = self.config.get("rotary_emb_base", 1e4), self.config.get("rotary_pct", 0.25)
        return {"rope_theta": base, "partial_rotary_factor": share} | own

    def read_keys(self) -> Keys:
        is_exact = self.config["hidden_act"] == "gelu"
        return self.rope_keys(self.rope, "default") | {
            "block_count": self.size("num_hidden_layers"),
            "context_length": self.size("max_position_embeddings"),
            "embedding_length": self.size("hidden_size"),
            "feed_forward_length": self.size("intermediate_size"),
            "attention.head_count": self.size("num_attention_heads"),
            "attention.layer_norm_epsilon": float(self.config["layer_norm_eps"]),
            "rope.dimension_count": self.rope_width,
            "use_parallel_residual": bool(self.config["use_parallel_residual"]),
            "hidden_activation": "gelu" if is_exact else "gelu_pytorch_tanh",
        }

    def source_name(self, name: str) -> str | None:
        is_causal_mask = name.endswith((".attention.bias", ".attention.masked_bias"))
        return None if is_causal_mask else super().source_name(name)

    def has_weight(self, name: str) -> bool:
        if name.endswith((".attn_qkv.bias", ".attn_output.bias")):
            return bool(self.config["attention_bias"])
        return name != "output.bias"

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """The fused rows go from [head, q k or v, feature] to [q k or v, head, feature]."""
        if ".attn_qkv." not in name:
            return stored
        if len(stored) % (3 * self.head_dim):
            raise EmberError(f"{name} has {len(stored)} rows, not whole heads of {self.head_dim}")
        rows = np.arange(len(stored)).reshape(-1, 3, self.head_dim)
        return stored[rows.swapaxes(0, 1).reshape(-1)]


class Olmo2(Family):
    architecture = "olmo2"
    defaults: ClassVar[Json] = Llama.defaults | {"rms_norm_eps": 1e-5}


class Olmo3(Olmo2):
    defaults: ClassVar[Json] = Olmo2.defaults | {"sliding_window": 4096}

    def read_keys(self) -> Keys:
        usual = {"rope_theta": self.config.get("rope_theta", 500_000)}
        full, sliding = self.rope_by_kind("full"), self.rope_by_kind("sliding")
        if usual["rope_theta"] != 500_000 and "rope_theta" not in sliding:
            raise EmberError(
                "config.json's rope_theta is not 500,000, and versions of transformers differ on "
                "whether sliding layers use it: list rope_parameters by kind of layer"
            )
        keys = self.shape_keys() | self.window_keys(self.sliding_layers(period=4), usual | sliding)
        return keys | self.rope_keys(usual | full, "default")


class Phi3(Family):
    architecture = "phi3"
    partial_rope = True
    defaults: ClassVar[Json] = Family.defaults | {
        "rms_norm_eps": 1e-5,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }

    @property
    def rope(self) -> Json:
        rope = {"partial_rotary_factor": self.config.get("partial_rotary_factor", 1)} | super().rope
        is_old_name = rope_kind(rope) in ("su", "yarn")
        return rope | {"rope_type": "longrope"} if is_old_name else rope

    def has_weight(self, name: str) -> bool:
        return not name.endswith(".bias")

    def read_keys(self) -> Keys:
        rope, trained = self.rope, self.original_context(self.rope)
        keys = self.shape_keys() | self.rope_keys(rope, "longrope")
        keys["attention.sliding_window"] = self.size("sliding_window", 0)
        keys["rope.scaling.original_context_length"] = trained
        if rope_kind(rope) == "longrope":
            factor = rope.get("factor") or self.size("max_position_embeddings") / trained
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            keys["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        return keys

    def make_extra_tensors(self) -> dict[str, Floats]:
        if rope_kind(self.rope) != "longrope":
            return {}
        tensors = {}
        for kind in ("long", "short"):
            factors = np.array(self.rope[f"{kind}_factor"], np.float32)
            if factors.shape != (n_pairs := self.rope_width // 2,):
                raise ValueError(f"{kind}_factor must be a list of {n_pairs} numbers")
            tensors[f"rope_factors_{kind}.weight"] = factors
        return tensors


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


# The families, by config.json's `model_type`.
_FAMILIES: dict[str, Callable[[Json], Family]] = {
    "gpt2": Gpt2,
    "gpt_neox": GptNeox,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    **dict.fromkeys(Idefics3.model_types, Idefics3),
    "mistral3": mistral3,
    "ministral3": Ministral3,
    "smollm3": SmolLM3,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "olmoe": Olmoe,
    "gpt_oss": GptOss,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen4": Qwen4,
    "qwen4_text": Qwen4,
    "qwen4_exp": Qwen4Moe,
    "qwen4_exp_text": Qwen4Moe,
    "qwen4_moe": Qwen4Moe,
    "qwen4_moe_text": Qwen4Moe,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "inkling2_loop": Inkling2Loop,
    "inkling2_loop_text": Inkling2Loop,
}


def family_of(config: Json) -> Family:
    kind = str(config.get("model_type"))
    if kind not in _FAMILIES:
        raise EmberError(
            f"config.json has the unsupported model_type {kind!r} "
            f"(ember converts {', '.join(_FAMILIES)})"
        )
    return _FAMILIES[kind](config)

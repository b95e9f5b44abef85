"""Converting Gemma 2, 3 and 4. Of a multimodal checkpoint, the text model is taken."""

import math
from typing import Any, ClassVar

import numpy as np

from ember.convert.family import Family, Fixed, Keys, proportional_divisors, text_settings
from ember.formats.json_files import Json
from ember.plan.values import Floats

_MEDIA_PARTS = ("vision_", "audio_", "embed_vision", "embed_audio", "multi_modal_projector")
_FULL_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


class Gemma(Family):
    defaults: ClassVar[Json] = {
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
    }
    fixed: ClassVar[Fixed] = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False, "vision"),
    }

    def __init__(self, config: Json) -> None:
        super().__init__(text_settings(config))

    @property
    def sliding(self) -> list[bool]:
        return self.sliding_layers(self.size("sliding_window_pattern", 6))

    def rope_of(self, kind: str) -> Json:
        """`kind` is "full" or "sliding"."""
        key, usual = ("rope_theta", 1e6) if kind == "full" else ("rope_local_base_freq", 10_000)
        return {"rope_theta": self.config.get(key, usual)} | self.rope_by_kind(kind)

    def cap_key(self, key: str) -> Keys:
        """A cap's key, written even as 0: llama.cpp takes a missing cap to be the usual one."""
        return {key: float(self.config.get(key) or 0)}

    def gemma_keys(self) -> Keys:
        keys = self.shape_keys() | self.window_keys(self.sliding, self.rope_of("sliding"))
        return keys | self.cap_key("final_logit_softcapping")

    def score_divisors(self, layers_of_27b: int) -> tuple[float, float]:
        """Scores are divided by sqrt(n). Returns the n that readers assume, and the true n."""
        implied = self.head_dim
        if self.size("num_hidden_layers") == layers_of_27b:
            implied = self.size("hidden_size") // self.size("num_attention_heads")
        return implied, self.config.get("query_pre_attn_scalar", 256)

    def source_name(self, name: str) -> str | None:
        if name.removeprefix("model.").startswith(_MEDIA_PARTS):
            return None
        name = name.replace("language_model.", "")
        return super().source_name(f"{name}.weight" if name.endswith("layer_scalar") else name)


class Gemma2(Gemma):
    architecture = "gemma2"
    defaults: ClassVar[Json] = Gemma.defaults | {
        "num_hidden_layers": 26,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    fixed: ClassVar[Fixed] = {
        "hidden_activation": Gemma.fixed["hidden_activation"],
        "use_bidirectional_attention": (False,),
        "per_layer_config": ({},),
    }

    def read_keys(self) -> Keys:
        keys = self.shape_keys() | self.rope_keys(self.rope, "default")
        keys["attention.sliding_window"] = self.size("sliding_window")
        keys["attention.sliding_window_pattern"] = self.sliding_layers(period=2)
        implied, divisor = self.score_divisors(layers_of_27b=46)
        # A key of its own: folded into the queries' matrix, the scale would not reach an adapter.
        if divisor != implied:
            keys["attention.scale"] = 1 / math.sqrt(divisor)
        return (
            keys | self.cap_key("attn_logit_softcapping") | self.cap_key("final_logit_softcapping")
        )

    def adjust(self, name: str, values: Floats) -> Floats:
        return values + np.float32(1) if name.endswith("norm.weight") else values


class Gemma3(Gemma):
    architecture = "gemma3"
    defaults: ClassVar[Json] = Gemma.defaults | {"num_hidden_layers": 26, "sliding_window": 4096}
    fixed: ClassVar[Fixed] = Gemma.fixed | {"per_layer_config": ({},)}

    def read_keys(self) -> Keys:
        # GGUF has no key for the scale of the scores, so any departure goes into the query norm.
        implied, divisor = self.score_divisors(layers_of_27b=62)
        self._query_factor = math.sqrt(implied / divisor)
        return self.gemma_keys() | self.rope_keys(self.rope_of("full"), "default")

    def adjust(self, name: str, values: Floats) -> Floats:
        if name.endswith("norm.weight"):
            values = values + np.float32(1)
        return values * np.float32(self._query_factor) if ".attn_q_norm." in name else values


class Gemma4(Gemma):
    architecture = "gemma4"
    defaults: ClassVar[Json] = Gemma.defaults | {
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }

    @property
    def sliding(self) -> list[bool]:
        """transformers makes the last layer a full one, whatever the config says."""
        return [*super().sliding[:-1], False]

    def _has_own_values(self, layer: int) -> bool:
        return self.sliding[layer] or not self.config.get("attention_k_eq_v")

    def has_weight(self, name: str) -> bool:
        if ".attn_v." in name and not self._has_own_values(int(name.split(".")[1])):
            return False
        return super().has_weight(name)

    def required_weights(self) -> list[str]:
        n_unshared = len(self.sliding) - self.size("num_kv_shared_layers", 0)
        values = [f"blk.{i}.attn_v" for i in range(n_unshared) if self._has_own_values(i)]
        return super().required_weights() + values

    def rope_of(self, kind: str) -> Json:
        if kind == "full" and not self.config.get("rope_parameters"):
            return {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        return super().rope_of(kind)

    def _of_full_layers(self, key: str, older_value: Any) -> int:
        """Newer configs override a key layer by layer, where older ones had a `global_` key."""
        if "per_layer_config" not in self.config:
            return int(older_value or self.size(key))
        overrides = {int(i): own for i, own in (self.config["per_layer_config"] or {}).items()}
        if any(self.sliding[i] or own.keys() - _FULL_LAYER_KEYS for i, own in overrides.items()):
            raise self.unsupported("a per_layer_config beyond the head sizes of full layers")
        full = (i for i, sliding in enumerate(self.sliding) if not sliding)
        [value] = {overrides.get(i, {}).get(key, self.size(key)) for i in full}
        return int(value)

    @property
    def full_head_dim(self) -> int:
        return self._of_full_layers("head_dim", self.config.get("global_head_dim", 512))

    def read_keys(self) -> Keys:
        config = self.config
        n_layers, n_shared = self.size("num_hidden_layers"), self.size("num_kv_shared_layers", 0)
        ffn_size, doubled = self.size("intermediate_size"), config.get("use_double_wide_mlp")
        full_kv_heads = self._of_full_layers(
            "num_key_value_heads",
            config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"),
        )
        keys = self.gemma_keys()
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[f"{key}_swa"], keys[key] = self.head_dim, self.full_head_dim
        keys["attention.head_count_kv"] = [
            self.size("num_key_value_heads") if sliding else full_kv_heads
            for sliding in self.sliding
        ]
        keys["feed_forward_length"] = [
            ffn_size * (2 if doubled and i >= n_layers - n_shared else 1) for i in range(n_layers)
        ]
        keys["attention.shared_kv_layers"] = n_shared
        keys["embedding_length_per_layer_input"] = self.size("hidden_size_per_layer_input", 0)
        if config.get("enable_moe_block"):
            keys |= self.expert_keys("top_k_experts")
        return keys | self.rope_keys(self.rope_of("full"), "proportional")

    def source_name(self, name: str) -> str | None:
        name = name.replace("router.scale", "router.proj.scale")
        return super().source_name(name.replace("router.per_expert_", "experts.down_proj."))

    def make_extra_tensors(self) -> dict[str, Floats]:
        divisors = proportional_divisors(self.rope_of("full"), self.full_head_dim)
        return {"rope_freqs.weight": divisors}


class Gemma4Unified(Gemma4):
    """The 12B, whose text model is Gemma 4's without per-layer embeddings."""

    defaults: ClassVar[Json] = Gemma4.defaults | {
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    }

    def read_keys(self) -> Keys:
        return super().read_keys() | {"embedding_length_per_layer_input": 0}

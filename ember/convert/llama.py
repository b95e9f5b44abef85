"""Converting Llama, and the families that share its order of query and key rows."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.convert.family import Family, Keys, rope_kind, text_settings
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.plan.values import Floats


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
        # Mistral: llama.cpp has no window here, so stop where it would start to matter.
        length = self.size("max_position_embeddings")
        keys["context_length"] = min(length, self.size("sliding_window", length))
        if keys["context_length"] == 32_768:  # Else a file of Mistral 7B's sizes implies a window.
            keys["attention.sliding_window"] = 0
        return keys

    def make_extra_tensors(self) -> dict[str, Floats]:
        """Llama 3 slows its long wavelengths, keeps its short ones, and blends between."""
        rope = self.rope
        if rope_kind(rope) != "llama3":
            return {}
        exponents = np.arange(0, self.head_dim, 2) / self.head_dim
        turns = self.original_context(rope) / (math.tau * rope["rope_theta"] ** exponents)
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
        tied = config.get("tie_word_embeddings", False)
        super().__init__(text_settings(config | {"tie_word_embeddings": tied}))

    @staticmethod
    def is_vision(name: str) -> bool:
        return name.startswith(("model.vision_model.", "model.connector."))

    def source_name(self, name: str) -> str | None:
        if self.is_vision(name):
            return None
        return super().source_name(name.replace("text_model.", ""))


class MistralSmall3(Mistral):
    """The text side of a `mistral3` checkpoint whose text model is Mistral's."""

    architecture = "mistral3"

    def source_name(self, name: str) -> str | None:
        if name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
            return None
        return super().source_name(name.replace("language_model.", ""))


class Ministral3(MistralSmall3):
    defaults: ClassVar[Json] = Mistral.defaults | {
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16_384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def read_keys(self) -> Keys:
        rope, keys = self.rope, super().read_keys()
        keys["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
        keys["rope.scaling.original_context_length"] = self.original_context(rope)
        is_usual = rope.get("mscale") == rope.get("mscale_all_dim") == 1
        if is_usual and rope_kind(rope) == "yarn" and rope.get("attention_factor") is None:
            # This form, which is llama.cpp's for the family, makes YaRN's length exactly 1.
            keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "rope.scaling.attn_factor": 1.0}
        return keys


def mistral3(config: Json) -> Family:
    """The family of the text model in a multimodal `mistral3` checkpoint."""
    if not isinstance(text := config.get("text_config"), dict):
        raise EmberError("config.json has no 'text_config'")
    kinds = {"mistral": MistralSmall3, "ministral3": Ministral3}
    if (kind := str(text.get("model_type", "mistral"))) not in kinds:
        raise EmberError(f"config.json's text_config has the unsupported model_type {kind!r}")
    return kinds[kind](text_settings({"tie_word_embeddings": True} | config))


class SmolLM3(Llama):
    architecture = "smollm3"
    defaults: ClassVar[Json] = Llama.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def read_keys(self) -> Keys:
        if any(self.sliding_layers(period=1)):
            raise self.unsupported("layer_types with sliding_attention")
        layers = range(1, self.size("num_hidden_layers") + 1)
        interval = self.size("no_rope_layer_interval", 4)
        turns = self.config.get("no_rope_layers") or [i % interval for i in layers]
        if len(turns) < len(layers):
            raise ValueError(f"no_rope_layers has {len(turns)} entries")
        keys = self.shape_keys() | self.rope_keys(self.rope, "llama3")
        keys["attention.rope_pattern"] = [bool(each) for each in turns[: len(layers)]]
        return keys

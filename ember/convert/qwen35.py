"""Converting Qwen3.5's text model, with its recurrent layers."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.convert.family import Family, Fixed, Keys, text_settings
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.plan.values import Floats


class Qwen35(Family):
    architecture = "qwen35"
    partial_rope = True
    defaults: ClassVar[Json] = Family.defaults | {
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    fixed: ClassVar[Fixed] = Family.fixed | {"attn_output_gate": (True,)}

    def __init__(self, config: Json) -> None:
        super().__init__(text_settings(config))

    @property
    def rope(self) -> Json:
        return {"partial_rotary_factor": self.config["partial_rotary_factor"]} | super().rope

    def _recurrent_layers(self) -> list[bool]:
        n_layers = self.size("num_hidden_layers")
        if (kinds := self.config.get("layer_types")) is None:
            return [(i + 1) % self.size("full_attention_interval") != 0 for i in range(n_layers)]
        return self.layers_of(kinds, "linear_attention")

    @property
    def _linear_heads(self) -> tuple[int, int, int]:
        """The key heads, the value heads, and the size of a head."""
        names = "num_key_heads", "num_value_heads", "key_head_dim"
        n_keys, n_heads, size = (self.size(f"linear_{name}") for name in names)
        return n_keys, n_heads, size

    def read_keys(self) -> Keys:
        (n_keys, n_heads, size), recurrent = self._linear_heads, self._recurrent_layers()
        if self.size("linear_value_head_dim") != size:
            raise self.unsupported("a linear_value_head_dim other than linear_key_head_dim")
        if n_heads % n_keys:
            raise ValueError(f"{n_heads} linear value heads cannot share {n_keys} key heads")
        in_turn = [len(range(first, self.rope_width // 2, 3)) for first in range(3)]
        sections = [int(count) for count in self.rope.get("mrope_section", in_turn)]
        return super().read_keys() | {
            "rope.dimension_sections": [*sections, 0, 0, 0, 0][:4],
            "attention.recurrent_layers": recurrent,
            # The interval is for versions of llama.cpp that do not read the list.
            "full_attention_interval": [*recurrent, False].index(False) + 1,
            "ssm.conv_kernel": self.size("linear_conv_kernel_dim"),
            "ssm.state_size": size,
            "ssm.group_count": n_keys,
            "ssm.time_step_rank": n_heads,
            "ssm.inner_size": n_heads * size,
        }

    def source_name(self, name: str) -> str | None:
        """Drops the vision tower, and the layer that drafts tokens."""
        name = name.replace("language_model.", "")
        if name.removeprefix("model.").startswith(("visual.", "mtp.")):
            return None
        return super().source_name(name.replace(".dt_bias", ".dt_proj.bias"))

    def has_weight(self, name: str) -> bool:
        return name.endswith(".ssm_dt.bias") or super().has_weight(name)

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """Value heads go from [key head, its value heads] to the transpose of that."""
        n_keys, n_heads, size = self._linear_heads
        kind = name.removesuffix(".weight").split(".", 2)[-1]
        # The axis of the value heads, how many values come before them, and how many each has.
        places = {
            **dict.fromkeys(("attn_qkv", "ssm_conv1d"), (0, 2 * n_keys * size, size)),
            **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt.bias"), (0, 0, 1)),
            "attn_gate": (0, 0, size),
            "ssm_out": (-1, 0, size),
        }
        if kind not in places:
            return stored
        axis, first, each = places[kind]
        if stored.shape[axis] != first + n_heads * each:
            raise EmberError(
                f"{name} has shape {stored.shape}, which config.json's heads do not fit"
            )
        order = np.arange(n_heads * each).reshape(n_keys, -1, each).swapaxes(0, 1).ravel()
        moved: NDArray[Any] = stored.take(np.concatenate([np.arange(first), first + order]), axis)
        return moved.reshape(len(moved), -1) if kind == "ssm_conv1d" else moved

    def adjust(self, name: str, values: Floats) -> Floats:
        if name.endswith(".ssm_a"):
            rate: Floats = -np.exp(values, dtype=np.float64).astype(np.float32)
            return rate
        is_stored_less_one = name.endswith("norm.weight") and ".ssm_norm." not in name
        return values + 1 if is_stored_less_one else values


class Qwen35Moe(Qwen35):
    """transformers always divides the chosen experts' weights by their sum here."""

    architecture = "qwen35moe"
    defaults: ClassVar[Json] = Qwen35.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }

    def read_keys(self) -> Keys:
        keys = super().read_keys() | self.expert_keys("num_experts_per_tok")
        del keys["feed_forward_length"]
        shared = self.size("shared_expert_intermediate_size")
        return keys | {"expert_shared_feed_forward_length": shared}

"""Converting LFM2, its mixture, and LFM3."""

from typing import Any, ClassVar

from numpy.typing import NDArray

from ember.convert.family import Family, Fixed, Keys, proportional_divisors
from ember.convert.mixtures import Mixture
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.models.config import MAX_LAYERS
from ember.plan.values import Floats


class Lfm(Family):
    """Each layer has a short convolution or attention."""

    eps_key = "norm_eps"
    defaults: ClassVar[Json] = {
        "tie_word_embeddings": True,
        "hidden_size": 2048,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
    }
    fixed: ClassVar[Fixed] = {
        "conv_bias": (False,),
        "use_bidirectional_attention": (False,),
        "per_layer_config": ({},),
    }
    aliases: ClassVar[dict[str, str]] = {"tie_embedding": "tie_word_embeddings"}

    @property
    def layers(self) -> range:
        if (count := self.size("num_hidden_layers")) > MAX_LAYERS:
            raise self.unsupported(f"{count} layers")
        return range(count)

    def layer_types(self) -> list[str]:
        return list(self.config["layer_types"])

    def shape_keys(self) -> Keys:
        for name in self.config.get("architectures") or ():
            if not name.endswith("ForCausalLM"):  # The encoders have the same model_type.
                raise EmberError(f"config.json is of {name!r:.80}: ember runs only causal models")
        keys, n_heads = super().shape_keys(), self.size("num_attention_heads")
        n_kv_heads = self.size("num_key_value_heads", n_heads)
        keys["attention.head_count_kv"] = [0 if x else n_kv_heads for x in self.convolutions()]
        return keys | {"shortconv.l_cache": self.size("conv_L_cache")}

    def convolutions(self) -> list[bool]:
        return self.layers_of(self.layer_types(), "conv")

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.reshape(len(stored), -1) if ".shortconv.conv." in name else stored

    def has_weight(self, name: str) -> bool:
        return not name.endswith(".bias")


class Lfm2(Lfm):
    architecture = "lfm2"
    last_norm = "token_embd_norm"
    defaults: ClassVar[Json] = Lfm.defaults | {
        "hidden_size": 2560,
        "intermediate_size": 12_288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }
    aliases: ClassVar[dict[str, str]] = Lfm.aliases | {"block_ff_dim": "intermediate_size"}

    def layer_types(self) -> list[str]:
        if self.config.get("layer_types") is not None:
            return super().layer_types()
        layers, listed = self.layers, self.config.get("full_attn_idxs")
        return ["full_attention" if listed is None or i in listed else "conv" for i in layers]

    def read_keys(self) -> Keys:
        width = self.size("intermediate_size")
        if self.config["block_auto_adjust_ff_dim"]:
            width = 2 * width // 3
            if (multiplier := self.config["block_ffn_dim_multiplier"]) is not None:
                width = int(float(multiplier) * width)
                width += -width % self.size("block_multiple_of")
        if not 0 < width < 2**31:
            raise ValueError(f"the MLP's width comes to {width}")
        return super().read_keys() | {"feed_forward_length": width}


class Lfm2Moe(Lfm, Mixture):
    architecture = "lfm2moe"
    last_norm = "token_embd_norm"
    normalizes_weights = True
    aliases: ClassVar[dict[str, str]] = Lfm.aliases | Mixture.aliases
    defaults: ClassVar[Json] = Lfm.defaults | {
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1,
        "use_expert_bias": True,
    }

    def read_keys(self) -> Keys:
        if not (scale := float(self.config["routed_scaling_factor"])) > 0:
            raise self.unsupported(f"routed_scaling_factor = {scale:g}")
        return super().read_keys() | {
            "leading_dense_block_count": self.size("num_dense_layers"),
            "expert_gating_func": 2,  # the sigmoid
            "expert_weights_scale": scale,
        }

    def source_name(self, name: str) -> str | None:
        return super().source_name(f"{name}.bias" if name.endswith(".expert_bias") else name)

    def _biases(self) -> list[str]:
        layers = self.expert_layers if self.config["use_expert_bias"] else ()
        return [f"blk.{layer}.exp_probs_b.bias" for layer in layers]

    def has_weight(self, name: str) -> bool:
        return super().has_weight(name) or name in self._biases()

    def required_weights(self) -> list[str]:
        return [*super().required_weights(), *self._biases()]


class Lfm3(Lfm):
    architecture = "lfm3"
    defaults: ClassVar[Json] = Lfm.defaults | {
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    }
    fixed: ClassVar[Fixed] = Lfm.fixed | {"rope_scaling": (), "partial_rotary_factor": (1,)}
    aliases: ClassVar[dict[str, str]] = {"rms_norm_eps": "norm_eps"}

    def layer_types(self) -> list[str]:
        if self.config.get("layer_types") is not None:
            return super().layer_types()
        usual = "sliding_attention", "conv", "full_attention", "conv"
        return [usual[layer % 4] if layer else "conv" for layer in self.layers]

    def convolutions(self) -> list[bool]:
        kinds = [kind.replace("sliding_", "full_") for kind in self.layer_types()]
        return self.layers_of(kinds, "conv")

    def rope_of(self, kind: str) -> Json:
        if self.config.get("rope_parameters") is not None:
            return {"rope_theta": self.config["rope_theta"]} | self.rope_by_kind(kind)
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6}
        return full if kind == "full" else {"rope_theta": 1e4}

    def read_keys(self) -> Keys:
        keys = self.shape_keys() | self.rope_keys(self.rope_of("full"), "proportional")
        sliding = [kind == "sliding_attention" for kind in self.layer_types()]
        if not any(sliding):
            return keys | {"attention.sliding_window_pattern": sliding}
        return keys | self.window_keys(sliding, self.rope_of("sliding"))

    def make_extra_tensors(self) -> dict[str, Floats]:
        return {"rope_freqs.weight": proportional_divisors(self.rope_of("full"), self.head_dim)}

    def _optional(self) -> dict[str, bool]:
        """The tensors that the config may switch off, and whether they are on."""
        has_norms, found = bool(self.config["use_sandwich_norm"]), {}
        for layer, is_convolution in enumerate(self.convolutions()):
            found[f"blk.{layer}.post_attention_norm"] = has_norms
            found[f"blk.{layer}.post_ffw_norm"] = has_norms
            has_gate = self.config["use_attention_gate"] and not is_convolution
            found[f"blk.{layer}.attn_gate"] = bool(has_gate)
        return found

    def has_weight(self, name: str) -> bool:
        return Family.has_weight(self, name) and self._optional().get(name.rpartition(".")[0], True)

    def required_weights(self) -> list[str]:
        return [*super().required_weights(), *(k for k, on in self._optional().items() if on)]

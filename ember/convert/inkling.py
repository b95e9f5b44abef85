"""The settings of Inkling-2-Mini. Its tensors are found by inkling_tensors.py."""

from typing import ClassVar

from ember.convert.family import Family, Fixed, Keys, text_settings
from ember.formats.json_files import Json

_ALIASES = {
    "sliding_window": "sliding_window_size",
    "num_local_experts": "n_routed_experts",
    "sconv_kernel_size": "conv_kernel_size",
    "model_max_length": "max_position_embeddings",
    "intermediate_size": "moe_intermediate_size",
    "routed_scaling_factor": "route_scale",
}
#: From each key of `loop_config` to the key beside it that it overrules.
_LOOP = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
    "is_varloop": "is_varloop",
}
#: By GGUF key: config.json's key, and what transformers assumes without it.
_SETTINGS: dict[str, tuple[str, float]] = {
    "block_count": ("num_hidden_layers", 24),
    "context_length": ("max_position_embeddings", 1_048_576),
    "embedding_length": ("hidden_size", 2304),
    "vocab_size_unpadded": ("unpadded_vocab_size", 200_058),
    "final_logit_softcapping": ("final_logit_softcapping", 30.0),
    "attention.head_count": ("num_attention_heads", 24),
    "attention.key_length": ("head_dim", 128),
    "attention.value_length": ("head_dim", 128),
    "attention.key_length_swa": ("swa_head_dim", 128),
    "attention.value_length_swa": ("swa_head_dim", 128),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", 1e-6),
    "attention.sliding_window": ("sliding_window_size", 1024),
    "attention.relative_length": ("d_rel", 16),
    "attention.relative_extent": ("rel_extent", 1024),
    "attention.relative_clip": ("rel_l2_clip_threshold", 8.0),
    "attention.qk_clip": ("qk_l2_clip_threshold", 22.627416997969522),
    "attention.log_scale_floor": ("log_scaling_n_floor", 8192),
    "attention.log_scale_alpha": ("log_scaling_alpha", 0.1),
    "attn_res.block_size": ("n_layers_per_attn_res_block", 6),
    "shortconv.l_cache": ("conv_kernel_size", 4),
    "expert_count": ("n_routed_experts", 128),
    "expert_feed_forward_length": ("moe_intermediate_size", 1152),
    "expert_weights_scale": ("route_scale", 8.0),
    "activation.situ_beta": ("mlp_gate_softcap", 4.0),
    "activation.situ_linear_beta": ("mlp_up_softcap", 25.0),
    "loop.start": ("loop_layer_index_start", 6),
    "loop.end": ("loop_layer_index_end", 18),
    "loop.count": ("loop_num_passes", 3),
    "loop.gate_rank": ("loop_gate_rank", 64),
}
# A GGUF file reads 0 for these as "none", where transformers would multiply or divide by it.
_POSITIVE = "route_scale", "final_logit_softcapping"


class Inkling2Loop(Family):
    architecture = "inkling2_loop"
    n_experts_key = "n_routed_experts"
    defaults: ClassVar[Json] = dict(_SETTINGS.values()) | {
        "num_key_value_heads": 8,
        "swa_num_attention_heads": 24,
        "swa_num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "eos_token_id": 200_006,
    }
    fixed: ClassVar[Fixed] = Family.fixed | {
        "scoring_func": ("sigmoid",),
        "tie_word_embeddings": (False,),
        "q_bias": (False,),
        "o_bias": (False,),
        "n_shared_experts": (0,),
        "use_value_norm_no_gamma": (True,),
        "attn_res_normalize_values": (True,),
    }

    def __init__(self, config: Json) -> None:
        config = text_settings(config)
        config = {own: config[key] for key, own in _ALIASES.items() if key in config} | config
        loop = config.get("loop_config") or {}
        if not isinstance(loop, dict) or loop.keys() - _LOOP.keys():
            raise self.unsupported(f"loop_config = {loop!r:.200}")
        super().__init__(config | {_LOOP[key]: value for key, value in loop.items()})

    @property
    def loop(self) -> range:
        return range(self.size("loop_layer_index_start"), self.size("loop_layer_index_end"))

    @property
    def sliding(self) -> list[bool]:
        if kinds := self.config.get("layer_types"):
            kinds = ["full_attention" if kind == "hybrid" else kind for kind in kinds]
            return self.layers_of(kinds, "hybrid_sliding")
        if (local := self.config.get("local_layer_ids")) is not None:
            return [layer in local for layer in range(self.size("num_hidden_layers"))]
        return self.sliding_layers(period=6)

    def read_keys(self) -> Keys:
        loop, block = self.loop, self.size("n_layers_per_attn_res_block")
        is_inside = 0 < loop.start < loop.stop <= self.size("num_hidden_layers")
        if not is_inside or loop.start % block or loop.stop % block:
            raise self.unsupported(f"a loop from {loop.start} to {loop.stop} in blocks of {block}")
        if self.size("swa_num_attention_heads") != self.size("num_attention_heads"):
            raise self.unsupported("swa_num_attention_heads other than num_attention_heads")
        for key in _POSITIVE:
            if not self.config[key] > 0:
                raise self.unsupported(f"{key} = {self.config[key]}")
        keys: Keys = {
            own: self.size(key) if type(usual) is int else float(self.config[key])
            for own, (key, usual) in _SETTINGS.items()
        }
        kv_heads = [self.size(f"{'swa_' * each}num_key_value_heads") for each in self.sliding]
        # llama.cpp takes a single pass only from a model that was trained for any count.
        is_varying = self.config.get("is_varloop", self.size("loop_num_passes") == 1)
        return (keys | self.expert_keys("num_experts_per_tok")) | {
            "attention.head_count_kv": kv_heads,
            "attention.sliding_window_pattern": self.sliding,
            "rope.dimension_count": 0,
            "loop.varying": bool(is_varying),
        }

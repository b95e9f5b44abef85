"""Converting the families whose every MLP is a mixture of experts."""

from typing import ClassVar

from ember.convert.family import Family, Fixed, Keys
from ember.convert.llama import Mistral
from ember.formats.json_files import Json


class Mixture(Family):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}
    #: Whether the chosen experts' weights are divided by their sum, which GGUF's architecture
    #: fixes. It is None for a family that ignores config.json's `norm_topk_prob`.
    normalizes_weights: ClassVar[bool | None] = None

    def read_keys(self) -> Keys:
        if self.normalizes_weights not in (None, stated := bool(self.config.get("norm_topk_prob"))):
            raise self.unsupported(f"norm_topk_prob = {stated} in {self.architecture}")
        return super().read_keys() | self.expert_keys("num_experts_per_tok")


class Mixtral(Mixture, Mistral):
    expert_size_key = "intermediate_size"
    defaults: ClassVar[Json] = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }


class Qwen3Moe(Mixture):
    architecture = "qwen3moe"
    normalizes_weights = True
    defaults: ClassVar[Json] = Family.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    fixed: ClassVar[Fixed] = Family.fixed | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}


class Olmoe(Mixture):
    architecture = "olmoe"
    expert_size_key = "intermediate_size"
    normalizes_weights = False
    defaults: ClassVar[Json] = Family.defaults | {
        "rms_norm_eps": 1e-5,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "num_experts": 64,
        "num_experts_per_tok": 8,
    }
    fixed: ClassVar[Fixed] = Family.fixed | {"clip_qkv": (), "sliding_window": ()}


class GptOss(Mixture):
    architecture = "gpt-oss"
    expert_size_key = "intermediate_size"
    interleaved_experts = True
    defaults: ClassVar[Json] = Family.defaults | {
        "rms_norm_eps": 1e-5,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }
    fixed: ClassVar[Fixed] = Family.fixed | {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}

    def __init__(self, config: Json) -> None:
        quantization = config.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4":
            self.mxfp4_experts, config = True, config | {"quantization_config": None}
        if not (config.get("rope_scaling") or config.get("rope_parameters")):
            yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
            config = config | {"rope_parameters": yarn | {"truncate": False}}
        super().__init__(config)

    def read_keys(self) -> Keys:
        if self.mxfp4_experts and (self.size("hidden_size") % 32 or self.expert_size % 32):
            raise self.unsupported("MXFP4 for rows that are not a multiple of 32 long")
        return super().read_keys() | {
            "attention.sliding_window": self.size("sliding_window"),
            "attention.sliding_window_pattern": self.sliding_layers(period=2),
        }

    def source_name(self, name: str) -> str | None:
        return super().source_name(f"{name}.weight" if name.endswith(".sinks") else name)

    def has_weight(self, name: str) -> bool:
        return name.endswith("ffn_gate_inp.bias") or super().has_weight(name)

    def required_weights(self) -> list[str]:
        layers = range(self.size("num_hidden_layers"))
        return [*super().required_weights(), *(f"blk.{i}.attn_sinks" for i in layers)]

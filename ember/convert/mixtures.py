"""Converting the families whose every MLP is a mixture of experts."""

from typing import ClassVar

from ember.convert.family import Family, Keys
from ember.formats.json_files import Json


class Mixture(Family):
    #: Whether the chosen weights are divided by their sum. In GGUF, the architecture fixes that.
    normalized: ClassVar[bool]

    def __init__(self, config: Json) -> None:
        alias = (
            {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}
        )
        super().__init__(config | alias)

    def read_keys(self) -> Keys:
        if bool(self.config.get("norm_topk_prob")) != self.normalized:
            raise self.unsupported(f"norm_topk_prob = {not self.normalized} in {self.architecture}")
        return super().read_keys() | self.expert_keys("num_experts_per_tok")


class Qwen3Moe(Mixture):
    architecture = "qwen3moe"
    normalized = True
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
    fixed: ClassVar[dict[str, tuple[object, ...]]] = Family.fixed | {
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }


class Olmoe(Mixture):
    architecture = "olmoe"
    normalized = False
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
    fixed: ClassVar[dict[str, tuple[object, ...]]] = Family.fixed | {
        "clip_qkv": (),
        "sliding_window": (),
    }

    @property
    def expert_size(self) -> int:
        return self.size("intermediate_size")

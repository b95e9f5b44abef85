"""Converting Qwen4's text model: Qwen3.5's, with hyper-connections, an indexer and n-grams."""

import re
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.convert.family import Fixed, Keys
from ember.convert.qwen35 import Qwen35, Qwen35Moe
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.plan.values import Floats

_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_INDEXER = re.compile(r"model\.layers\.(\d+)\.self_attn\.indexer\.index_qk_proj\.weight")


class Qwen4(Qwen35):
    """The dense model. llama.cpp runs only the mixture."""

    architecture = "qwen4exp"
    last_norm = "output_hc_norm"
    defaults: ClassVar[Json] = Qwen35Moe.defaults | {
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
    fixed: ClassVar[Fixed] = Qwen35.fixed | {
        "output_gate_type": ("sigmoid", "silu"),
        "indexer_kv_heads": (1,),
        "norm_topk_prob": (True,),
    }

    def layers_of(self, kinds: list[str], own: str) -> list[bool]:
        """transformers gives the published "full_attention" another name as it saves a config."""
        return super().layers_of([x.replace("indexed_", "full_") for x in kinds], own)

    def read_keys(self) -> Keys:
        ratio = self.size("indexer_compress_ratio")
        is_silu = self.config.get("output_gate_type") != "sigmoid"
        return super().read_keys() | {
            "hyper_connection.count": self.size("hc_count"),
            "hyper_connection.low_rank": self.size("hc_lowrank"),
            "attention.indexer.head_count": self.size("indexer_n_heads"),
            "attention.indexer.key_length": self.size("indexer_head_dim"),
            "attention.indexer.top_k": self.size("indexer_budget"),
            "attention.compress_ratios": [0 if x else ratio for x in self._recurrent_layers()],
            **({"ssm.output_gate": "silu"} if is_silu else {}),  # llama.cpp has no such key.
        }

    def assembles(self, source: str) -> bool:
        return source.endswith(".index_qk_proj.weight") or ".ple_embedding." in source

    def assemble(self, arrays: dict[str, NDArray[Any]]) -> dict[str, list[NDArray[Any]]]:
        tensors, size = {}, self.size("indexer_head_dim")
        shape = (self.size("indexer_n_heads") + 1) * size, self.size("hidden_size")
        for source, array in arrays.items():
            if not (found := _INDEXER.fullmatch(source)) or array.shape != shape:
                raise EmberError(f"tensor {source!r} has no place in config.json's model")
            for name, half in zip("qk", np.split(array, [-size]), strict=True):
                tensors[f"blk.{int(found[1])}.indexer.{name}_proj.weight"] = [half]
        return tensors

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        are_taps = name.endswith(".ple_conv1d.weight")
        return stored.reshape(len(stored), -1) if are_taps else super().arrange(name, stored)

    def adjust(self, name: str, values: Floats) -> Floats:
        return values + 1 if ".ple_norm_" in name else super().adjust(name, values)


class Qwen4Moe(Qwen4, Qwen35Moe):
    defaults: ClassVar[Json] = Qwen4.defaults | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "indexer_n_heads": 4,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
    }

    def __init__(self, config: Json) -> None:
        text = config.get("text_config")
        #: The hash reads the text model's own, whatever an outer config has.
        self._eos = (text if isinstance(text, dict) else config).get("eos_token_id")
        super().__init__(config)

    def read_keys(self) -> Keys:
        if not (layers := sorted(set(self.config.get("ple_layer_ids") or ()))):
            return super().read_keys()
        if len(layers) > 1:
            raise self.unsupported(f"n-gram tables in several layers, ple_layer_ids = {layers}")
        eos, *_ = self._eos if isinstance(self._eos, list) else [self._eos]
        if type(eos) is not int or eos < 0:
            raise ValueError(f"the n-gram table needs an eos_token_id, which is {self._eos!r}")
        order, heads = self.size("ngram_size"), self.size("heads_per_ngram")
        width = self.size("ple_embed_dim", self.size("hidden_size"))
        return super().read_keys() | {
            "embedding_length_per_layer_input": width // ((order - 1) * heads),
            "ple.layers": [layers[0] - 1],
            "ple.ngram_size": order,
            "ple.heads_per_ngram": heads,
            "ple.conv_kernel": self.size("ple_conv_kernel_size"),
            "ple.eos_token_id": eos,
        }

    def assemble(self, arrays: dict[str, NDArray[Any]]) -> dict[str, list[NDArray[Any]]]:
        """The hash's constants become keys, since no tensor of GGUF's would hold them exactly."""
        if not (layers := self.config.get("ple_layer_ids")):
            return super().assemble(arrays)
        rest, start = dict(arrays), f"model.layers.{layers[0] - 1}.ple.ple_embedding."

        def taken(name: str) -> NDArray[Any]:
            if start + name not in rest:
                raise EmberError(f"the checkpoint has no tensor {start + name!r}")
            return rest.pop(start + name)

        for name, key in _HASH_KEYS.items():
            if (values := taken(name)).dtype != np.int64 or values.ndim != 1:
                raise EmberError(f"tensor {start + name!r} must be a vector of the type I64")
            self.keys[key] = values.astype(np.uint64)
        n_shards = sum(name.startswith(f"{start}ngram_embedding.shard_") for name in rest)
        names = [f"shard_{number}.weight" for number in range(n_shards)] or ["weight"]
        table = [taken(f"ngram_embedding.{name}") for name in names]
        if n_shards not in (0, wanted := self.config.get("split_ngram_parts", 512)):
            raise EmberError(f"the checkpoint has {n_shards} of the n-gram table's {wanted} shards")
        if {part.shape[1:] for part in table} != {(self.keys["embedding_length_per_layer_input"],)}:
            raise EmberError("the n-gram table's rows are not as wide as config.json implies")
        return super().assemble(rest) | {"per_layer_token_embd.weight": table}

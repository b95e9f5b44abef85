"""What the converter must know of a family: its keys, and the changes that its weights need."""

import math
import re
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.plan.values import Floats

Keys = dict[str, int | float | str | list[int] | list[bool] | list[float] | NDArray[Any]]
Fixed = dict[str, tuple[object, ...]]

_ATTENTION_BIAS = re.compile(r"\.attn_(q|k|v|output)\.bias$")
_FIXED_FOR_ALL: Fixed = {"quantization_config": (), "is_causal": (True,)}


def rope_kind(rope: Json) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def proportional_divisors(rope: Json, head_dim: int) -> Floats:
    """That kind of RoPE turns only a head's first pairs. A huge divisor holds the others still."""
    divisors = np.ones(head_dim // 2, np.float32)
    if rope_kind(rope) == "proportional":
        divisors *= rope.get("factor", 1)
        divisors[int(rope.get("partial_rotary_factor", 1) * head_dim // 2) :] = 1e30
    return divisors


def text_settings(config: Json) -> Json:
    """The text model's settings: any `text_config`, and the few outer keys that govern it."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    outer = ("tie_word_embeddings", "quantization_config", "eos_token_id")
    return text | {key: config[key] for key in outer if config.get(key) is not None}


class Family:
    """What the RoPE families share. Settings that GGUF cannot express are refused by name."""

    architecture: ClassVar[str]
    #: The GGUF name of the norm before the output head.
    last_norm: ClassVar[str] = "output_norm"
    #: Whether RoPE may turn only a part of each head.
    partial_rope: ClassVar[bool] = False
    #: Whether experts have biases, are stored as [in, out], and alternate gate and up outputs.
    interleaved_experts: ClassVar[bool] = False
    #: Whether the checkpoint holds the experts' matrices as MXFP4 blocks and their scales.
    mxfp4_experts = False
    #: config.json's keys for the norms' epsilon, the number of experts, and an expert's width.
    eps_key: ClassVar[str] = "rms_norm_eps"
    n_experts_key: ClassVar[str] = "num_experts"
    expert_size_key: ClassVar[str] = "moe_intermediate_size"
    #: From another name for a key to the name that is read here. Given both, the other name wins.
    aliases: ClassVar[dict[str, str]] = {}
    #: What transformers assumes for a key that config.json leaves out.
    defaults: ClassVar[Json] = {
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    #: Keys that may be absent, but otherwise must have one of these values.
    fixed: ClassVar[Fixed] = {
        "hidden_act": ("silu", "swish"),
        "use_sliding_window": (False,),
        "per_layer_config": ({},),
    }

    def __init__(self, config: Json) -> None:
        aliased = {own: config[other] for other, own in self.aliases.items() if other in config}
        self.config = self.defaults | config | aliased
        for key, allowed in (self.fixed | _FIXED_FOR_ALL).items():
            if self.config.get(key) not in (None, *allowed):
                raise self.unsupported(f"{key} = {self.config[key]!r:.200}")
        try:
            self.keys = self.read_keys()
            self.extra_tensors = self.make_extra_tensors()
        except KeyError as error:
            raise EmberError(f"config.json has no {error}") from error
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise EmberError(f"config.json has a value of the wrong kind: {error}") from error

    def unsupported(self, feature: str) -> EmberError:
        return EmberError(f"config.json asks for {feature}, which ember does not implement")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.config[key] if default is None else self.config.get(key) or default
        if type(value) is not int or not 0 <= value < 2**31:
            raise ValueError(f"{key} is {value!r}")
        return value

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def rope(self) -> Json:
        """RoPE's settings, from either of the layouts that transformers has used."""
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return {"rope_theta": self.config.get("rope_theta", 10_000)} | rope

    @property
    def rope_width(self) -> int:
        """How many values of each head RoPE turns."""
        if not self.partial_rope:
            return self.head_dim
        width = int(self.head_dim * self.rope["partial_rotary_factor"])
        if width % 2 or not 0 < width <= self.head_dim:
            raise self.unsupported(f"RoPE on {width} of a head's {self.head_dim} values")
        return width

    def sliding_layers(self, period: int) -> list[bool]:
        """Which layers slide, by `layer_types`. Without it, all but the last of each period."""
        n_layers = self.size("num_hidden_layers")
        if not (kinds := self.config.get("layer_types")):
            return [(layer + 1) % period != 0 for layer in range(n_layers)]
        return self.layers_of(kinds, "sliding_attention")

    def layers_of(self, kinds: list[str], own: str) -> list[bool]:
        """Which entries of `layer_types` are `own`. All the others must be full attention."""
        if others := set(kinds) - {own, "full_attention"}:
            raise self.unsupported(f"layer_types with {min(others)}")
        if len(kinds) != self.size("num_hidden_layers"):
            raise ValueError(f"layer_types has {len(kinds)} entries")
        return [kind == own for kind in kinds]

    def rope_by_kind(self, kind: str) -> Json:
        """What `rope_parameters` says of the "full" or the "sliding" layers."""
        by_kind = self.config.get("rope_parameters") or {}
        if by_kind.keys() - {"full_attention", "sliding_attention"}:
            raise self.unsupported("rope_parameters that are not listed by kind of layer")
        own: Json = by_kind.get(f"{kind}_attention") or {}
        if kind == "full" and (scaling := self.config.get("rope_scaling")):
            own = own | scaling | {"rope_type": rope_kind(scaling)}
        return own

    def window_keys(self, sliding: list[bool], rope: Json) -> Keys:
        """The GGUF keys of the sliding layers: which they are, their window and their `rope`."""
        keys = self.rope_keys(rope, "default")
        if "rope.scaling.type" in keys:
            raise self.unsupported("RoPE scaling on sliding layers")
        return {
            "attention.sliding_window": self.size("sliding_window"),
            "attention.sliding_window_pattern": sliding,
            "rope.freq_base_swa": keys["rope.freq_base"],
        }

    def rope_keys(self, rope: Json, by_tensor: str) -> Keys:
        """The GGUF keys of RoPE. The scaling of the kind `by_tensor` has none: it is a tensor."""
        kind = rope_kind(rope)
        if any(isinstance(value, dict) for value in rope.values()):
            raise self.unsupported("RoPE settings that differ between kinds of layer")
        if kind not in ("default", "linear", "yarn", by_tensor):
            raise self.unsupported(f"{kind} RoPE scaling")
        share = rope.get("partial_rotary_factor", self.config.get("partial_rotary_factor"))
        if share not in (None, 1) and kind != "proportional" and not self.partial_rope:
            raise self.unsupported(f"partial RoPE in {self.architecture}")
        keys: Keys = {"rope.freq_base": float(rope["rope_theta"])}
        if kind == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        return keys | self._yarn_keys(rope) if kind == "yarn" else keys

    def original_context(self, rope: Json) -> int:
        """The context that the model was trained on before its RoPE was scaled."""
        key = "original_max_position_embeddings"
        return self.size(key, rope.get(key) or self.size("max_position_embeddings"))

    def _yarn_keys(self, rope: Json) -> Keys:
        trained = self.original_context(rope)
        factor = float(rope["factor"] or self.size("max_position_embeddings") / trained)
        keys: Keys = {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": trained,
            "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
            "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
            "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
        }
        growth = 0.1 * math.log(max(factor, 1))
        length = 1 + growth
        if rope.get("attention_factor") is not None:
            length = float(rope["attention_factor"])
        elif rope.get("mscale") and rope.get("mscale_all_dim"):
            length = (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
        # The key is a multiple of YaRN's usual length, the one form that llama.cpp always obeys.
        return keys | {"rope.scaling.attn_factor": length / (1 + growth)}

    def shape_keys(self) -> Keys:
        n_heads = self.size("num_attention_heads")
        return {
            "block_count": self.size("num_hidden_layers"),
            "context_length": self.size("max_position_embeddings"),
            "embedding_length": self.size("hidden_size"),
            "feed_forward_length": self.size("intermediate_size"),
            "attention.head_count": n_heads,
            "attention.head_count_kv": self.size("num_key_value_heads", n_heads),
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(self.config[self.eps_key]),
            "rope.dimension_count": self.rope_width,
        }

    @property
    def n_experts(self) -> int:
        return self.size(self.n_experts_key)

    @property
    def expert_size(self) -> int:
        return self.size(self.expert_size_key)

    @property
    def expert_layers(self) -> range:
        """The layers that have experts, once `keys` is set."""
        if "expert_count" not in self.keys:
            return range(0)
        first = self.keys.get("leading_dense_block_count", 0)
        assert isinstance(first, int)
        return range(first, self.size("num_hidden_layers"))

    def expert_keys(self, used_key: str) -> Keys:
        """`used_key` is the config's name for how many experts a token uses."""
        if not 0 < self.size(used_key) <= self.n_experts:
            raise ValueError(f"{used_key} is {self.size(used_key)}, of {self.n_experts} experts")
        return {
            "expert_count": self.n_experts,
            "expert_used_count": self.size(used_key),
            "expert_feed_forward_length": self.expert_size,
        }

    def read_keys(self) -> Keys:
        return self.shape_keys() | self.rope_keys(self.rope, "default")

    def make_extra_tensors(self) -> dict[str, Floats]:
        return {}

    def source_name(self, name: str) -> str | None:
        """A checkpoint's tensor name as the `gguf` package knows it. None drops the tensor."""
        return None if name.endswith("rotary_emb.inv_freq") else name

    def assembles(self, source: str) -> bool:
        """Whether a tensor, by its `source_name`, is no one tensor of GGUF's."""
        return False

    def assemble(self, arrays: dict[str, NDArray[Any]]) -> dict[str, list[NDArray[Any]]]:
        """The blocks of rows of each GGUF matrix, made of the tensors that `assembles` chose."""
        return {}

    def has_weight(self, name: str) -> bool:
        """Whether transformers' model has a place for this stored tensor, by its GGUF name."""
        if not name.endswith(".bias"):
            return True
        return bool(_ATTENTION_BIAS.search(name) and self.config.get("attention_bias"))

    def required_weights(self) -> list[str]:
        """GGUF names of the tensors whose absence a loader would take for another design."""
        return [] if self.config["tie_word_embeddings"] else ["output"]

    def arrange(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """Put a stored tensor's values in GGUF's order. `name` is its GGUF name."""
        return stored

    def adjust(self, name: str, values: Floats) -> Floats:
        """Change a tensor's values for GGUF. It is called for a few rows at a time."""
        return values

"""The keys that the families share."""

import re

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.metadata import Metadata
from ember.models.corrections import WINDOW, corrected
from ember.models.rope import ORIGINAL_CONTEXT, Rotation, read_rotation
from ember.plan.builder import Builder
from ember.plan.plan import ModelInfo
from ember.plan.values import Value

# Keys that switch on something ember does not compute. Ignoring one would give wrong numbers.
_UNIMPLEMENTED = {
    "expert_count": "mixture of experts (MoE)",
    "attn_logit_softcapping": "soft-capped attention scores",
    "attention.max_alibi_bias": "ALiBi",
    "attention.clamp_kqv": "clamped projections",
    "pooling_type": "pooled embeddings",
}
_IMPLEMENTED = {("gemma2", "attn_logit_softcapping")}
_LOOPED = "inkling2_loop"
_MIXTURES = ("qwen3moe", "qwen35moe", "qwen4exp", "olmoe", "gemma4", "gpt-oss", "llama", "lfm2moe")
_IMPLEMENTED |= {(name, "expert_count") for name in (*_MIXTURES, _LOOPED)}
# These families' `block_count` includes layers that only draft tokens for speculation.
_WITH_DRAFT_LAYERS = ("qwen35", "qwen35moe", "qwen4exp")
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight")
_MAX_HEAD_DIM = 1 << 14
_MAX_EXPERTS = 1 << 12
MAX_LAYERS = 1 << 10
BLOCK_SIZES = "attention.compress_ratios"


def n_layers_of(keys: Metadata) -> int:
    if (count := keys.integer("block_count")) > MAX_LAYERS:
        raise keys.error("block_count", f"is {count}, and the limit is {MAX_LAYERS}")
    return count


def refuse_unimplemented(file: GGUFFile, keys: Metadata, architecture: str) -> None:
    """Refuse a feature that ember lacks. Only the header is read, so no download need wait."""
    for key, feature in _UNIMPLEMENTED.items():
        if (architecture, key) not in _IMPLEMENTED and keys.get(key):
            raise keys.error(key, f"asks for {feature}, which ember does not implement")
    if not keys.flag("attention.causal", True):
        raise keys.error("attention.causal", "is false, but ember runs only causal models")
    if (key := "prism.hadamard.version") in file.metadata:
        raise file.metadata.error(key, "asks for rotated weights, which ember does not implement")
    if name := next(filter(_ONE_EXPERT.fullmatch, file.records), None):
        raise EmberError(
            f"{file.path} has a tensor for each expert, such as {name!r}, as Mixtral's first files "
            "did. ember reads only stacked experts: use a newer file, or load the checkpoint"
        )


def _visits(keys: Metadata, n_blocks: int) -> list[int]:
    """The blocks that a token goes through, where those of a loop run several times."""
    start, end, count = (keys.integer(f"loop.{name}") for name in ("start", "end", "count"))
    if not start < end <= n_blocks:
        raise keys.error("loop.end", f"is {end}, but must be from {start + 1} to {n_blocks}")
    if n_blocks + (count - 1) * (end - start) > MAX_LAYERS:
        raise keys.error("loop.count", f"is {count}, and the limit is {MAX_LAYERS} layers in all")
    return [*range(start), *[*range(start, end)] * count, *range(end, n_blocks)]


def _head_count(keys: Metadata, n_blocks: int) -> int:
    key = "attention.head_count"
    first, *others = {keys.integer(key, layer=block) for block in range(n_blocks)}
    if others:
        raise keys.error(key, "differs between layers, which ember does not implement")
    return first


class Config:
    """A file's `<architecture>.*` keys. Those of one family alone are read through `keys`."""

    def __init__(self, file: GGUFFile, architecture: str, long_rope: bool = False) -> None:
        keys, self.corrected_keys = corrected(file.metadata.under(architecture), architecture)
        self.keys = keys
        refuse_unimplemented(file, keys, architecture)
        if "token_embd.weight" not in file.tensors:
            raise EmberError(f"{file.path} holds no model: tensor 'token_embd.weight' is missing")
        self.long_rope = long_rope
        self.n_layers = n_layers_of(keys)
        if architecture in _WITH_DRAFT_LAYERS:
            self.n_layers -= keys.integer("nextn_predict_layers", 0, minimum=0)
            if self.n_layers < 1:
                raise keys.error("nextn_predict_layers", "leaves no layer of block_count")
        self.hidden_size = keys.integer("embedding_length")
        self.n_heads = _head_count(keys, self.n_layers)
        #: For each layer, as sites count them, the number of its block of weights.
        self.visits = list(range(self.n_layers))
        vocab_size = file.tensors["token_embd.weight"].shape[0]
        if architecture == _LOOPED:
            self.visits = _visits(keys, self.n_layers)
            if (unpadded := keys.integer(key := "vocab_size_unpadded")) > vocab_size:
                raise keys.error(key, f"is {unpadded}, but token_embd has {vocab_size} rows")
            vocab_size = unpadded
        self.info = ModelInfo(
            architecture=architecture,
            name=file.metadata.text("general.name", file.path.stem),
            n_layers=len(self.visits),
            hidden_size=self.hidden_size,
            n_heads=self.n_heads,
            vocab_size=vocab_size,
            context_length=self._context_length(file),
        )

    def _context_length(self, file: GGUFFile) -> int:
        """LongRoPE's short factors serve only the context that the model was first trained on."""
        length = self.keys.integer("context_length")
        if "rope_factors_short.weight" in file.tensors:
            return length if self.long_rope else min(length, self.keys.integer(ORIGINAL_CONTEXT))
        if self.long_rope:
            raise EmberError(f"long_rope (--long-rope) needs LongRoPE, which {file.path} lacks")
        if file.metadata.text("general.architecture") == "qwen4exp" and not any(
            self.keys.integer(BLOCK_SIZES, 0, minimum=0, layer=at) for at in range(self.n_layers)
        ):
            # llama.cpp's converter lost the blocks' sizes. Under any, so many keys are all kept.
            return min(length, self.keys.integer("attention.indexer.top_k"))
        return length

    @property
    def rms_eps(self) -> float:
        return self.keys.number("attention.layer_norm_rms_epsilon", zero=True)

    @property
    def window(self) -> int:
        """How many positions a sliding layer sees, or 0 if there are no such layers."""
        return self.keys.integer(WINDOW, 0, minimum=0)

    def ffn_size(self, layer: int) -> int:
        return self.keys.integer("feed_forward_length", layer=layer)

    def expert_size(self, layer: int) -> int:
        """The neurons of one expert. Without the key, the chosen ones share the MLP's width."""
        shared = self.keys.integer("feed_forward_length", 1, layer=layer) // self.expert_counts()[1]
        return self.keys.integer("expert_feed_forward_length", shared or None, layer=layer)

    def expert_counts(self) -> tuple[int, int]:
        """How many experts a layer has, and how many of them a token uses."""
        count, used = self.keys.integer("expert_count"), self.keys.integer("expert_used_count")
        if count > _MAX_EXPERTS:
            raise self.keys.error("expert_count", f"is {count}, and the limit is {_MAX_EXPERTS}")
        if used > count:
            raise self.keys.error("expert_used_count", f"is {used}, of only {count} experts")
        return count, used

    def n_kv_heads(self, layer: int) -> int:
        return self.keys.integer("attention.head_count_kv", self.n_heads, layer=layer)

    def is_sliding(self, layer: int, period: int | None = None) -> bool:
        """The pattern is a flag for each layer, or a period whose last layer sees everything."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.keys.get(key), list):
            return bool(self.keys.array(key, int, self.n_layers)[layer])
        return (layer + 1) % self.keys.integer(key, period) != 0

    def head_dim(self, suffix: str = "", partial_rope: bool = False) -> int:
        """The size of a head. RoPE must turn all of it, unless `partial_rope`.

        The keys of sliding layers end in `suffix`.
        """
        key = f"attention.key_length{suffix}"
        size = self.keys.integer(key, self.hidden_size // self.n_heads)
        if size % 2 or size > _MAX_HEAD_DIM:
            raise self.keys.error(key, f"is {size}, but must be even and at most {_MAX_HEAD_DIM}")
        features = {f"attention.value_length{suffix}": "keys and values of different sizes"}
        if not partial_rope:
            features[f"rope.dimension_count{suffix}"] = f"partial RoPE in {self.info.architecture}"
        for key, feature in features.items():
            if self.keys.integer(key, size) != size:
                raise self.keys.error(key, f"is not {size}: ember does not implement {feature}")
        return size

    def rope_width(self) -> int:
        """How many values of each head RoPE turns, in a family that may turn only the first."""
        size, key = self.head_dim(partial_rope=True), "rope.dimension_count"
        if (width := self.keys.integer(key, size)) % 2 or width > size:
            raise self.keys.error(key, f"is {width}, but must be even and at most {size}")
        return width

    def rotation(self, model: Builder, width: int, yarn_truncates: bool = True) -> Rotation:
        """RoPE in the full-attention layers. The file may overrule `yarn_truncates`."""
        return read_rotation(model, self.keys, width, self.long_rope, yarn_truncates)

    def rope_angles(self, model: Builder, width: int) -> Value:
        return self.rotation(model, width).angles(model)

    def sliding_rope_angles(self, model: Builder, width: int, usual_base: float = 10_000) -> Value:
        """Sliding layers have their own base, and no scaling of any kind."""
        base = self.keys.number("rope.freq_base_swa", usual_base)
        return model.angles(base, [1.0] * (width // 2))

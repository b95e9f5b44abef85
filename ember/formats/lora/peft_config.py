"""PEFT's adapter_config.json. A setting that ember does not honour is refused by name."""

import json
import math
import re
from pathlib import Path
from typing import Any

from ember.errors import EmberError, finite_number, flag, whole_number
from ember.formats.json_files import read_json
from ember.formats.mapped_file import hex_sha256
from ember.formats.output import as_input

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"

_HONOURED = frozenset(
    {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "ensure_weight_tying"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"}
    # These bear on training, or on a feature that has a switch of its own.
    | {"lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"}
    | {"runtime_config"}
)
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The others, such as PiSSA, change the base model's weights as the adapter is loaded.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "invocation_string": "aLoRA",
    "target_parameters": "bare parameters, such as experts' matrices",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained embeddings",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "init_lora_weights": "a change of the base model's weights",
}


class PeftConfig:
    """The checked settings. Modules go by transformers' names: model.layers.0.self_attn.q_proj."""

    def __init__(self, path: Path) -> None:
        self.path, self._keys = path, read_json(as_input(path))
        # The keys are hashed unsorted, since the first pattern that fits a module wins.
        self.sha256 = hex_sha256(json.dumps(self._keys).encode())
        if not self._keys.get("peft_type"):
            raise EmberError(f"{path} has no peft_type, so it is not PEFT's")
        for key in sorted(self._keys, key=lambda key: key != "peft_type"):
            value = self._keys[key]
            if value and key not in _HONOURED and value not in _CHOICES.get(key, ()):
                feature = f" ({_FEATURES[key]})" if key in _FEATURES else ""
                raise EmberError(
                    f"{path} has {key} = {value!r:.100}{feature}, which ember does not implement. "
                    "Merge the adapter with PEFT's merge_and_unload, and convert the result"
                )

    @property
    def base_name(self) -> str:
        return str(self._keys.get("base_model_name_or_path") or "")

    def factor(self, module: str, rank: int) -> float:
        """What the product of a module's two matrices is multiplied by."""
        try:
            if not self._targets(module):
                raise EmberError(
                    f"target_modules, exclude_modules or layers_to_transform leave out {module}, "
                    "but there are weights for it"
                )
            if (said := whole_number("r", self._setting("r", "rank_pattern", module), 1)) != rank:
                raise EmberError(
                    f"{module} should have the rank {said}, but its weights have {rank}"
                )
            alpha = finite_number(
                "lora_alpha", self._setting("lora_alpha", "alpha_pattern", module)
            )
            is_stabilized = flag("use_rslora", self._keys.get("use_rslora"))
        except (EmberError, re.error, TypeError, AttributeError) as error:
            raise EmberError(f"{self.path}: {error}") from error
        return alpha / (math.sqrt(rank) if is_stabilized else rank)

    def _setting(self, key: str, exceptions: str, module: str) -> Any:
        """The value for a module: from the patterns under `exceptions`, or else under `key`."""
        for pattern, value in (self._keys.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._keys.get(key, 8)  # PEFT's default for both.

    def _targets(self, module: str) -> bool:
        targets, layers = self._keys.get("target_modules"), self._keys.get("layers_to_transform")
        if module == "lm_head" and self._keys.get("ensure_weight_tying"):
            return True  # PEFT saves the embedding's matrices for it too, and does not list it.
        if _names(self._keys.get("exclude_modules") or [], module):
            return False
        if targets not in (None, "all-linear") and not _names(targets, module):
            return False
        layer = re.search(r"\.(\d+)\.", module)
        if layers in (None, []) or layer is None or module in (targets or ()):
            return True
        return int(layer[1]) in (layers if isinstance(layers, list) else [layers])


def _names(modules: str | list[str], module: str) -> bool:
    """Whether `modules` names a module: as a regular expression, or as a list of names' endings."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{end}") for end in modules)

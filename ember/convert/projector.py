"""Writes SmolVLM's vision side as an mmproj file, with llama.cpp's keys and names."""

from pathlib import Path
from typing import ClassVar

import gguf

from ember.convert.checkpoint import Checkpoint
from ember.convert.family import Family, Fixed, Keys
from ember.convert.llama import Idefics3
from ember.convert.writer import write_keys, write_tensors
from ember.errors import EmberError
from ember.formats.json_files import Json, read_json

# What transformers assumes for a key that config.json leaves out.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


_PROCESSOR_DEFAULTS = {
    "size": {"longest_edge": 4 * 364},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# How ember prepares every image. No key of an mmproj file can say otherwise.
_PREPARATION = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "resample": 1,  # Lanczos
}


def _read_processor(checkpoint: Checkpoint) -> Json:
    path = checkpoint.folder / "processor_config.json"
    settings = read_json(path).get("image_processor") if path.exists() else None
    if not isinstance(settings, dict):
        settings = read_json(path := checkpoint.folder / "preprocessor_config.json")
    vision = _DEFAULTS | (checkpoint.config.get("vision_config") or {})
    tile = {"max_image_size": {"longest_edge": vision["image_size"]}}
    for key, value in (_PREPARATION | tile).items():
        if settings.get(key, value) != value:
            raise EmberError(
                f"{path} asks for {key} = {settings[key]!r}, which ember does not implement"
            )
    return _PROCESSOR_DEFAULTS | settings


def has_projector(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in Idefics3.model_types


class _Vision(Family):
    architecture = "clip"
    defaults = _DEFAULTS
    fixed: ClassVar[Fixed] = {"hidden_act": ("gelu_pytorch_tanh",), "num_channels": (3,)}

    def read_keys(self) -> Keys:
        is_whole = self.config["processor"].get("do_image_splitting") is False
        return {
            "vision.image_size": self.size("image_size"),
            "vision.patch_size": self.size("patch_size"),
            "vision.embedding_length": self.size("hidden_size"),
            "vision.feed_forward_length": self.size("intermediate_size"),
            "vision.block_count": self.size("num_hidden_layers"),
            "vision.attention.head_count": self.size("num_attention_heads"),
            "vision.attention.layer_norm_epsilon": float(self.config["layer_norm_eps"]),
            "vision.projector.scale_factor": self.size("scale_factor", 2),
            "vision.preproc_image_size": int(self.config["processor"]["size"]["longest_edge"]),
            "vision.projection_dim": int(self.config["text"]["hidden_size"]),
            "vision.image_mean": [float(x) for x in self.config["processor"]["image_mean"]],
            "vision.image_std": [float(x) for x in self.config["processor"]["image_std"]],
            "projector_type": "idefics3",
            "has_vision_encoder": True,
            "use_gelu": True,
            **({"vision.image_splitting": False} if is_whole else {}),  # llama.cpp ignores it.
        }


def convert_projector(checkpoint: Checkpoint, output: Path, type_name: str) -> None:
    config, type_name = checkpoint.config, checkpoint.resolve(type_name)
    others = {
        "processor": _read_processor(checkpoint),
        "text": Idefics3(config).config,
        "scale_factor": config.get("scale_factor"),
    }
    family = _Vision((config.get("vision_config") or {}) | others)
    stored = [t for t in checkpoint.tensors() if Idefics3.is_vision(t.name)]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, len(stored))
    tensors = {}
    for tensor in stored:
        if (name := names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))) is None:
            raise EmberError(f"tensor {tensor.name!r} has no place in an idefics3 projector")
        tensors[name] = tensor
    writer = gguf.GGUFWriter(None, family.architecture)
    writer.add_type("mmproj")
    writer.add_name(checkpoint.name)
    write_keys(writer, family, type_name)
    write_tensors(writer, checkpoint, family, tensors, output, type_name)

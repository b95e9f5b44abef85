"""Writes SmolVLM's vision side as an mmproj file, with llama.cpp's keys and names."""

from pathlib import Path
from typing import ClassVar

import gguf

from ember.errors import EmberError
from ember.formats.convert.checkpoint import Checkpoint
from ember.formats.convert.families import Idefics3
from ember.formats.convert.family import Family, Keys
from ember.formats.convert.writer import write_keys, write_tensors
from ember.formats.json_files import read_json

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


def has_projector(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in Idefics3.model_types


class _Vision(Family):
    architecture = "clip"
    defaults = _DEFAULTS
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        "hidden_act": ("gelu_pytorch_tanh",),
        "num_channels": (3,),
    }

    def read_keys(self) -> Keys:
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
        }


def convert_projector(checkpoint: Checkpoint, output: Path, type_name: str) -> None:
    config = checkpoint.config
    others = {
        "processor": read_json(checkpoint.folder / "preprocessor_config.json"),
        "text": config.get("text_config"),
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
    write_tensors(writer, family, tensors, output, type_name)

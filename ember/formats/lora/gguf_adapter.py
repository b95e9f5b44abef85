"""Reads an adapter as llama.cpp's convert_lora_to_gguf.py writes one."""

from pathlib import Path

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.lora.adapter import EMBEDDING, Adapter, Update, ranked

_DOWN, _UP = ".lora_a", ".lora_b"


def check_adapter_header(file: GGUFFile, architecture: str) -> None:
    """Refuse a file that is not a plain LoRA adapter for a model of this family."""
    keys = file.metadata
    if keys.text("general.type", "model") != "adapter":
        raise EmberError(f"{file.path} is no adapter: its general.type is not 'adapter'")
    if (kind := keys.text("adapter.type")) != "lora":
        raise EmberError(
            f"{file.path} is an adapter of the type {kind!r}, and ember applies 'lora'"
        )
    if "adapter.alora.invocation_tokens" in keys:
        raise EmberError(f"{file.path} is an aLoRA adapter, which ember does not implement")
    if (own := keys.text("general.architecture")) != architecture:
        raise EmberError(
            f"{file.path} is for a base model of {own}, but this one is {architecture}"
        )
    if keys.integer("split.count", 1, minimum=0) > 1:
        raise EmberError(f"{file.path} is an adapter in several parts: join them")
    file.require_known_types()


def read_gguf_adapter(path: Path, strength: float, architecture: str) -> Adapter:
    check_adapter_header(file := open_gguf(path), architecture)
    alpha, tensors = file.metadata.number("adapter.lora.alpha", 0, zero=True), file.tensors
    updates = {}
    for name in tensors:
        target = name[: -len(_DOWN)]
        if not name.endswith((_DOWN, _UP)) or {target + _DOWN, target + _UP} - tensors.keys():
            raise EmberError(
                f"{path}: tensor {name!r} is no part of a pair of lora_a and lora_b, and ember "
                "applies nothing else"
            )
        if "_exps." in target:
            raise EmberError(f"{path} adapts {target}, but ember adapts no expert's matrix")
        down, up = tensors[target + _DOWN], tensors[target + _UP]
        is_for_table = target.endswith(EMBEDDING)
        rank = ranked(down, up, is_for_table, path)
        scale = alpha / rank if alpha else 1
        updates[target] = Update(down, up, strength * scale, is_for_table)
    return Adapter(path, strength, updates, file.mappings[0])

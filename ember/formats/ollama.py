"""Reads Ollama's Gemma files, whose keys and tensors are not llama.cpp's."""

from ember.formats.gguf_reader import GGUFFile
from ember.formats.metadata import Metadata, Stored

# Ollama keeps the vision and audio encoders in the language model's file.
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
# Only Ollama's converter writes these.
_GEMMA3_MARKS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_SCALED_SIZES = (34, 48, 62)  # The layers of Gemma 3 4B, 12B and 27B.


def in_standard_form(file: GGUFFile) -> GGUFFile:
    """The language model as llama.cpp's converter would have written it."""
    metadata = file.metadata
    architecture = metadata.text("general.architecture")
    if architecture not in ("gemma3", "gemma4") or "split.count" in metadata:
        return file
    changes: dict[str, Stored | None] = {}
    if architecture == "gemma3":
        keys = metadata.under("gemma3")
        is_ollamas = any(key in metadata for key in _GEMMA3_MARKS)
        if is_ollamas or "attention.layer_norm_rms_epsilon" not in keys:
            changes = _gemma3_changes(keys)
        elif "rope.freq_base" not in keys:
            changes = {"rope.freq_base": 1e6}
    return file.edited({f"gemma3.{key}": value for key, value in changes.items()}, _ENCODERS)


def _gemma3_changes(keys: Metadata) -> dict[str, Stored | None]:
    """Ollama's engine has Google's constants built in, so its files leave them out."""
    implied: dict[str, Stored | None] = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": keys.number("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": keys.number("rope.local.freq_base", 1e4),
    }
    if keys.integer("context_length") >= 131_072 or keys.integer("block_count") in _SCALED_SIZES:
        implied["rope.scaling.factor"] = 8.0
    changes = {key: value for key, value in implied.items() if key not in keys}
    changes |= {"rope.global.freq_base": None, "rope.local.freq_base": None}
    # Its first converter wrote Gemma 2's cap, which no Gemma 3 of Google's has.
    if "rope.global.freq_base" in keys and keys.get("final_logit_softcapping") == 30:
        changes["final_logit_softcapping"] = None
    return changes

"""Refuses a key that ember did not read, unless the key is known to change nothing."""

import reprlib

from ember.formats.metadata import Metadata
from ember.models.corrections import WINDOW
from ember.readings import is_first_reading

# The starts of keys that a family may leave unread.
_INERT = (
    # These repeat a tensor's shape, or a key that is read.
    *("vocab_size", "tensor_data_layout", "expert_feed_forward_length", "attention.head_dim"),
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "rope.scaling.beta_"),
    # These qualify a setting that is off, or they would have been read.
    *("rope.scale_linear", "rope.scaling.factor", "rope.scaling.original_context_length"),
    "rope.scaling.finetuned",
    # These describe an encoder, and its place in a prompt.
    *("vision.", "audio.", "mm.", "vision_", "image_token_", "spatial_merge_size"),
    # These tell a server what to do with the logits.
    *("decision.", "classifier_free_guidance"),
    # These share RoPE's pairs among time, height and width. In a text the three are equal.
    *("rope.dimension_sections", "rope.section_order", "rope.mrope_", "mrope_sections"),
)
# Keys that do nothing while they hold this value.
_OFF = {
    "attention.scale": 0,
    "attention.shared_kv_layers": 0,
    "attention.temperature_scale": 0,
    "final_logit_softcapping": 0,
    "nextn_predict_layers": 0,
    "use_parallel_residual": False,
    "rope.freq_scale": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.extrapolation_factor": 1,
    "ssm.v_head_reordered": True,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # the softmax
    "expert_weights_scale": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}
_NORMALIZING = ("expert_weights_norm", "norm_top_k_prob")


def refuse_unread_keys(keys: Metadata, architecture: str) -> None:
    """Refuse the keys that nobody has read. Call this after the family's definition has run."""
    for key in keys.unread():
        if not _is_inert(keys, key, architecture):
            refuse_key(keys, key)


def _is_inert(keys: Metadata, key: str, architecture: str) -> bool:
    if key.startswith(_INERT) or (value := keys[key]) == _OFF.get(key):
        return True
    if key.startswith("expert_") or key in _NORMALIZING:
        is_as_computed = key in _NORMALIZING and value == (architecture != "olmoe")
        return is_as_computed or not keys.get("expert_count")
    if key.startswith((WINDOW, "rope.freq_base_swa")):
        return not 0 < keys.integer(WINDOW, 0, minimum=0) < keys.integer("context_length")
    if key.startswith("rope.scaling.yarn_"):
        return keys.get("rope.scaling.type") != "yarn"
    return key == "attention.rope_pattern" and isinstance(value, list) and all(value)


def refuse_key(keys: Metadata, key: str) -> None:
    if not is_first_reading():
        problem = (
            f"is {reprlib.repr(keys[key])}, which ember does not implement here. To run the model "
            "as if that key were absent, remove it with `gguf-new-metadata --remove-metadata`"
        )
        raise keys.error(key, problem)

"""Keys that published files leave out, misname or misuse, and what their publishers meant."""

import math

from ember.formats.metadata import Changes, Metadata
from ember.models.rope import yarn_growth
from ember.readings import is_first_reading

WINDOW = "attention.sliding_window"
_ATTENTION_FACTOR = "rope.scaling.attn_factor"
_MISTRAL_7B_V01 = {
    "embedding_length": 4096,
    "feed_forward_length": 14_336,
    "context_length": 32_768,
    "rope.freq_base": 10_000,
    "rope.scaling.factor": None,
    "rope.scale_linear": None,
}


def corrected(keys: Metadata, architecture: str) -> tuple[Metadata, tuple[str, ...]]:
    """A family's keys as they are meant, and those that the first reading took otherwise."""
    if is_first_reading():
        return keys.edited({WINDOW: None}) if architecture == "llama" else keys, ()
    changes = _window(keys, architecture)
    if keys.get("rope.scaling.type") == "yarn":
        changes |= _yarn_ramp(keys) | _yarn_length(keys, architecture)
    return keys.edited(changes), tuple(changes)


def _window(keys: Metadata, architecture: str) -> Changes:
    context = keys.integer("context_length")
    if architecture == "phi3" and WINDOW not in keys and context == 4096:
        return {WINDOW: 2047}  # Phi-3's 4k models were published before files had this key.
    if architecture != "llama":
        return {}
    # llama.cpp's converter drops the window of Mistral 7B v0.1. Its successors have no window and
    # another base, and fine-tunes that scale RoPE, such as Yarn-Mistral, do so to see further.
    # A mixture that was merged from such models is a Mixtral, which has no window by default.
    is_mistral = all(keys.get(key) == value for key, value in _MISTRAL_7B_V01.items())
    is_mistral = is_mistral and not keys.get("expert_count")
    window = keys.integer(WINDOW, 4096 if is_mistral else 0, minimum=0)
    return {WINDOW: window} if 0 < window < context else {}


def _yarn_ramp(keys: Metadata) -> Changes:
    """Ollama's names for the ends of the ramp."""
    changes: Changes = {}
    for end, usual in (("beta_fast", 32), ("beta_slow", 1)):
        key = f"rope.scaling.yarn_{end}"
        if key not in keys and (turns := keys.number(f"rope.scaling.{end}", usual)) != usual:
            changes[key] = turns
    return changes


def _yarn_length(keys: Metadata, architecture: str) -> Changes:
    """The key multiplies YaRN's own length, but OLMo 3's files have the whole length in it."""
    stated = keys.number(_ATTENTION_FACTOR, 1)
    if stated == 1 or keys.get("rope.scaling.yarn_log_multiplier"):
        return {}
    own = 1 + yarn_growth(keys.number("rope.scaling.factor"))
    if math.isclose(stated, own, rel_tol=1e-4):
        return {_ATTENTION_FACTOR: None}
    # Only ember's converter writes a multiplier for OLMo, and it always writes these two keys.
    is_embers = "rope.scaling.yarn_truncate" in keys or "rope.scaling.yarn_beta_fast" in keys
    is_whole = architecture == "olmo2" and not is_embers
    return {_ATTENTION_FACTOR: stated / own} if is_whole else {}

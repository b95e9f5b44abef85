"""How Ollama's GGUF files differ from llama.cpp's: one table, with a row for each architecture."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.metadata import Changes, Metadata
from ember.readings import is_first_reading

# Ollama keeps the encoders, and the layers that draft tokens, in the language model's file.
_NOT_RUN = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
# Only Ollama's converter writes these keys.
_GEMMA3_MARKS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_SCALED_SIZES = (34, 48, 62)  # The layers of Gemma 3 4B, 12B and 27B.
_GEMMA3_TEMPLATE = (
    "{% if tools %}{{ raise_exception('Gemma 3 has no format for tools') }}{% endif %}"
    "{% set first = messages[0].content %}"
    "{% set first = first if first is string else first[0].text %}"
    "{% set system = first ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{{ bos_token }}{% for message in messages[1 if system else 0:] %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('the user and the assistant must take turns') }}{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') ~ '\n' ~ (system if loop.first else '') }}"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}"
    "{{ message.content | map(attribute='text') | map('trim') | join }}{% endif %}"
    "<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_EARLY_MXFP4 = 4  # This type's number, before GGUF gave it one.


def _is_ollamas_gemma3(metadata: Metadata) -> bool:
    is_marked = any(key in metadata for key in _GEMMA3_MARKS)
    return is_marked or "gemma3.attention.layer_norm_rms_epsilon" not in metadata


def _unless_given(keys: Metadata, implied: Changes) -> Changes:
    return {key: value for key, value in implied.items() if key not in keys}


def _gemma3(keys: Metadata, file: GGUFFile) -> Changes:
    """Ollama's engine had Google's constants built in, so its files leave them out."""
    if not _is_ollamas_gemma3(file.metadata):
        return _unless_given(keys, {"rope.freq_base": 1e6})
    implied: Changes = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": keys.number("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": keys.number("rope.local.freq_base", 1e4),
    }
    if keys.integer("context_length") >= 131_072 or keys.integer("block_count") in _SCALED_SIZES:
        implied["rope.scaling.factor"] = 8.0
    changes = _unless_given(keys, implied)
    changes |= {"rope.global.freq_base": None, "rope.local.freq_base": None}
    # Ollama's first converter wrote Gemma 2's cap, which no Gemma 3 of Google's has.
    if "rope.global.freq_base" in keys and keys.get("final_logit_softcapping") == 30:
        changes["final_logit_softcapping"] = None
    return changes


def _qwen35moe(keys: Metadata, file: GGUFFile) -> Changes:
    return {"feed_forward_length": None} if keys.get("feed_forward_length") == 0 else {}


def _mistral3(keys: Metadata, file: GGUFFile) -> Changes:
    """The ends of YaRN's ramp have other names in any family: models/corrections.py reads those."""
    if is_first_reading():
        return {}
    changes: Changes = {}
    for old, new in (
        ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
        ("rope.scaling_beta", "attention.temperature_scale"),
    ):
        if old in keys and new not in keys:
            changes |= {old: None, new: keys.number(old, zero=True)}
    # mscale counts only beside mscale_all_dim, and no key of llama.cpp's holds any value but 1.
    if keys.get("rope.scaling.mscale") == 1 or not keys.get("rope.scaling.mscale_all_dim"):
        changes["rope.scaling.mscale"] = None
    if keys.get("rope.scaling.type") in ("", "default"):  # The factor beside it is 0.
        changes["rope.scaling.type"] = "none"
    return changes


def _gpt_oss(keys: Metadata, file: GGUFFile) -> Changes:
    for name, record in file.records.items():
        if record.type_id == _EARLY_MXFP4 or ".ffn_gate_up_exps." in name:
            layout = "an early MXFP4" if record.type_id == _EARLY_MXFP4 else "interleaved rows"
            raise EmberError(
                f"{file.path} is one of Ollama's first gptoss files: tensor {name!r} has {layout}, "
                "which ember does not read. Pull the model again, or use a GGUF from the hub"
            )
    width = _rows(file, "blk.0.ffn_gate_exps.weight")
    return _unless_given(keys, {"rope.scaling.type": "yarn", "expert_feed_forward_length": width})


def _lfm2(keys: Metadata, file: GGUFFile) -> Changes:
    """The key may hold the MLP's width as it was before LFM2's rounding."""
    width = _rows(file, "blk.0.ffn_gate.weight")
    return {"feed_forward_length": width} if width and "output_norm.weight" in file.records else {}


def _rows(file: GGUFFile, name: str) -> int | None:
    return (1, *file.records[name].shape)[-2] if name in file.records else None


class _Dialect(NamedTuple):
    #: llama.cpp's name for the architecture, which also begins its keys.
    family: str
    #: The changes to those keys.
    keys: Callable[[Metadata, GGUFFile], Changes] = lambda keys, file: {}
    #: llama.cpp's name for a tensor, by Ollama's. Both are less any `blk.N.`.
    tensors: Mapping[str, str] = {}
    #: The `tokenizer.ggml.pre` that is meant. Ollama's converter knows few, and by pattern alone.
    pre: str | None = None


_GPT_OSS_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}
_QWEN35_TENSORS = {"ssm_dt": "ssm_dt.bias"}
_LFM2_TENSORS = {"output_norm.weight": "token_embd_norm.weight", "exp_probs_b": "exp_probs_b.bias"}

# The dialects, by `general.architecture`. A file in llama.cpp's form passes through unchanged.
_DIALECTS = {
    "gemma3": _Dialect("gemma3", _gemma3),
    "gemma4": _Dialect("gemma4", tensors={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}),
    "qwen35": _Dialect("qwen35", tensors=_QWEN35_TENSORS),
    "qwen35moe": _Dialect("qwen35moe", _qwen35moe, _QWEN35_TENSORS),
    "mistral3": _Dialect("mistral3", _mistral3, pre="tekken"),
    "gptoss": _Dialect("gpt-oss", _gpt_oss, _GPT_OSS_TENSORS, pre="gpt-4o"),
    "olmo3": _Dialect("olmo2", pre="dbrx"),
    "olmo2": _Dialect("olmo2", pre="dbrx"),
    "lfm2": _Dialect("lfm2", _lfm2, _LFM2_TENSORS, pre="lfm2"),
    "lfm2moe": _Dialect("lfm2moe", _lfm2, _LFM2_TENSORS, pre="lfm2"),
}


def in_standard_form(file: GGUFFile) -> GGUFFile:
    """The language model as llama.cpp's converter would have written it. Only the header is read.

    The vocabulary's keys stay as they are, since records hold their hash.
    """
    metadata = file.metadata
    architecture = metadata.text("general.architecture")
    if (dialect := _DIALECTS.get(architecture)) is None or "split.count" in metadata:
        return file
    changes = dialect.keys(metadata.under(architecture), file)
    metadata = metadata.under(architecture).edited(changes).renamed(dialect.family)
    added: Changes = {"general.architecture": dialect.family}
    if architecture == "gemma3" and _is_ollamas_gemma3(file.metadata):
        added |= _unless_given(metadata, {"tokenizer.chat_template": _GEMMA3_TEMPLATE})

    def renamed(name: str) -> str | None:
        own = name.split(".", 2)[-1] if name.startswith("blk.") else name
        new = name.removesuffix(own) + dialect.tensors.get(own, own)
        return None if name.startswith(_NOT_RUN) else new

    return file.edited(metadata.edited(added), renamed)


def meant_pre_tokenizer(metadata: Metadata) -> str | None:
    """The pre-tokenizer of a byte-level vocabulary, if Ollama's converter has misnamed it."""
    architecture, keys = metadata.text("general.architecture", ""), metadata.under("tokenizer.ggml")
    if (dialect := _DIALECTS.get(architecture)) is None or keys.get("model") != "gpt2":
        return None
    stated = keys.text("pre", "")
    # OLMo has Llama 3's pattern, but not its BOS. No other converter scores such a vocabulary.
    is_mistaken = stated == "llama-bpe" and dialect.pre == "dbrx" and "scores" in keys
    is_ollamas = is_mistaken or dialect.family != architecture
    return dialect.pre if is_ollamas or stated in ("", "default") else None

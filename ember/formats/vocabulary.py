"""A vocabulary as GGUF stores it, under `tokenizer.ggml.`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from ember.formats.metadata import Metadata


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _word_pattern(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class PreTokenizer:
    """How a byte-level vocabulary cuts text before BPE. With no pattern, by GPT-2's."""

    pattern: str | None = None
    single_digits: bool = False
    ignore_merges: bool = False


_LLAMA_3 = PreTokenizer(_word_pattern(r"\p{N}{1,3}"), ignore_merges=True)
_QWEN_2 = PreTokenizer(_word_pattern(r"\p{N}"))

# By the value of `tokenizer.ggml.pre`. The converter writes the first name that fits.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "smollm": PreTokenizer(single_digits=True),
    "llama-bpe": _LLAMA_3,
    "llama3": _LLAMA_3,
    "llama-v3": _LLAMA_3,
    "qwen2": _QWEN_2,
    "deepseek-r1-qwen": _QWEN_2,
}

_MOST_TOKENS = 1 << 21
_LONGEST_TOKEN = 1 << 12  # Finding merges from scores takes time in the square of it.

# Files declare one or two end tokens, but models use more.
_END_NAMES = {
    *("<|endoftext|>", "<|im_end|>", "<end_of_utterance>"),  # GPT-2, Qwen, SmolLM
    *("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),  # Llama 3
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
}


@dataclass(frozen=True)
class Vocabulary:
    """All but the merges and scores, which only encoding needs. `model` is "none" without one."""

    keys: Metadata
    model: str
    tokens: list[str]
    types: list[int]
    bos: int | None
    eos: int | None
    add_bos: bool
    add_space_prefix: bool
    end_ids: frozenset[int]


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    model = keys.text("model", "none").replace("no_vocab", "none")
    if model == "none":
        return Vocabulary(keys, model, [], [], None, None, False, False, frozenset())
    tokens = keys.array("tokens", str)
    if len(tokens) > _MOST_TOKENS:
        raise keys.error("tokens", f"has {len(tokens)} entries, and the limit is {_MOST_TOKENS}")
    if (longest := max(map(len, tokens), default=0)) > _LONGEST_TOKEN:
        raise keys.error(
            "tokens", f"has one of {longest} characters; the limit is {_LONGEST_TOKEN}"
        )
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if "token_type" in keys:
        types = list(keys.array("token_type", int, len(tokens)))

    def declared(role: str, default: int | None = None) -> int | None:
        key = f"{role}_token_id"
        token = keys.integer(key, minimum=0) if key in keys else default
        if token is not None and token >= len(tokens):
            raise keys.error(key, f"is {token}, but there are {len(tokens)} tokens")
        return token

    sentencepiece = model == "llama"
    eos = declared("eos", 2 if sentencepiece else None)
    ends = {eos, declared("eot"), declared("eom")}
    for i, token in enumerate(tokens):
        # "</s>" is ordinary text in Gemma and Qwen. Some files type true end tokens as normal.
        if token in _END_NAMES or (token == "</s>" and types[i] == TokenType.CONTROL):
            ends.add(i)
            if types[i] == TokenType.NORMAL:
                types[i] = TokenType.CONTROL
    bos_by_default = sentencepiece or PRE_TOKENIZERS.get(keys.text("pre", "")) is _LLAMA_3
    return Vocabulary(
        keys=keys,
        model=model,
        tokens=tokens,
        types=types,
        bos=declared("bos", 1 if sentencepiece else None),
        eos=eos,
        # Gemma 4 needs its BOS, whatever early files say.
        add_bos=model == "gemma4" or keys.flag("add_bos_token", bos_by_default),
        add_space_prefix=sentencepiece and keys.flag("add_space_prefix", True),
        end_ids=frozenset(end for end in ends if end is not None),
    )

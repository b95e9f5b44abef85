"""A vocabulary as GGUF stores it, under `tokenizer.ggml.`."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ember.errors import EmberError
from ember.formats.metadata import Metadata
from ember.formats.ollama import meant_pre_tokenizer


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _word_pattern(digits: str, with_marks: bool = False) -> str:
    """`with_marks` counts combining marks, such as Hindi's vowel signs, as letters."""
    letters = r"\p{L}\p{M}" if with_marks else r"\p{L}"
    letter = f"[{letters}]" if with_marks else letters
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_pattern(ending: str, digits: str) -> str:
    """A word is capitals and then small letters, so "camelCase" is two."""
    lead, upper = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class PreTokenizer(NamedTuple):
    """How a byte-level vocabulary cuts text before BPE. With no pattern, by GPT-2's."""

    pattern: str | None = None
    single_digits: bool = False
    ignore_merges: bool = False
    #: Whether a text gets a BOS if the file does not say.
    adds_bos: bool = False


_LLAMA_3 = PreTokenizer(_word_pattern(r"\p{N}{1,3}"), ignore_merges=True, adds_bos=True)
_GPT_4 = PreTokenizer(_LLAMA_3.pattern)
_GPT_4O = PreTokenizer(_cased_pattern("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"))
_TEKKEN = PreTokenizer(_cased_pattern("", r"\p{N}"), ignore_merges=True, adds_bos=True)
_QWEN_2 = PreTokenizer(_word_pattern(r"\p{N}"))

# The keys are values of `tokenizer.ggml.pre`. The converter writes the first that fits.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "olmo": PreTokenizer(),
    "mpt": PreTokenizer(),
    "smollm": PreTokenizer(single_digits=True),
    "llama-bpe": _LLAMA_3,
    "llama3": _LLAMA_3,
    "llama-v3": _LLAMA_3,
    "lfm2": _LLAMA_3,
    "dbrx": _GPT_4,
    "smaug-bpe": _LLAMA_3._replace(adds_bos=False),
    "gpt-4o": _GPT_4O,
    "inkling2": _GPT_4O._replace(ignore_merges=True),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN_2,
    "deepseek-r1-qwen": _QWEN_2,
    "qwen35": PreTokenizer(_word_pattern(r"\p{N}", with_marks=True)),
}

_MOST_TOKENS = 1 << 21
_LONGEST_TOKEN = 1 << 12  # Finding merges from scores takes time in the square of it.

#: The key of a whole tokenizer.json, which then encodes in place of the keys of `tokenizer.ggml.`.
CARRIED_KEY = "tokenizer.huggingface.json"

#: Rises whenever a change of ember makes some file give other tokens. A manifest records it, and a
#: replay tokenizes by the recorded version's rules. A file that version 4 reads as version 3 did is
#: recorded as 3, so that its checkpoints stay valid.
RULES_VERSION = 4

NO_EOS = (
    "this tokenizer asks for an end token after every text, but the model would then go on from "
    "that token, and not from the text"
)

# Files declare one or two end tokens, but models use more.
_VERSION_1_END_NAMES = frozenset(
    {"<|endoftext|>", "<|im_end|>", "<end_of_utterance>"}  # GPT-2, Qwen, SmolLM
    | {"<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"}  # Llama 3
    | {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}  # Gemma
)
_END_NAMES = _VERSION_1_END_NAMES.union(  # The others that llama.cpp ends on.
    {"<|end|>", "<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"},
    {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"},
)
# These marks of fill-in-the-middle training begin another file, so llama.cpp ends on them too. By
# role, they count only in a file that does not declare the role's id.
_FILE_MARKS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary less its merges and scores. `model` is "none" if the file has no vocabulary.

    Only encoding needs the merges and scores.
    """

    keys: Metadata
    model: str
    tokens: list[str]
    types: list[int]
    bos: int | None = None
    eos: int | None = None
    add_bos: bool = False
    add_space_prefix: bool = False
    #: The name of its row in PRE_TOKENIZERS, or "" if the file has none.
    pre: str = ""
    end_ids: frozenset[int] = frozenset()
    #: The ids that are never generated.
    suppressed: tuple[int, ...] = ()
    #: Why the files do not settle what goes before and after a text.
    doubt: str | None = None
    rules_version: int = RULES_VERSION

    def refuse_doubt(self) -> None:
        """Call this before `add_bos` is taken as the file's word on how a text is framed."""
        if self.doubt and self.rules_version > 2:
            raise EmberError(
                f"{self.doubt}. Load the model with bos=True (--bos) to read a BOS and the text, "
                "or with bos=False (--no-bos) for the text alone. Write any end token in the text"
            )


def places_of(wanted: Set[Any], items: list[Any]) -> list[int]:
    """The indices of the items that are wanted. A loop in Python would slow every start."""
    flags = bytes(map(wanted.__contains__, items))
    places: list[int] = np.flatnonzero(np.frombuffer(flags, np.uint8)).tolist()
    return places


def named_ends(tokens: list[str], types: list[int], names: Iterable[str] = _END_NAMES) -> set[int]:
    """The tokens that end generation because of how they are spelled."""
    wanted = {*names, "</s>"}
    # "</s>" is ordinary text in Gemma and Qwen.
    found = {
        i: tokens[i]
        for i in places_of(wanted, tokens)
        if tokens[i] != "</s>" or types[i] == TokenType.CONTROL
    }
    spelled = set(found.values())
    # Where an answer has several messages, "<|end|>" only closes one of them.
    has_messages = spelled & {"<|call|>", "<|calls|>"} and spelled & {"<|return|>", "<|flush|>"}
    return {i for i, token in found.items() if not (has_messages and token == "<|end|>")}


def _read_tokens(keys: Metadata) -> tuple[list[str], list[int]]:
    tokens = keys.array("tokens", str)
    if len(tokens) > _MOST_TOKENS:
        raise keys.error("tokens", f"has {len(tokens)} entries, and the limit is {_MOST_TOKENS}")
    if (longest := max(map(len, tokens), default=0)) > _LONGEST_TOKEN:
        raise keys.error(
            "tokens", f"has one of {longest} characters; the limit is {_LONGEST_TOKEN}"
        )
    if "token_type" not in keys:
        return tokens, [TokenType.NORMAL] * len(tokens)
    return tokens, list(keys.array("token_type", int, len(tokens)))


def _ids_under(keys: Metadata, key: str, n_tokens: int) -> list[int]:
    """The id or ids under a key. As in llama.cpp, an id that names no token is left out."""
    if key not in keys:
        return []
    value = keys[key]
    ids = [value] if type(value) is int else keys.array(key, int)
    return [int(i) for i in ids if 0 <= i < n_tokens]


def _pre_tokenizer(metadata: Metadata, rules_version: int) -> tuple[str, int]:
    """The pre-tokenizer's name, and the version of the rules that the file is recorded with."""
    stated = metadata.text("tokenizer.ggml.pre", "")
    earlier = "dbrx" if stated == "smaug-bpe" else stated
    meant = (meant_pre_tokenizer(metadata) or stated) if rules_version > 3 else earlier
    return meant, min(rules_version, 3) if meant == earlier else rules_version


def read_vocabulary(metadata: Metadata, rules_version: int = RULES_VERSION) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    pre, rules_version = _pre_tokenizer(metadata, rules_version)
    model = keys.text("model", "none").replace("no_vocab", "none")
    if model == "none":
        return Vocabulary(keys, model, [], [], rules_version=rules_version)
    tokens, types = _read_tokens(keys)
    sentencepiece = model == "llama"

    def declared(role: str, usual: int | None = None) -> int | None:
        if ids := _ids_under(keys, f"{role}_token_id", len(tokens)):
            return ids[0]
        return usual if sentencepiece and usual is not None and usual < len(tokens) else None

    named = named_ends(tokens, types, _END_NAMES if rules_version > 1 else _VERSION_1_END_NAMES)
    for i in named:  # Some files type true end tokens as normal.
        if types[i] == TokenType.NORMAL:
            types[i] = TokenType.CONTROL
    bos, eos = declared("bos", 1), declared("eos", 2)
    ends = {*named, eos, declared("eot"), declared("eom")}
    bos_by_default = sentencepiece or PRE_TOKENIZERS.get(pre, PreTokenizer()).adds_bos
    # Gemma 4 needs its BOS, whatever early files say.
    add_bos = model == "gemma4" or keys.flag("add_bos_token", bos_by_default)
    vocabulary = Vocabulary(
        keys=keys,
        model=model,
        tokens=tokens,
        types=types,
        bos=bos,
        eos=eos,
        add_bos=add_bos and not (bos is None and "bos_token_id" in keys),
        add_space_prefix=sentencepiece and keys.flag("add_space_prefix", True),
        pre=pre,
        end_ids=frozenset(end for end in ends if end is not None),
        rules_version=rules_version,
    )
    if rules_version == 1:
        return vocabulary
    vocabulary = _by_version_2(vocabulary, metadata.text("general.architecture", ""))
    if add_bos and not vocabulary.add_bos:
        doubt = "this tokenizer asks for a BOS, but its bos_token_id names no token"
        vocabulary = replace(vocabulary, doubt=doubt)
    if rules_version == 2:
        return vocabulary
    return replace(vocabulary, end_ids=vocabulary.end_ids | _file_marks(keys, tokens))


def _file_marks(keys: Metadata, tokens: list[str]) -> set[int]:
    declared = {role: _ids_under(keys, f"{role}_token_id", len(tokens)) for role in _FILE_MARKS}
    names = {name for role, ids in declared.items() if not ids for name in _FILE_MARKS[role]}
    return set(map(tokens.index, names.intersection(tokens))).union(*declared.values())


def _by_version_2(vocabulary: Vocabulary, architecture: str) -> Vocabulary:
    """What version 2 of the rules reads beyond version 1."""
    keys, n_tokens = vocabulary.keys, len(vocabulary.tokens)
    # Ollama's converter misnames Gemma 4's vocabulary.
    if architecture == "gemma4" and vocabulary.model == "llama" and "merges" in keys:
        vocabulary = replace(vocabulary, model="gemma4", add_bos=True, add_space_prefix=False)
    # Ollama's converter leaves this key out.
    if architecture.startswith("gemma") and "add_space_prefix" not in keys:
        vocabulary = replace(vocabulary, add_space_prefix=False)
    if vocabulary.model != "gpt2" and "metaspace.prepend_scheme" in keys:
        adds_space = keys.text("metaspace.prepend_scheme") != "never"
        vocabulary = replace(vocabulary, add_space_prefix=adds_space)
    asks_for_eos = keys.flag("add_eos_token", False)
    return replace(
        vocabulary,
        end_ids=vocabulary.end_ids.union(_ids_under(keys, "eos_token_ids", n_tokens)),
        suppressed=tuple(_ids_under(keys, "suppress_tokens", n_tokens)),
        doubt=NO_EOS if asks_for_eos else None,
    )

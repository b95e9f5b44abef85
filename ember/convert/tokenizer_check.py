"""Says whether GGUF's keys encode text as the tokenizer.json that they were made from."""

import json

import tokenizers

from ember.errors import EmberError
from ember.formats.encoders import SPACE_MARK, build_encoder
from ember.formats.json_files import Json
from ember.formats.tokenizer_json import TokenizerJson
from ember.formats.vocabulary import TokenType, Vocabulary

_TEXTS = (
    *("", " ", "a", " a", "  a  b ", "\na\r\n\n\tb\n", f"{SPACE_MARK}a"),
    "The Rain in SPAIN: it's 1234567, they'LL say, and -3.14 (or so)...",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\u00b2\u00a0x\u200b\x00\x7f",
    "\u65e5\u672c\u8a9e \u0639\u0631\u0628\u064a \u0915\u092e\u0940 \U0001f642",
    "def f(x):\n        return x  # <b>\n",
)
_PLAIN_NORMALIZERS = (
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
)
_BPE_SETTINGS = ("merges", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")


def encodes_alike(vocabulary: Vocabulary, architecture: str, parsed: TokenizerJson) -> bool:
    """Texts are only samples, so the steps and the merges are compared too."""
    if _has_steps_that_gguf_lacks(parsed):
        return False
    try:
        rebuilt = build_encoder(vocabulary, architecture)
    except EmberError:
        return False
    if _bpe_of(json.loads(rebuilt.to_str())) != _bpe_of(parsed.spec):
        return False
    typed = zip(vocabulary.tokens, vocabulary.types, parsed.tokens, strict=True)
    ordinary = (TokenType.NORMAL, TokenType.UNUSED, TokenType.BYTE)
    added = (text for token, kind, own in typed if kind not in ordinary for text in {token, own})
    texts = [*_TEXTS, *(f"{token}a{token} b {token}{token}\n" for token in added)]
    return all(_ids(rebuilt, text) == _ids(parsed.encoder, text) for text in texts)


def _has_steps_that_gguf_lacks(parsed: TokenizerJson) -> bool:
    normalizers = parsed.steps("normalizer")
    if any(step not in _PLAIN_NORMALIZERS for step in normalizers):
        return True
    if not parsed.byte_level and parsed.steps("pre_tokenizer"):
        return True
    return any(
        token["lstrip"]
        or token["rstrip"]
        or token["single_word"]
        or (token["normalized"] and normalizers)
        for token in parsed.spec["added_tokens"]
    )


def _bpe_of(spec: Json) -> list[object]:
    return [spec["model"].get(key) or None for key in _BPE_SETTINGS]


def _ids(encoder: tokenizers.Tokenizer, text: str) -> list[int]:
    return list(encoder.encode(text, add_special_tokens=False).ids)

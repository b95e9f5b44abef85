"""Builds a `tokenizers.Tokenizer` from a GGUF vocabulary."""

from collections.abc import Iterable
from itertools import chain, filterfalse

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ember.formats.vocabulary import PRE_TOKENIZERS, TokenType, Vocabulary

SPACE_MARK = "\u2581"
_ADDED = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
_ADVICE = "pass the model's tokenizer.json as the tokenizer"


def build_encoder(
    vocabulary: Vocabulary, architecture: str, only_for: str | None = None
) -> tokenizers.Tokenizer:
    """An encoder that is `only_for` one short text may be far quicker to build."""
    if vocabulary.model == "gpt2":
        encoder = _byte_level(vocabulary, architecture, only_for)
    elif vocabulary.model in ("llama", "gemma4"):
        encoder = _byte_fallback(vocabulary, _ids(vocabulary))
    elif vocabulary.model == "none":
        raise vocabulary.keys.error("model", f"says there is no vocabulary: use ids, or {_ADVICE}")
    else:
        raise vocabulary.keys.error("model", f"is the unsupported {vocabulary.model!r}: {_ADVICE}")
    encoder.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in _ADDED
        ]
    )
    return encoder


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: i for i, token in enumerate(vocabulary.tokens)}


def _bpe(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], **options: object
) -> tokenizers.Tokenizer:
    # The library can panic on a missing token, and prints a Rust backtrace when it does.
    needed = chain(chain.from_iterable(merges), map("".join, merges))
    if (missing := next(filterfalse(ids.__contains__, needed), None)) is not None:
        raise vocabulary.keys.error("merges", f"needs {missing!r}, but lacks a token for it")
    return tokenizers.Tokenizer(models.BPE(ids, merges, **options))


def _pairs(merges: Iterable[str]) -> list[tuple[str, str]]:
    """A merge is "left right", and left may itself be a space."""
    return [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in merges]


def _merges_from_scores(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored token."""
    tokens, normal = vocabulary.tokens, int(TokenType.NORMAL)
    scores = vocabulary.keys.array("scores", float, len(tokens))
    cuts = sorted(
        (-score, left, right)
        for token, kind, score in zip(tokens, vocabulary.types, scores, strict=True)
        if kind == normal
        for at in range(1, len(token))
        if (left := ids.get(token[:at])) is not None and (right := ids.get(token[at:])) is not None
    )
    return [(tokens[left], tokens[right]) for _, left, right in cuts]


def _byte_level(
    vocabulary: Vocabulary, architecture: str, only_for: str | None
) -> tokenizers.Tokenizer:
    # Files older than the key are safe to guess at only when they are GPT-2 itself.
    name = vocabulary.keys.text("pre", "gpt-2" if architecture == "gpt2" else "default")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.keys.error("pre", f"names the unknown pre-tokenizer {name!r}: {_ADVICE}")
    pre = PRE_TOKENIZERS[name]
    steps: list[pre_tokenizers.PreTokenizer] = []
    if pre.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if pre.pattern:
        steps.append(pre_tokenizers.Split(Regex(pre.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
    merges = vocabulary.keys.array("merges", str)
    if only_for is None:
        ids = _ids(vocabulary)
    else:  # No token or merge can matter unless it spells a part of the text.
        speller = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = "".join(piece for piece, _ in speller.pre_tokenize_str(only_for))
        each = enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        ids = {token: i for i, (token, kind) in each if token in spelled or kind in _ADDED}
        merges = [merge for merge in merges if merge.replace(" ", "", 1) in spelled]
    encoder = _bpe(vocabulary, ids, _pairs(merges), ignore_merges=pre.ignore_merges)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return encoder


def _byte_fallback(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    if vocabulary.model == "llama":
        merges = _merges_from_scores(vocabulary, ids)
    else:
        merges = _pairs(vocabulary.keys.array("merges", str))
    unknown = "<unk>" if "<unk>" in ids else None
    encoder = _bpe(vocabulary, ids, merges, byte_fallback=True, unk_token=unknown)
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE_MARK)]
    if vocabulary.add_space_prefix:
        steps.insert(0, normalizers.Prepend(SPACE_MARK))
    encoder.normalizer = normalizers.Sequence(steps)
    return encoder

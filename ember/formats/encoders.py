"""Builds a `tokenizers.Tokenizer` from a GGUF vocabulary."""

from collections.abc import Iterable
from itertools import chain, filterfalse

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ember.formats.vocabulary import PRE_TOKENIZERS, TokenType, Vocabulary, places_of

SPACE_MARK = "\u2581"
_ADDED = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
_ADVICE = "pass the model's tokenizer.json as the tokenizer"
# The added tokens of Phi-3 that do not swallow the white space after them.
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
# Keys that change a text before it is cut, in ways that ember's own encoders lack.
_NOT_APPLIED = ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.strip_accents")


def build_encoder(
    vocabulary: Vocabulary, architecture: str, only_for: str | None = None
) -> tokenizers.Tokenizer:
    """An encoder that is `only_for` one short text may be far quicker to build."""
    tokens, added = vocabulary.tokens, places_of(_ADDED, vocabulary.types)
    if vocabulary.model == "gpt2":
        encoder = _byte_level(vocabulary, architecture, only_for, added)
    elif vocabulary.model in ("llama", "gemma4"):
        encoder = _byte_fallback(vocabulary, _ids(vocabulary))
    elif vocabulary.model == "none":
        raise vocabulary.keys.error("model", f"says there is no vocabulary: use ids, or {_ADVICE}")
    else:
        raise vocabulary.keys.error("model", f"is the unsupported {vocabulary.model!r}: {_ADVICE}")
    if vocabulary.rules_version > 2 and (
        key := next(filter(vocabulary.keys.get, _NOT_APPLIED), "")
    ):
        raise vocabulary.keys.error(key, f"is set, which ember does not implement: {_ADVICE}")
    swallows = swallows_spaces(vocabulary, architecture)
    encoder.add_tokens(
        [
            AddedToken(
                tokens[i],
                rstrip=swallows and tokens[i] not in _KEEP_SPACES,
                normalized=False,
                special=vocabulary.types[i] != TokenType.USER_DEFINED,
            )
            for i in added
        ]
    )
    return encoder


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return _by_spelling(vocabulary, list(enumerate(vocabulary.tokens)))


def _by_spelling(vocabulary: Vocabulary, tokens: list[tuple[int, str]]) -> dict[str, int]:
    """A token that is spelled twice has the earlier id: the later was added after training."""
    return {token: i for i, token in (reversed(tokens) if vocabulary.rules_version > 1 else tokens)}


def _unicode_steps(vocabulary: Vocabulary) -> list[normalizers.Normalizer]:
    keys, version = vocabulary.keys, vocabulary.rules_version
    steps: list[normalizers.Normalizer] = []
    if version > 1 and keys.flag("normalizer.nfc", False):
        steps.append(normalizers.NFC())
    if version > 2 and keys.flag("normalizer.lowercase", False):
        steps.append(normalizers.Lowercase())
    return steps


def prefixes_first_only(vocabulary: Vocabulary) -> bool:
    """Whether the space before a text is left out after a control token."""
    scheme = vocabulary.keys.text("metaspace.prepend_scheme", "")
    return vocabulary.rules_version > 1 and scheme == "first"


def swallows_spaces(vocabulary: Vocabulary, architecture: str) -> bool:
    """Whether added tokens take in the white space after them, as Phi-3's do. No key says so."""
    return architecture == "phi3" and vocabulary.model == "llama"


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


def _scores(vocabulary: Vocabulary) -> list[float]:
    """The tokens' scores. Converters that had no SentencePiece model gave all the same one.

    The ids then serve as the ranks, except that Llama and Mistral join runs of spaces last.
    """
    tokens, normal = vocabulary.tokens, int(TokenType.NORMAL)
    scores = vocabulary.keys.array("scores", float, len(tokens))
    distinct = {s for s, kind in zip(scores, vocabulary.types, strict=True) if kind == normal}
    if len(distinct) > 1 or vocabulary.rules_version == 1:
        return scores
    return [-i if token.strip(SPACE_MARK) else -len(tokens) for i, token in enumerate(tokens)]


def _merges_from_scores(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored token."""
    tokens, normal = vocabulary.tokens, int(TokenType.NORMAL)
    scores, types = _scores(vocabulary), vocabulary.types
    cuts = sorted(
        (-scores[i], left, right)
        for token, i in ids.items()
        if types[i] == normal
        for at in range(1, len(token))
        if (left := ids.get(token[:at])) is not None and (right := ids.get(token[at:])) is not None
    )
    return [(tokens[left], tokens[right]) for _, left, right in cuts]


def _byte_level(
    vocabulary: Vocabulary, architecture: str, only_for: str | None, added: list[int]
) -> tokenizers.Tokenizer:
    # Files older than the key are safe to guess at only when they are GPT-2 itself.
    name = vocabulary.pre or ("gpt-2" if architecture == "gpt2" else "default")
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
    unicode_steps = _unicode_steps(vocabulary)
    if only_for is None or unicode_steps:
        ids = _ids(vocabulary)
    else:  # No token or merge can matter unless it spells a part of the text.
        speller = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = "".join(piece for piece, _ in speller.pre_tokenize_str(only_for))
        tokens = vocabulary.tokens
        wanted = {*filter(spelled.__contains__, tokens), *(tokens[i] for i in added)}
        ids = _by_spelling(vocabulary, [(i, tokens[i]) for i in places_of(wanted, tokens)])
        near = filter({*spelled, " "}.issuperset, merges)  # This test is the quicker one.
        merges = [merge for merge in near if merge.replace(" ", "", 1) in spelled]
    encoder = _bpe(vocabulary, ids, _pairs(merges), ignore_merges=pre.ignore_merges)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if unicode_steps:
        encoder.normalizer = normalizers.Sequence(unicode_steps)
    return encoder


def _byte_fallback(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    if vocabulary.model == "llama":
        merges = _merges_from_scores(vocabulary, ids)
    else:
        merges = _pairs(vocabulary.keys.array("merges", str))
    unknown = "<unk>" if "<unk>" in ids else None
    encoder = _bpe(vocabulary, ids, merges, byte_fallback=True, unk_token=unknown)
    steps = [*_unicode_steps(vocabulary), normalizers.Replace(" ", SPACE_MARK)]
    if prefixes_first_only(vocabulary):
        encoder.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, "first", split=False)
    elif vocabulary.add_space_prefix:
        steps.insert(0, normalizers.Prepend(SPACE_MARK))
    encoder.normalizer = normalizers.Sequence(steps)
    return encoder

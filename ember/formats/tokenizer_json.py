"""Reads a Hugging Face tokenizer.json into GGUF's terms."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.formats.output import as_input
from ember.formats.vocabulary import (
    NO_EOS,
    PRE_TOKENIZERS,
    PreTokenizer,
    TokenType,
    Vocabulary,
    named_ends,
)

_CUTS: Json = {"type": "Split", "behavior": "Isolated", "invert": False}
_KEEPS_MATCHES: Json = {"type": "Split", "behavior": "Removed", "invert": True}


@dataclass(frozen=True)
class TokenizerJson:
    """`tokens` and `types` are padded to the size of the model's embedding."""

    path: Path
    sha256: str
    encoder: tokenizers.Tokenizer
    spec: Json
    tokens: list[str]
    types: list[int]

    def steps(self, part: str) -> list[Json]:
        """The steps of the normalizer, pre-tokenizer, post-processor or decoder."""
        return _flatten(self.spec.get(part))

    @property
    def byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in self.steps("pre_tokenizer"))

    @property
    def add_space_prefix(self) -> bool:
        return any(
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
            for step in self.steps("normalizer") + self.steps("pre_tokenizer")
        )

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before a text, and those that it puts after."""
        encoding = self.encoder.encode("a")
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not own:
            return encoding.ids, []
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def in_place_of(self, own: Vocabulary) -> Vocabulary:
        """This vocabulary, with the GGUF file's BOS and end tokens wherever that names any."""
        vocabulary = replace(
            own,
            model="gpt2" if self.byte_level else "llama",
            tokens=self.tokens,
            types=self.types,
            add_space_prefix=self.add_space_prefix,
        )
        if own.rules_version == 1:
            return vocabulary
        if own.model == "none":
            vocabulary = replace(vocabulary, end_ids=frozenset(named_ends(self.tokens, self.types)))
        before, after = self.frame()
        file_says = own.bos is not None and ("add_bos_token" in own.keys or own.model == "gemma4")
        if len(before) == 1 and not file_says:
            vocabulary = replace(vocabulary, bos=before[0], add_bos=True)
        added = [vocabulary.bos] if vocabulary.add_bos else []
        if added != before and not file_says:
            doubt = f"the GGUF file puts {added} before a text, but {self.path} puts {before}"
            return replace(vocabulary, doubt=doubt)
        return replace(vocabulary, doubt=NO_EOS if after else None)

    def pre_tokenizer_name(self, architecture: str) -> str:
        """GGUF has no room for a pre-tokenizer's steps, only for the name of a known one."""
        *first, last = steps = self.steps("pre_tokenizer")
        # The known patterns match all of a text, so to keep only the matches is to cut at them.
        first = [s | _CUTS if s.items() >= _KEEPS_MATCHES.items() else s for s in first]
        skips = bool(self.spec["model"].get("ignore_merges"))
        best_first = sorted(PRE_TOKENIZERS.items(), key=lambda x: x[1].ignore_merges != skips)
        if last["type"] == "ByteLevel" and not last["add_prefix_space"]:
            for name, known in best_first:
                if name == "inkling2" and not architecture.startswith(name):
                    continue  # gpt-oss has the same steps, under a name that all readers know.
                if first == _first_steps(known) and last["use_regex"] == (known.pattern is None):
                    return name
        raise EmberError(f"{self.path} has an unknown pre-tokenizer: {json.dumps(steps)}")


def _first_steps(known: PreTokenizer) -> list[Json]:
    """The steps that a known pre-tokenizer has in tokenizer.json, before its ByteLevel."""
    steps: list[Json] = []
    if known.single_digits:
        steps.append({"type": "Digits", "individual_digits": True})
    if known.pattern:
        steps.append(_CUTS | {"pattern": {"Regex": known.pattern}})
    return steps


def _flatten(step: Json | None) -> list[Json]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    [inner] = (value for value in step.values() if isinstance(value, list))
    return [leaf for part in inner for leaf in _flatten(part)]


def parse_encoder(content: bytes, source: object) -> tokenizers.Tokenizer:
    """The tokenizer in a tokenizer.json, with truncation, padding and dropout turned off."""
    try:
        encoder: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises the base class.
        raise EmberError(f"{source} is not a tokenizer.json: {error}") from error
    encoder.no_truncation()
    encoder.no_padding()
    if isinstance(encoder.model, tokenizers.models.BPE):
        encoder.model.dropout = None
    return encoder


def read_tokenizer_json(
    path: Path, vocab_size: int, more_tokens: Iterable[tokenizers.AddedToken] = ()
) -> TokenizerJson:
    try:
        content = as_input(path).read_bytes()
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from error
    encoder = parse_encoder(content, path)
    encoder.add_tokens(list(more_tokens))
    spec = json.loads(encoder.to_str())  # The library fills in every default as it writes.

    tokens = [f"[PAD{i}]" for i in range(vocab_size)]
    types: list[int] = [TokenType.UNUSED] * vocab_size
    bytes_as_tokens = spec["model"].get("byte_fallback")
    for token, i in encoder.get_vocab(with_added_tokens=False).items():
        if i >= vocab_size:
            raise EmberError(
                f"{path} does not fit the model: it has token id {i}, "
                f"and the model has {vocab_size} tokens"
            )
        is_byte = bytes_as_tokens and len(token) == 6 and token.startswith("<0x")
        tokens[i], types[i] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:
        # Text-only models keep their tokenizer's image tokens, but have no rows for them.
        if (i := added["id"]) < vocab_size:
            tokens[i] = added["content"]
            types[i] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return TokenizerJson(path, hex_sha256(content), encoder, spec, tokens, types)

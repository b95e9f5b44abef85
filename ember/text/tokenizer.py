"""Text to token ids and back, by a GGUF file's vocabulary or a tokenizer.json."""

from __future__ import annotations

import copy
import json
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ember.errors import EmberError, as_path, check_ids, flag, optional_flag
from ember.formats.encoders import build_encoder, prefixes_first_only, swallows_spaces
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.formats.recorded_paths import recorded_path
from ember.formats.vocabulary import (
    CARRIED_KEY,
    RULES_VERSION,
    TokenType,
    Vocabulary,
    read_vocabulary,
)
from ember.readings import is_first_reading
from ember.text.decoding import Decoder, token_bytes
from ember.text.pieces import encode_pieces

if TYPE_CHECKING:
    from ember.formats.tokenizer_json import TokenizerJson

_SHORT_TEXT = 1000
_LONGEST_JSON = 1 << 26

# Every call sets the encoder's `encode_special_tokens`, so calls must take turns. A fork waits for
# the lock, since a child that inherited it locked could never take it.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock.release)


class Tokenizer:
    """Turns text into token ids and back. Get one from `model.tokenizer` or `from_gguf`."""

    def __init__(
        self, file: GGUFFile, given: TokenizerJson | None = None, rules_version: int = RULES_VERSION
    ) -> None:
        # With a `given` tokenizer.json, the file decides only the BOS rule and the end tokens.
        self._file, self._given = file, given
        self._model_path = file.path.absolute()
        self._vocabulary = read_vocabulary(file.metadata, rules_version)
        self._architecture = file.metadata.text("general.architecture", "")
        self._is_carried = given is None and rules_version > 1 and CARRIED_KEY in file.metadata
        self._path: Path | None = None  # The tokenizer.json's path.
        self._bos_rule: bool | None = None  # `load(bos=)` sets this, and overrules the file.
        # Encoders are slow to build and decoding needs none, so they are built on first use.
        self._encoder: tokenizers.Tokenizer | None = None
        # The first short text, with an encoder that knows only the tokens which that text can use.
        self._first: tuple[str, tokenizers.Tokenizer] | None = None
        if given is not None:
            self._vocabulary = given.in_place_of(self._vocabulary)
            self._path, self._encoder = given.path.absolute(), given.encoder
            self._sha256 = given.sha256

    def __repr__(self) -> str:
        source = self._path or self._model_path
        return f"<ember.Tokenizer, {len(self._vocabulary.tokens)} tokens from {source}>"

    def __copy__(self) -> Tokenizer:
        """Without this, a copy would go through `__reduce__` and read the file again."""
        other = object.__new__(Tokenizer)
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[object, ...]:
        files = self._model_path, self._path, len(self._vocabulary.tokens), self._sha256
        return _unpickled, (*files, self._bos_rule, self._vocabulary.rules_version)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Tokenizer:
        """Open a tokenizer without loading a model.

        Args:
            path: A model's GGUF file, or one that holds only a vocabulary.

        Returns:
            The tokenizer.
        """
        tokenizer = cls(open_gguf(as_path(path)))
        tokenizer._whole_encoder()
        return tokenizer

    def _carried(self) -> bytes:
        """The tokenizer.json that the GGUF file carries in its metadata."""
        return self._file.metadata.text(CARRIED_KEY, longest=_LONGEST_JSON).encode()

    def _whole_encoder(self) -> tokenizers.Tokenizer:
        if self._encoder is None and self._is_carried:
            from ember.formats.tokenizer_json import parse_encoder

            self._encoder = parse_encoder(self._carried(), f"{self._file.path}: {CARRIED_KEY}")
            self._encoder.post_processor = None  # It may trim the spaces off a token's span.
        elif self._encoder is None:
            self._encoder = build_encoder(self._vocabulary, self._architecture)
        return self._encoder

    def _encoder_for(self, text: str) -> tokenizers.Tokenizer:
        """A first, short text gets a small encoder: a whole one doubles a command's start-up."""
        is_first = self._encoder is None and self._first is None and not self._is_carried
        if is_first and len(text) <= _SHORT_TEXT and self._vocabulary.model == "gpt2":
            self._first = text, build_encoder(self._vocabulary, self._architecture, text)
        return self._first[1] if self._first and self._first[0] == text else self._whole_encoder()

    @cached_property
    def _sha256(self) -> str:
        """The hash of the tokenizer.json, or else of the `tokenizer.ggml.` keys as sorted JSON.

        A tokenizer.json that the file carries follows those keys.
        """
        keys = json.dumps(dict(self._vocabulary.keys), sort_keys=True)
        carried = self._carried() if self._is_carried else b""
        return hex_sha256(keys.encode() + carried)

    @property
    def bos_id(self) -> int | None:
        """The id of the beginning-of-sequence token (BOS), or None if there is none."""
        return self._vocabulary.bos

    @property
    def end_ids(self) -> frozenset[int]:
        """The ids of all the tokens that end generation."""
        return self._vocabulary.end_ids

    def encode(self, text: str, add_bos: bool | None = False, special: bool = False) -> list[int]:
        """Turn text into token ids. Unlike `Model.tokenize`, by default it reads plain text only.

        Args:
            text: The text.
            add_bos: Whether BOS is put first. None does as the file says. A text that already
                starts with BOS never gets a second.
            special: Whether text such as `<|im_end|>` becomes that control token.

        Returns:
            The ids.
        """
        add_bos, special = optional_flag("add_bos", add_bos), flag("special", special)
        if add_bos is None:
            self._vocabulary.refuse_doubt()
        return self._with_bos(self._encoding(text, special).ids, add_bos)

    def _encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Texts and the tokens between them, as one prompt. A text gives no control token."""
        swallows = swallows_spaces(self._vocabulary, self._architecture)
        is_from_json = self._given or self._is_carried
        if not (is_from_json or swallows or prefixes_first_only(self._vocabulary)):
            each = (self.encode(p) if isinstance(p, str) else [p] for p in pieces if p != "")
            return list(chain.from_iterable(each))
        for piece in pieces:
            if isinstance(piece, str):
                _check_text(piece)
        with _lock:
            return encode_pieces(self._whole_encoder(), pieces)

    def _without_suppressed(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """A row of logits, with minus infinity for the tokens that the file rules out."""
        if not self._vocabulary.suppressed:
            return logits
        allowed = logits.copy()
        allowed[[i for i in self._vocabulary.suppressed if i < len(logits)]] = -np.inf
        if allowed.max() == -np.inf:
            raise self._vocabulary.keys.error("suppress_tokens", "leaves no token to choose")
        return allowed

    def _with_bos(self, ids: list[int], add_bos: bool | None) -> list[int]:
        if not (self._vocabulary.add_bos if add_bos is None else add_bos):
            return ids
        if self.bos_id is None:
            raise self._vocabulary.keys.error("bos_token_id", "is missing, so no BOS can be added")
        return ids if ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _encoding(self, text: str, special: bool) -> tokenizers.Encoding:
        _check_text(text)
        with _lock:
            encoder = self._encoder_for(text)
            encoder.encode_special_tokens = not special
            encoding: tokenizers.Encoding = encoder.encode(text, add_special_tokens=False)
            return encoding

    def byte_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Tokenize a text, and say where each token came from.

        Args:
            text: The text. Control tokens are read as such, and no BOS is added.

        Returns:
            `(id, (start, end))` for each token, as offsets into the text's UTF-8 bytes. A token
            that is only a part of a character gets the whole character's span.
        """
        encoding = self._encoding(text, special=True)
        at = list(accumulate((len(character.encode()) for character in text), initial=0))
        spans = [(at[start], at[end]) for start, end in encoding.offsets]
        return list(zip(encoding.ids, spans, strict=True))

    def decode(self, ids: Iterable[int]) -> str:
        """Turn token ids into text.

        Args:
            ids: The ids.

        Returns:
            The text. Control tokens are spelled out, and bytes that are not UTF-8 become U+FFFD.
        """
        return self._decoder().whole(check_ids(ids, len(self._vocabulary.tokens)))

    def labels(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text, with its leading space.

        Args:
            ids: The token ids.

        Returns:
            A text for each id. A byte that is only a part of a character is written out, as in
            `\\xf0\\x9f`.
        """
        return [piece.decode(errors="backslashreplace") for piece in self.token_bytes(ids)]

    def token_bytes(self, ids: Iterable[int]) -> list[bytes]:
        """Each token's bytes.

        Args:
            ids: The token ids.

        Returns:
            Bytes for each id, which may be only a part of a character.
        """
        return [token_bytes(self._vocabulary, token) for token in check_ids(ids, 2**31)]

    def ordinary_ids(self) -> list[int]:
        """The ids of the tokens that are text, and not control tokens, bytes or padding."""
        return [i for i, kind in enumerate(self._vocabulary.types) if kind == TokenType.NORMAL]

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize text that follows other tokens, such as an answer after a prompt.

        Args:
            text: The text, with any space that it should begin with.

        Returns:
            The ids, with no BOS, and without the space that SentencePiece puts before a text.
        """
        ids = self.encode(text, special=True)
        if len(b"".join(self.token_bytes(ids))) <= len(text.encode()):
            return ids
        # SentencePiece has added a space, which it does only at the start of a text.
        before, joined = (self.encode(f"\n{each}", special=True) for each in ("", text))
        if joined[: len(before)] != before:
            raise EmberError(f"{text!r:.100} cannot be tokenized by itself: give its ids")
        return joined[len(before) :]

    def _decoder(self, after: Sequence[int] = ()) -> Decoder:
        return Decoder(self._vocabulary, after)


# The rest of ember needs these too, but they are no part of the public class.


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return tokenizer._vocabulary


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The ids with a BOS first, if the file asks for one."""
    tokenizer._vocabulary.refuse_doubt()
    return tokenizer._with_bos(ids, None)


def with_bos_rule(tokenizer: Tokenizer, bos: bool | None) -> Tokenizer:
    """The same tokenizer, but it puts a BOS before every text, or none. None changes nothing."""
    if bos is None:
        return tokenizer
    if bos and tokenizer.bos_id is None:
        raise EmberError("this model has no BOS token, so none can be put before its texts")
    other = copy.copy(tokenizer)
    other._vocabulary = replace(tokenizer._vocabulary, add_bos=bos, doubt=None)
    other._bos_rule = bos
    return other


def bos_rule_of(tokenizer: Tokenizer) -> bool | None:
    return tokenizer._bos_rule


def spell(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode ids that may lie in the padding past the vocabulary."""
    return tokenizer._decoder().whole(ids)


def describe_tokenizer(tokenizer: Tokenizer) -> Json:
    return {
        "path": tokenizer._path and recorded_path(tokenizer._path),
        "sha256": tokenizer._sha256,
        "rules_version": tokenizer._vocabulary.rules_version,
        **({} if tokenizer._bos_rule is None else {"bos": tokenizer._bos_rule}),
    }


def by_rules(tokenizer: Tokenizer, version: int) -> Tokenizer:
    """The tokenizer as the recording ember read its files, with the file's own rule for the BOS."""
    is_same = version == tokenizer._vocabulary.rules_version and tokenizer._bos_rule is None
    if is_same and not is_first_reading():
        return tokenizer
    return Tokenizer(tokenizer._file, tokenizer._given, version)


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise EmberError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EmberError(f"the text is not valid Unicode at character {error.start}") from None


def _unpickled(
    model: Path,
    json_path: Path | None,
    size: int,
    sha256: str,
    bos: bool | None,
    rules_version: int = 3,  # A pickle that does not say is from before version 4.
) -> Tokenizer:
    from ember.formats.tokenizer_json import read_tokenizer_json

    given = None if json_path is None else read_tokenizer_json(json_path, size)
    tokenizer = Tokenizer(open_gguf(model), given, rules_version)
    if tokenizer._sha256 != sha256:
        raise EmberError(f"{json_path or model} has another vocabulary than the pickled one")
    return with_bos_rule(tokenizer, bos)

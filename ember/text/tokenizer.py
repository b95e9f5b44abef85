"""Text to token ids and back, by a GGUF file's vocabulary or a tokenizer.json."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate
from pathlib import Path

import tokenizers

from ember.errors import EmberError, as_path, check_ids
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.tokenizer_json import read_tokenizer_json
from ember.formats.vocabulary import Vocabulary, read_vocabulary
from ember.text.decoding import Decoder
from ember.text.encoders import build_encoder

_SHORT_TEXT = 1000


class Tokenizer:
    """Get one from `Tokenizer.from_gguf` or `model.tokenizer`."""

    def __init__(self, vocabulary: Vocabulary, build: Callable[..., tokenizers.Tokenizer]) -> None:
        self._vocabulary = vocabulary
        self._encoder = cache(build)  # The slow part, which decoding does not need.
        self._first_text: str | None = None
        self._lock = threading.Lock()
        self._path: Path | None = None  # Of a tokenizer.json.

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Tokenizer:
        """Open a model's vocabulary, or a file that holds nothing else."""
        tokenizer = cls._from_file(open_gguf(as_path(path)))
        tokenizer._encoder()
        return tokenizer

    @classmethod
    def _from_file(cls, file: GGUFFile) -> Tokenizer:
        vocabulary = read_vocabulary(file.metadata)
        architecture = file.metadata.text("general.architecture", "")
        return cls(vocabulary, partial(build_encoder, vocabulary, architecture))

    @classmethod
    def _from_json(cls, path: Path, file: GGUFFile, vocab_size: int) -> Tokenizer:
        """The tokens are the JSON file's. The BOS rule and the end tokens remain the model's."""
        parsed = read_tokenizer_json(path, vocab_size)
        vocabulary = replace(
            read_vocabulary(file.metadata),
            model="gpt2" if parsed.byte_level else "llama",
            tokens=parsed.tokens,
            types=parsed.types,
            add_space_prefix=parsed.add_space_prefix,
        )
        tokenizer = cls(vocabulary, lambda *_: parsed.encoder)
        tokenizer._path, tokenizer._sha256 = path, parsed.sha256
        return tokenizer

    @cached_property
    def _sha256(self) -> str:
        """Of the tokenizer.json, or else of the file's `tokenizer.ggml.` keys as sorted JSON."""
        keys = json.dumps(dict(self._vocabulary.keys), sort_keys=True)
        return hashlib.sha256(keys.encode()).hexdigest()

    @property
    def bos_id(self) -> int | None:
        return self._vocabulary.bos

    @property
    def end_ids(self) -> frozenset[int]:
        """Every token that ends generation."""
        return self._vocabulary.end_ids

    def encode(self, text: str, add_bos: bool | None = False, special: bool = False) -> list[int]:
        """`add_bos=None` does as the file says; a text that starts with BOS never gets a second.

        With `special`, text such as `<|im_end|>` becomes that control token.
        """
        return self._with_bos(self._encoding(text, special).ids, add_bos)

    def _with_bos(self, ids: list[int], add_bos: bool | None) -> list[int]:
        if not (self._vocabulary.add_bos if add_bos is None else add_bos):
            return ids
        if self.bos_id is None:
            raise self._vocabulary.keys.error("bos_token_id", "is missing, so no BOS can be added")
        return ids if ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _encoding(self, text: str, special: bool) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise EmberError(f"expected text, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise EmberError(f"the text is not valid Unicode at character {error.start}") from None
        with self._lock:
            # A command often has one prompt, and a whole encoder would double its start-up time.
            if not self._encoder.cache_info().currsize and self._vocabulary.model == "gpt2":
                self._first_text = text if len(text) <= _SHORT_TEXT else None
            encoder = self._encoder(text) if text == self._first_text else self._encoder()
            encoder.encode_special_tokens = not special
            encoding: tokenizers.Encoding = encoder.encode(text, add_special_tokens=False)
            return encoding

    def _byte_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Each token but an added BOS, with the span of whole characters that it came from."""
        encoding = self._encoding(text, special=True)
        at = list(accumulate((len(character.encode()) for character in text), initial=0))
        spans = [(at[start], at[end]) for start, end in encoding.offsets]
        return list(zip(encoding.ids, spans, strict=True))

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are spelled out. Bytes that are not UTF-8 become U+FFFD."""
        return self._decoder().whole(check_ids(ids, len(self._vocabulary.tokens)))

    def _labels(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text, leading space included."""
        return [self._decoder(after=[-1]).whole([token]) for token in ids]

    def _decoder(self, after: Sequence[int] = ()) -> Decoder:
        return Decoder(self._vocabulary, after)

"""Turns token ids into text, one token at a time, without splitting a character."""

import codecs
from collections.abc import Iterable, Sequence

from ember.formats.encoders import SPACE_MARK
from ember.formats.vocabulary import TokenType, Vocabulary

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + i): bytes([byte]) for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


def token_bytes(vocabulary: Vocabulary, token_id: int) -> bytes:
    if vocabulary.model == "none":
        return b"<%d>" % token_id
    if token_id >= len(vocabulary.tokens) or vocabulary.types[token_id] == TokenType.UNUSED:
        return b""  # Padding that rounds the embedding up.
    token, kind = vocabulary.tokens[token_id], vocabulary.types[token_id]
    if vocabulary.model != "gpt2":
        return _BYTE_TOKENS.get(token) or token.replace(SPACE_MARK, " ").encode()
    if kind != TokenType.NORMAL:
        return token.encode()
    return b"".join([_BYTE_OF.get(character) or character.encode() for character in token])


class Decoder:
    """The pieces that `feed` and `flush` return join to the text of all the tokens fed."""

    def __init__(self, vocabulary: Vocabulary, after: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # SentencePiece puts a space before the text, which is no part of it.
        self._at_start = vocabulary.add_space_prefix and all(t == vocabulary.bos for t in after)

    def keep_first_space(self) -> None:
        self._at_start = False

    def feed(self, token_id: int) -> str:
        piece = token_bytes(self._vocabulary, token_id)
        if self._at_start and token_id != self._vocabulary.bos:
            piece, self._at_start = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """An unfinished character, as U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def whole(self, ids: Iterable[int]) -> str:
        return "".join(map(self.feed, ids)) + self.flush()

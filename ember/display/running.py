"""Turns tokens back into text that reads as it was typed."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ember.display.labels import printable

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # The bytes of a character but its first.
# These belong to the character before them, as accents do: joiners, skin tones and a flag's tags.
_ATTACHED = r"[\u200c\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]"
_FLAG = r"[\U0001f1e6-\U0001f1ff]{2}"
_SEEN_AS_ONE = re.compile(rf"(?:{_FLAG}|.)(?:\u200d[^\x00-\u200d]|{_ATTACHED})*", re.DOTALL)
_KEPT = re.compile(rf"[\t\n]|{_ATTACHED}")
_SHAPELESS = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Unicode's categories


class Stretch(NamedTuple):
    """The fewest tokens that make whole characters, by their indices, and their text."""

    tokens: range
    text: str


def legible(text: str) -> str:
    """Escapes what has no shape of its own, such as a control character, and keeps the layout."""
    if text.isprintable():
        return text
    return "".join(
        printable(c) if unicodedata.category(c) in _SHAPELESS and not _KEPT.match(c) else c
        for c in text
    )


def _boundaries(whole: bytes) -> set[int]:
    """The offsets at which a character begins, and that of the end."""
    found, offset = {0, len(whole)}, 0
    for character in _SEEN_AS_ONE.findall(whole.decode(errors="surrogateescape")):
        if not unicodedata.category(character[0]).startswith("M"):
            found.add(offset)
        offset += len(character.encode(errors="surrogateescape"))
    return found


def stretches(pieces: Sequence[bytes]) -> list[Stretch]:
    """A character is what a reader takes for one: an accent stays with its letter.

    Bytes that make no character are written as escapes.
    """
    whole = b"".join(pieces)
    ends = _boundaries(whole)
    found, first, start = [], 0, 0
    for stop, end in enumerate(accumulate(map(len, pieces)), 1):
        if end in ends:
            text = whole[start:end].decode(errors="backslashreplace")
            found.append(Stretch(range(first, stop), text))
            first, start = stop, end
    return found


def excerpt(pieces: Sequence[bytes]) -> str:
    """The text of tokens that were cut from a longer one, less any half character at its ends."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    return decoder.decode(b"".join(pieces).lstrip(_CONTINUATIONS))

"""What counts as a word, and where a space stands before one."""

import unicodedata

_JOINERS = "\u200c\u200d"
# Unicode puts Thai after the scripts that write spaces between words, and Chinese later still.
_THAI = "\u0e00"


def in_a_word(character: str) -> bool:
    """Vowel signs and accents are marks, which a regular expression does not count as letters."""
    return any(
        c.isalnum() or c == "_" or c in _JOINERS or unicodedata.category(c)[0] == "M"
        for c in character
    )


def needs_a_space(before: str, text: str) -> bool:
    """Whether `text` begins with a word that would follow `before` only after a space."""
    return text[:1].isalnum() and text[0] < _THAI and not before[-1:].isspace()

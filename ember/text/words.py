"""What counts as a word, and where one ends."""

import unicodedata

_JOINERS = "\u200c\u200d"
# The scripts that write no space between words, by how Unicode's names of their characters begin.
_UNSPACED = (
    *("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)


def in_a_word(text: str) -> bool:
    """Whether any character belongs to a word.

    Vowel signs and accents are marks, which a regular expression does not count as letters.
    """
    return any(
        c.isalnum() or c == "_" or c in _JOINERS or unicodedata.category(c)[0] == "M" for c in text
    )


def is_unspaced(text: str) -> bool:
    """Whether any character is of a script that writes no space between words."""
    return any(unicodedata.name(c, "").startswith(_UNSPACED) for c in text)


def cuts_a_word(text: str, at: int) -> bool:
    """Whether the characters on both sides of `at` are known to belong to one word."""
    before, after = text[max(at - 1, 0) : at], text[at : at + 1]
    return in_a_word(before) and in_a_word(after) and not is_unspaced(before + after)

"""Finds a piece of text among a prompt's tokens."""

import re
from itertools import accumulate, pairwise

from ember.errors import EmberError, warn, whole_number
from ember.text.tokenizer import Tokenizer
from ember.text.words import in_a_word


def _cuts_a_word(text: str, at: int) -> bool:
    return in_a_word(text[:at][-1:]) and in_a_word(text[at : at + 1])


def find_text(tokenizer: Tokenizer, ids: list[int], text: str, occurrence: int | None) -> list[int]:
    if not isinstance(text, str) or not text:
        raise EmberError(f"expected some text to find, not {text!r}")
    pieces = tokenizer.token_bytes(ids)
    whole = b"".join(pieces).decode(errors="surrogateescape")
    spans = [match.span() for match in re.finditer(re.escape(text), whole)]
    if not spans:
        raise EmberError(f"{text!r} is not in the prompt {tokenizer.labels(ids)!r:.300}")
    words = [span for span in spans if not any(_cuts_a_word(whole, at) for at in span)]
    spans = words or spans
    if occurrence is not None:
        number = whole_number("occurrence", occurrence, -len(whole))
        if not 0 < abs(number) <= len(spans):
            raise EmberError(
                f"{text!r} occurs {len(spans)} time(s), so the occurrence cannot be {number}: "
                "count from 1, or back from -1"
            )
        spans = [spans[number - 1 if number > 0 else number]]
    extents = list(pairwise(accumulate(map(len, pieces), initial=0)))
    positions: set[int] = set()
    for span in spans:
        start, end = (len(whole[:at].encode(errors="surrogateescape")) for at in span)
        own = [i for i, (first, last) in enumerate(extents) if first < end and start < last]
        positions.update(own)
        covered = b"".join(pieces[own[0] : own[-1] + 1]).decode(errors="replace")
        if covered.strip() != text.strip():
            warn(
                f"{text!r} is only a part of the tokens {covered!r}, whose positions are given. "
                "Find that text to take them whole"
            )
    return sorted(positions)

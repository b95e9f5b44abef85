"""The one rule by which an answer's text follows a prompt: its space, and then its tokens."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

from ember.errors import EmberError
from ember.formats.vocabulary import TokenType
from ember.row_tokens import RowToken, shared_length
from ember.text.encoded import Encoded
from ember.text.tokenizer import Tokenizer, vocabulary_of
from ember.text.words import in_a_word, is_unspaced

_TAIL = 32  # An answer can change how no more than this many of a prompt's last tokens are cut.
_FAR_INTO_A_WORD = 4  # letters. Chance takes fewer: "a" and "cat" begin with the token " ac".
_AS_TYPED = "give the answer's ids, or --exact-answers"
_ENDS_A_CLAUSE = ".,:;!?%…"
_BEGINS_A_WORD = "$€£#@"
_APOSTROPHES = "'\u2019"
_ORDINALS = ("st", "nd", "rd", "th")


class Answered(NamedTuple):
    """The ids of some prompts that share their answers, such as a pair, and of those answers."""

    prompts: list[list[int]]
    answers: list[list[int]]


class _Joined(NamedTuple):
    """A prompt's and an answer's tokens, as they are when the two texts are tokenized as one."""

    prompt: list[int]
    answer: list[int]
    #: The end of the prompt's text that has become a part of the answer's first token.
    moved: bytes = b""


def join_answers(
    prompts: Sequence[Encoded], texts: list[str], may_change: bool, single: bool, exact: bool
) -> Answered:
    """See `Reader.answered`. The first prompt decides each answer's space."""
    tokenizer, ids = prompts[0].get_tokenizer(), [prompt.ids for prompt in prompts]
    tails = [_tail_of(tokenizer, each) for each in ids]
    if not exact:
        space = prompts[0].space_before_reply()
        texts = [  # Whoever lists both "Yes" and " Yes" means two tokens.
            text if f" {text}" in texts else _as_meant(tokenizer, tails[0], text, space)
            for text in texts
        ]
    joins = [
        [_join(tokenizer, own, tail, text) for text in texts]
        for own, tail in zip(ids, tails, strict=True)
    ]
    answers = [each.answer for each in joins[0]]
    agree = all(
        each.prompt == row[0].prompt and each.answer == answer
        for row in joins
        for each, answer in zip(row, answers, strict=True)
    )
    if may_change and agree and not (single and any(each.moved.strip() for each in joins[0])):
        ids = [row[0].prompt for row in joins]
    else:
        answers = list(map(partial(_after_fixed, tokenizer, ids[0]), joins[0], texts))
    # Many vocabularies have no token for a space and a digit. The digit is read after the space.
    lead = answers[0][:1]
    is_shared = all(len(answer) > 1 and answer[:1] == lead for answer in answers)
    if single and may_change and is_shared and tokenizer.token_bytes(lead)[0].isspace():
        return Answered([own + lead for own in ids], [answer[1:] for answer in answers])
    return Answered(ids, answers)


def _tail_of(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of a prompt's last tokens, back to any control token, image or clip."""
    types = vocabulary_of(tokenizer).types
    marks = TokenType.CONTROL, TokenType.USER_DEFINED

    def is_text(token: int) -> bool:
        if isinstance(token, RowToken) or token >= len(types):
            return False
        return types[token] not in marks or tokenizer.token_bytes([token])[0].isspace()

    last = list(takewhile(is_text, reversed(ids[-_TAIL:])))
    return b"".join(tokenizer.token_bytes(reversed(last))).decode(errors="ignore")


def _as_meant(tokenizer: Tokenizer, before: str, answer: str, space: str | None) -> str:
    """The answer with the space that belongs between it and the text `before` it.

    People and spreadsheets drop the space that begins a word's token, or type it on both sides.
    `space` is what a chat template writes there, if the answer is a whole reply.
    """
    if re.search(r"\S \Z", before) and re.match(r" \S", answer):
        return answer[1:]
    if space is not None:
        return space + answer if answer[:1].strip() else answer
    last, first = before[-1:], answer[:1]
    if not (last.strip() and first.isalnum()) or is_unspaced(last + first):
        return answer
    if in_a_word(last):
        spaced = _begins_a_word(tokenizer, before, answer)
    else:
        spaced = _has_space_after_mark(before, first)
    if spaced is None:
        near, start = before[-20:], answer[:20]
        raise EmberError(
            f"the answer {answer!r:.60} has two readings. For {f'{near} {start}'!r}, write its "
            f"space. For {near + start!r}, {_AS_TYPED}"
        )
    return f" {answer}" if spaced else answer


def _begins_a_word(tokenizer: Tokenizer, before: str, answer: str) -> bool | None:
    """Whether an answer begins a new word, or ends the prompt's last. None if it may do either."""
    stem = "".join(takewhile(in_a_word, reversed(before)))[::-1]
    word = "".join(takewhile(in_a_word, answer))
    if stem[-1] == "_" or (stem[-1].isdigit() and (word[0].isdigit() or word in _ORDINALS)):
        return False

    def single(text: str) -> int | None:
        ids = tokenizer.encode_continuation(text)
        return ids[0] if len(ids) == 1 else None

    alone, whole = single(f" {word}"), single(f" {stem}{word}")
    if whole is not None:  # Vocabularies list their commoner tokens first.
        return None if alone is not None and alone < whole else False
    [start] = tokenizer.labels(tokenizer.encode_continuation(f" {stem}{word}")[:1])
    if len(start.strip()) >= len(stem) + _FAR_INTO_A_WORD:  # As " unbelie" in "unbelievable".
        return None if alone is not None else False
    is_an_ending = alone is None and word.isalpha() and (word.islower() or len(word) == 1)
    return not (is_an_ending and single(word) is not None)


def _has_space_after_mark(before: str, first: str) -> bool | None:
    """Whether a word that begins with `first` is set apart from the mark that ends `before`."""
    mark = before[-1]
    earlier, category = before.rstrip(mark)[-1:], unicodedata.category(mark)
    if category in ("Ps", "Pi") or mark in _BEGINS_A_WORD:
        return False
    if mark in _APOSTROPHES and in_a_word(earlier):
        return False
    if mark in "\"'`" or (mark == "*" and not first.isdigit()):  # These open and close alike.
        return bool(earlier.strip()) and earlier not in "([{=:"
    if mark in ".,:" and earlier.isdigit() and first.isdigit():  # 3.14, but 1, 2, 3, 4.
        return bool(re.search(rf"\d{re.escape(mark)} \d", before))
    if mark == "." and in_a_word(earlier) and first.islower():  # np.array, but e.g. this.
        return None
    if mark in _ENDS_A_CLAUSE or category in ("Pe", "Pf", "So"):
        return True
    # A sign such as = or -> has a space on both sides, or on neither.
    sign = before.split()[-1]
    if in_a_word(sign):
        return False
    is_a_prefix_too = sign in ("-", "--", "<", "</", "/", "\\")  # As in -5 and <div>.
    return True if not is_a_prefix_too or f"{sign} " in before else None


def _join(tokenizer: Tokenizer, ids: list[int], before: str, answer: str) -> _Joined:
    """Tokenize `answer` after the tokens `ids`, whose text ends in `before`.

    A token that spans the join is the answer's.
    """
    own, both = (tokenizer.encode(text, special=True) for text in (before, before + answer))
    n_same = shared_length(own, both)
    kept = len(ids) - (len(own) - n_same)
    if not before or kept < 0 or ids[kept:] != own[n_same:]:
        return _Joined(ids, tokenizer.encode_continuation(answer))
    rest, both = b"".join(tokenizer.token_bytes(own[n_same:])), both[n_same:]
    ends = accumulate(map(len, tokenizer.token_bytes(both)))
    inside = list(takewhile(lambda end: end <= len(rest), ends)) if rest else []
    moved = rest[inside[-1] :] if inside else rest
    return _Joined(ids[:kept] + both[: len(inside)], both[len(inside) :], moved)


def _after_fixed(tokenizer: Tokenizer, ids: list[int], joined: _Joined, answer: str) -> list[int]:
    """The answer's tokens after a prompt whose own tokens must stay as they are."""
    if joined.prompt == ids:
        return joined.answer
    if joined.moved.isspace() and answer[:1].strip():
        [token] = tokenizer.labels(joined.answer[:1])
        raise EmberError(
            f"the prompt ends in a space, which belongs to the answer's token {token!r}: take it "
            "off the prompt. To keep the two apart, give the answer's ids"
        )
    return tokenizer.encode_continuation(answer)

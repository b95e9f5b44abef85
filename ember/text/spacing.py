"""The one rule for whether a space stands between a prompt's text and an answer's.

People and spreadsheets drop the space that begins a word's token, or type it on both sides. Each
judgement here is True for a space, False for none, and None where the texts could be either.
"""

import re
import unicodedata
from itertools import takewhile

from ember.errors import EmberError
from ember.text.tokenizer import Tokenizer
from ember.text.words import in_a_word, is_unspaced

_ENDS_A_CLAUSE = ".,:;!?%…"
_BEGINS_A_WORD = "$€£#@"
# Marks that begin an answer as a letter would: -5, $5, "Hello" and (A), but not -known or (x).
_MARKED_WORD = re.compile(rf'[-+]\d|[{_BEGINS_A_WORD}"“]\w|[(\[][A-Z]')
_ENDINGS_OF_NUMBERS = ("s", "st", "nd", "rd", "th")

# Vocabularies list their commoner tokens first, so an id tells roughly how rare its token is.
_COMMONEST = 1000  # The ids of " is" and " he" lie below this, and that of " el" above.
_FAR_RARER = 4  # times the id. " ld" is that much rarer than " world", and " ran" not than " Iran".
_FAR_INTO_A_WORD = 4  # letters. Chance takes fewer: "a" and "cat" begin with the token " ac".


def as_meant(tokenizer: Tokenizer, before: str, answers: list[str], space: str | None) -> list[str]:
    """The answers that are compared after the text `before`, each with the space that it needs.

    `space` is what a chat template writes there, if the answers are whole replies.
    """
    if re.search(r"\S \Z", before):
        return [each[1:] if re.match(r" \S", each) else each for each in answers]
    verdicts = {
        each: _needs_a_space(tokenizer, before, each) if space is None else bool(space)
        for each in answers
        if each[:1].strip() and f" {each}" not in answers  # To list both forms is to mean both.
    }
    # Where the other answers agree, they settle one that is in doubt.
    settled = {verdict for each, verdict in verdicts.items() if each[0].isalnum()} - {None}
    settled |= {True} if any(each[:1] == " " for each in answers) else set()
    for each in [each for each, verdict in verdicts.items() if verdict is None]:
        if len(settled) != 1:
            near, start = before[-20:], each[:20]
            raise EmberError(
                f"the answer {each!r:.60} has two readings. For {f'{near} {start}'!r}, write its "
                f"space. For {near + start!r}, give the answer's ids, or --exact-answers"
            )
        [verdicts[each]] = settled
    return [f" {each}" if verdicts.get(each) else each for each in answers]


def _needs_a_space(tokenizer: Tokenizer, before: str, answer: str) -> bool | None:
    last, first, is_marked = before[-1:], answer[0], bool(_MARKED_WORD.match(answer))
    if not (last.strip() and (first.isalnum() or is_marked)) or is_unspaced(last + first):
        return False
    if not in_a_word(last):
        return _after_a_mark(before, answer)
    if last.isdigit() and (first.isdigit() or first in "-+"):
        return bool(re.search(r"\d -?\d+\Z", before))  # 1745, but 1 2 3 4.
    if is_marked:
        return True
    stem = "".join(takewhile(in_a_word, reversed(before)))[::-1]
    word = "".join(takewhile(in_a_word, answer))
    if last == "_" or (last.isdigit() and word in _ENDINGS_OF_NUMBERS):
        return False
    return False if word == "s" and len(stem) > 1 else _is_a_new_word(tokenizer, stem, word)


def _is_a_new_word(tokenizer: Tokenizer, stem: str, word: str) -> bool | None:
    """Whether `word` stands by itself, and is not the rest of the prompt's last word, `stem`."""
    spaced, whole = map(tokenizer.encode_continuation, (f" {word}", f" {stem}{word}"))
    is_known = len(spaced) == 1
    if len(whole) == 1:
        return None if is_known and spaced[0] < _FAR_RARER * whole[0] else False
    first, start = tokenizer.labels([spaced[0], whole[0]])
    if len(start.strip()) >= len(stem) + _FAR_INTO_A_WORD:  # As " unbelie" in "unbelievable".
        return None if is_known else False
    if not (word.isalpha() and (word.islower() or len(word) == 1)):
        return True
    bare = tokenizer.encode_continuation(word)
    if first.isspace():  # The vocabulary begins no word in this way.
        return len(bare) > 1
    if len(bare) == 1 and not is_known:  # An ending, or a word of a language that it barely knows.
        return None
    # After a rare word, a common ending may be a piece of it, as in "Eiff" and "el". So may
    # anything that is spelled in far fewer tokens together with it, as "tokeni" and "zation" are.
    n_stem = len(tokenizer.encode_continuation(f" {stem}"))
    is_an_ending = is_known and len(bare) == 1 and bare[0] < _COMMONEST < spaced[0]
    return None if n_stem > 1 and (is_an_ending or len(whole) + 2 <= n_stem + len(spaced)) else True


def _after_a_mark(before: str, answer: str) -> bool | None:
    """Whether the answer's first word is set apart from the mark that ends `before`."""
    mark, first = before[-1], answer[0]
    earlier, category = before.rstrip(mark)[-1:], unicodedata.category(mark)
    if category in ("Ps", "Pi") or mark in _BEGINS_A_WORD:
        return False
    if mark in "'\u2019" and in_a_word(earlier):
        return earlier == "s"  # The students' books, but it's and O'Brien.
    if mark in "\"'`":  # These open and close alike.
        return bool(earlier.strip()) and earlier not in "([{=:"
    if mark == "*" and not first.isdigit():
        return bool(earlier.strip())
    if mark in ".,:" and earlier.isdigit() and first.isdigit():  # 3.14, but 1, 2, 3, 4.
        return bool(re.search(rf"\d{re.escape(mark)} \d", before))
    if mark == "." and in_a_word(earlier) and first.islower():  # np.array, but e.g. this.
        return None
    if re.search(r"\b[A-Z]\.\Z", before) and re.match(r"[A-Z](\.|\Z)", answer):  # U.S., but J. K.
        return None
    if mark in ",:;" and re.search(rf"[^\W\d]{mark}[^\W\d]", before):  # As in hot:cold big:small.
        return f"{mark} " in before
    if mark in _ENDS_A_CLAUSE or category in ("Pe", "Pf", "So"):
        return True
    # A sign such as = or -> has a space on both sides, or on neither.
    sign = before.split()[-1]
    if in_a_word(sign):
        return False
    is_a_prefix_too = sign in ("-", "--", "<", "</", "/", "\\")  # As in -5 and <div>.
    return True if not is_a_prefix_too or f"{sign} " in before else None

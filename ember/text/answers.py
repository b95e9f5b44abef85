"""The one rule by which an answer's text is tokenized after a prompt."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

from ember.errors import EmberError
from ember.formats.vocabulary import TokenType
from ember.row_tokens import RowToken, shared_length
from ember.text.encoded import Encoded
from ember.text.spacing import as_meant
from ember.text.thoughts import Reply, style_of
from ember.text.tokenizer import Tokenizer, vocabulary_of

_TAIL = 32  # An answer can change how no more than this many of a prompt's last tokens are cut.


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
    """Tokenize answers for `Reader.answered`. The first prompt decides each answer's space."""
    tokenizer, ids = prompts[0].get_tokenizer(), [prompt.ids for prompt in prompts]
    if may_change:
        ids = [_before_answer(tokenizer, prompt, texts) for prompt in prompts]
    tails = [_tail_of(tokenizer, each) for each in ids]
    if not exact:
        texts = as_meant(tokenizer, tails[0], texts, prompts[0].space_before_reply())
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
    # The digits of "the year 19" are given, so they never become a part of the answer " 1945".
    moved = [each.moved.strip() for each in joins[0]]
    if may_change and agree and not any(text if single else text[-1:].isdigit() for text in moved):
        ids = [row[0].prompt for row in joins]
    else:
        answers = list(map(partial(_after_fixed, tokenizer, ids[0]), joins[0], texts))
    # Many vocabularies have no token for a space and a digit. The digit is read after the space.
    lead = answers[0][:1]
    is_shared = all(len(answer) > 1 and answer[:1] == lead for answer in answers)
    if single and may_change and is_shared and tokenizer.token_bytes(lead)[0].isspace():
        return Answered([own + lead for own in ids], [answer[1:] for answer in answers])
    return Answered(ids, answers)


def _before_answer(tokenizer: Tokenizer, prompt: Encoded, texts: list[str]) -> list[int]:
    """A thinking model's answer follows an empty thought, unless it has a thought's marks."""
    if not (prompt.chat and prompt.chat.new_turn and (style := style_of(tokenizer))):
        return prompt.ids
    if any(mark in text for mark in style.marks for text in texts):
        return prompt.ids
    way = Reply(tokenizer, prompt.ids).way_to_answer(prompt.chat.unthinking)
    joined = _join(tokenizer, prompt.ids, _tail_of(tokenizer, prompt.ids), way)
    return joined.prompt + joined.answer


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

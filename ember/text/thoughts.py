"""Tells the thought in a model's reply from its answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ember.formats.vocabulary import TokenType
from ember.readings import is_first_reading
from ember.text.tokenizer import Tokenizer, vocabulary_of

TEMPLATE_KEY = "tokenizer.chat_template"

_MARK = re.compile(r"<[^>]*>|\[[^]]*]")
_WITHOUT_MARKS = str.maketrans("<[", "\0\0")
# All that follows the last control token when a template has just opened the assistant's turn.
_NEW_TURN = re.compile(r"(?i)(^(assistant|model)?|assistant:)\s*\Z")


class Split(NamedTuple):
    """Places in a reply's text. `is_thinking` says that its last thought is still open."""

    thoughts: list[slice]
    answer: slice | None
    is_thinking: bool = False

    def of(self, text: str) -> tuple[str | None, str | None]:
        """The thought and the answer."""
        thought = "\n\n".join(text[each].strip() for each in self.thoughts)
        return thought if self.thoughts else None, self.answer and text[self.answer]


class Style(NamedTuple):
    """How a family writes a reply: `opens` thought `closes` `between` `answers` answer.

    A style with `answers` writes a row of messages, each with a header and each ended by `closes`.
    The patterns match the other ways in which a model may write `opens` and `answers`.
    With `is_headed`, `between` is a mark that heads each of the model's messages, even its first.
    """

    opens: str
    closes: str
    between: str = ""
    answers: str = ""
    opening_pattern: str = ""
    answering_pattern: str = ""
    is_headed: bool = False

    @property
    def ending(self) -> str:
        """All that stands between a thought and its answer."""
        return self.closes + self.between + self.answers

    @property
    def marks(self) -> list[str]:
        """The tags that it is made of. The first tells it from other styles."""
        return _MARK.findall(
            self.opens + (self.ending if self.is_headed else self.closes + self.answers)
        )

    @property
    def opening(self) -> str:
        return self.opening_pattern or re.escape(self.opens)

    def split(self, text: str, may_be_open: bool = True) -> Split:
        """With `may_be_open`, a closing mark ends a thought even if none was opened."""
        if self.answers:
            return self._split_messages(text)
        opened, end = re.match(rf"\s*{self.opening}", text), text.find(self.closes)
        if not (opened or (may_be_open and end >= 0 and self.marks[0] not in text[:end])):
            return Split([], slice(0, None))
        start = opened.end() if opened else 0
        if end < 0:
            return Split([slice(start, len(text))], None, True)
        return Split([slice(start, end)], self._rest(text, end + len(self.closes)))

    def _split_messages(self, text: str) -> Split:
        """A message that is neither thought nor answer is a call of a tool."""

        def up_to_close(start: int) -> int:
            return end if (end := text.find(self.closes, start)) >= 0 else len(text)

        header = re.search(self.answering_pattern or re.escape(self.answers), text)
        if not header and self.marks[0] not in text:
            if not (self.is_headed and (self.between in text or self.closes in text)):
                return Split([], slice(0, None))
            if self.between not in text:
                return Split([], slice(0, up_to_close(0)))
        openings = re.finditer(self.opening, text[: header.start()] if header else text)
        thoughts = [slice(each.end(), up_to_close(each.end())) for each in openings]
        if not header:
            return Split(thoughts, None, bool(thoughts) and thoughts[-1].stop == len(text))
        return Split(
            thoughts, slice(self._rest(text, header.end()).start, up_to_close(header.end()))
        )

    @staticmethod
    def _rest(text: str, start: int) -> slice:
        return slice(len(text) - len(text[start:].lstrip()), None)

    def begun_in(self, prompt: str) -> str:
        """The end of a prompt, from its last opening mark that is not a word in a sentence."""
        first_marks = "|".join(map(re.escape, {self.marks[0], *_MARK.findall(self.answers)[:1]}))
        found = [*re.finditer(rf"(?<!\w )(?:{first_marks})", prompt)]
        return prompt[found[-1].start() :] if found else ""


_STYLES = (
    Style("<think>\n", "</think>", "\n\n", opening_pattern="<think>"),
    Style("[THINK]", "[/THINK]"),
    Style("<|channel>thought\n", "<channel|>", opening_pattern=r"<\|channel>[a-z]*"),  # Gemma 4
    Style(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        answering_pattern=r"<\|channel\|>final.*?<\|message\|>",
    ),
    Style(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        "<|message_model|>",
        "<|content_text|>",
        is_headed=True,
    ),
)

_known = WeakKeyDictionary[Tokenizer, tuple[Style | None, frozenset[int]]]()


def _style_and_ids(tokenizer: Tokenizer) -> tuple[Style | None, frozenset[int]]:
    """The model's style, and the ids of its marks. There are none if the marks are plain text."""
    if is_first_reading():
        return None, frozenset()
    if tokenizer not in _known:
        tokens = vocabulary_of(tokenizer).tokens
        template = str(tokenizer._file.metadata.get(TEMPLATE_KEY))
        held = {mark for style in _STYLES for mark in style.marks}.intersection(tokens)
        by_template = [style for style in _STYLES if style.marks[0] in template]
        by_tokens = [style for style in _STYLES if held.issuperset(style.marks)]
        style = next(iter(by_template or by_tokens), None)
        ids = map(tokens.index, style.marks if style in by_tokens and style else ())
        _known[tokenizer] = style, frozenset(ids)
    return _known[tokenizer]


def style_of(tokenizer: Tokenizer) -> Style | None:
    """The model's style, by the marks in its template or else its vocabulary. It may have none."""
    return _style_and_ids(tokenizer)[0]


class Reply:
    """Follows what is generated after a prompt, whose end says where the reply stands."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.style, self._mark_ids = _style_and_ids(tokenizer)
        self._is_new = False
        self._turn = ""  # The prompt's text after its last control token that is no mark.
        self._header = ""  # What the model must write first, if the template has left that to it.
        self._answer_start: int | None = None
        # The text from the last opening mark in the prompt. `_marked` is the same text, less the
        # marks that ordinary tokens merely spell.
        self._text = self._marked = ""
        if self.style:
            self._read_prompt(self.style, tokenizer, prompt)
        self._n_given = len(self._text)

    def _read_prompt(self, style: Style, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        types = vocabulary_of(tokenizer).types

        def is_in_turn(token: int) -> bool:
            is_control = token < len(types) and types[token] == TokenType.CONTROL
            return token in self._mark_ids or not is_control

        turn = [*takewhile(is_in_turn, reversed(prompt))][::-1]
        self._turn = text = "".join(map(self._with_real_marks, turn, tokenizer.labels(turn)))
        begun = style.begun_in(text)
        if answer := style.split(begun).answer:
            # Past the answer's start, the prompt's marks have no bearing on what follows.
            is_ended = style.answers and answer.stop not in (None, len(begun))
            if is_ended or not begun.endswith(style.answers or style.closes):
                begun = ""
        self._is_new = len(prompt) > 1 and not begun and bool(_NEW_TURN.search(text))
        if style.is_headed and not begun and text.endswith((style.closes, style.between)):
            self._is_new, self._header = True, "" if text.endswith(style.between) else style.between
        self._text = self._marked = begun

    def _with_real_marks(self, token: int, text: str) -> str:
        is_spelled = self._mark_ids and token not in self._mark_ids
        return text.translate(_WITHOUT_MARKS) if is_spelled else text

    def add(self, token: int, text: str) -> None:
        if self.style:
            self._text += text
            self._marked += self._with_real_marks(token, text)

    def begin_answer(self) -> None:
        """Take all that follows for the answer, with any spaces and marks in it."""
        if self._answer_start is None:
            self._answer_start = len(self._text)

    def split(self, length: int | None = None) -> Split:
        """Places in the generated text, or in its first `length` characters."""
        if self.style is None:
            return Split([], slice(0, None))
        marked = self._marked[: None if length is None else self._n_given + length]
        found = self.style.split(marked[: self._answer_start], self._is_new)
        answer = found.answer if self._answer_start is None else slice(self._answer_start, None)

        def generated(span: slice) -> slice:
            stop = None if span.stop is None else span.stop - self._n_given
            return slice(max(span.start - self._n_given, 0), stop)

        thoughts = [generated(each) for each in found.thoughts if each.stop >= self._n_given]
        return Split(thoughts, answer and generated(answer), found.is_thinking)

    def ways_on(self) -> tuple[list[str], bool]:
        """Outside a thought: the marks that may come next, and whether the answer may instead."""
        style = self.style
        assert style is not None
        _, closed, after = self._marked.rpartition(style.closes)
        written = self._text[len(self._text) - len(after) :]
        if closed:
            ways = [style.between + style.answers, "" if style.answers else style.between[:1]]
        else:
            firsts = [self._header + style.opens, self._header + style.answers]
            ways = firsts if self._is_new or written else []
        rests = [way[len(written) :] for way in ways if way.startswith(written) and way != written]
        return rests, not rests or not (style.answers or (written and not closed))

    def way_to_answer(self, unthinking: str) -> str:
        """What must follow a template's new turn before an answer can, without any thought.

        `unthinking` is any chat's prompt with thinking switched off. If that adds an empty thought
        to this turn, the model otherwise opens one by itself, as Qwen3 does.
        """
        if (style := self.style) is None:
            return ""
        if self._is_new:
            empty = rf"{re.escape(self._turn)}({style.opening}\s*{re.escape(style.closes)}\s*)\Z"
            return (
                added[1]
                if (added := re.search(empty, unthinking))
                else self._header + style.answers
            )
        if not re.fullmatch(rf"{style.opening}\s*", self._text):
            return ""
        return ("\n" if self._text.endswith("\n") else "") + style.ending

    def unfinished_close(self) -> str:
        """What is missing of the closing mark, if it is plain text and the thought has begun it."""
        assert self.style is not None
        closes = self.style.closes
        begun = self._marked[self._marked.rfind(closes[0]) :]
        return closes[len(begun) :] if begun and closes.startswith(begun) else ""

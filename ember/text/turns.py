"""Finds which tokens of a chat are each message's, and which of a reply's are its thought.

The turns of a chat are JSON. `messages` has each message's `role`, and its `text`, `thought` and
`answer` as lists of [start, stop] positions. `ending` says what follows the chat: a "new" reply,
more of the last message if that is "continued", or nobody's text if it is "closed".
"""

import re
from collections.abc import Iterable
from typing import Any

from ember.row_tokens import shared_length
from ember.text.contents import role_of
from ember.text.encoded import Encoded
from ember.text.roles import Turns
from ember.text.thoughts import Style, style_of

_Bytes = tuple[int, int]


def turns_in(read: Encoded) -> Turns:
    assert read.chat is not None
    chat, style = read.chat, style_of(read.get_tokenizer())
    messages: list[dict[str, Any]] = []
    previous_end = 0
    for number, message in enumerate(chat.messages):
        text = [(start, end) for own, start, end in read.passages if own == number]
        if not text and chat.is_continued and number == len(chat.messages) - 1:
            text = [(len(read.spelled), len(read.spelled))]  # The message may be only a thought.
        role, thought = role_of(message), list[_Bytes]()
        answer = text if role == "assistant" else []
        before, previous_end = previous_end, text[-1][1] if text else previous_end
        if style and answer:
            text, thought, answer = _split(read, style, number, before, (text[0][0], text[-1][1]))
        parts = {"text": text, "thought": thought, "answer": answer}
        messages.append({"role": role} | {k: _positions(read, x) for k, x in parts.items()})
    ending = "new" if chat.new_turn else "continued" if chat.is_continued else "closed"
    return {"messages": messages, "ending": ending}


def _positions(read: Encoded, spans: Iterable[_Bytes]) -> list[list[int]]:
    found = (read.tokens_at(start, end) for start, end in spans if start < end)
    return [[own[0], own[-1] + 1] for own in found if own]


def _split(
    read: Encoded, style: Style, number: int, before: int, content: _Bytes
) -> tuple[list[_Bytes], list[_Bytes], list[_Bytes]]:
    """The bytes of a reply, of its thoughts and of its answer.

    A template may write the thought ahead of the message's content, but not `before` that byte.
    """
    assert read.chat is not None
    start, end = content
    opened = re.search(style.opening.encode(), read.spelled[before:end])
    if opened and before + opened.start() <= start:
        start = before + opened.start()
    text = read.spelled[start:end].decode(errors="surrogateescape")

    def in_bytes(own: slice) -> _Bytes:
        first, last, _ = own.indices(len(text))
        first = last - len(text[first:last].lstrip())
        skipped, kept = (len(text[:at].encode(errors="surrogateescape")) for at in (first, last))
        return start + skipped, start + kept

    found = style.split(text)
    thoughts = [(first, last) for first, last in map(in_bytes, found.thoughts) if first < last]
    answer = [in_bytes(found.answer)] if found.answer else []
    if not thoughts:  # Any marks are the template's.
        return answer, [], answer
    if number:  # An opening mark with which the template begins each reply is not the reply's.
        new_turn = read.chat.render(read.chat.messages[:number], new_turn=True, continuing=False)
        if shared_length(new_turn, read.ids) == len(new_turn):
            own = read.offsets[len(new_turn) - 1][1]  # Inkling writes its own header from here.
            start = min(own if style.is_headed else max(start, own), thoughts[0][0])
    return [(start, end)], thoughts, answer
